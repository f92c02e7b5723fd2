"""Write b0a833d.tar.xz. In a checkout of that release: `python PATH/write_b0a833d.py OUT.tar.xz`.

The inputs are those of write_dca1c2f.py. Each run stops at step 2, most of them in mid-queue.
"""

import shutil
import sys
from pathlib import Path

import write_dca1c2f as earlier

QUEUE = "--steps-per-sample 3"
RUNS = {
    "full": f"--task countdown --data puzzles.jsonl --overlong-tokens 8 {QUEUE}",
    "lora": f"{earlier.OWN} --lora-rank 4 {QUEUE} --tied resample",
    "curriculum": f"{earlier.OWN} --curriculum measure --eval-data more.jsonl --eval-by level",
    "python": earlier.RUNS["python"],
    "fork": f"{earlier.RUNS['fork']} {QUEUE}",
}


def tidy(home):
    """The runs name their inputs by whole paths, which become relative. One source/ is enough."""
    earlier.tidy(home)
    for path in home.glob("runs/*/config.json"):
        text = path.read_text().replace(f"{home}/", "")
        path.write_text(text.replace(f"{Path.cwd()}/", ""))
    for name in RUNS.keys() - {"full"}:
        shutil.rmtree(home / "runs" / name / "source/plumbing")


if __name__ == "__main__":
    earlier.RUNS = RUNS
    earlier.main(sys.argv[1], tidy)
