"""Write 69026fc.tar.xz. In a checkout of that release: `python PATH/write_69026fc.py OUT.tar.xz`.

Each run stops at step 2, and `expected/` holds what the release itself made of two more steps.
"""

import csv
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path.cwd()))
from benchmarks.tiny import tiny_model

TASK = """\
def build_prompt(problem, replies=()):
    return [{"role": "user", "content": problem["question"]}]


def reward(problem, replies):
    letters = sum(map(str.islower, replies[-1]))
    return {"letters": letters / 8, "correct": float(letters >= problem["level"])}
"""
COMMON = "--model tiny --prompts-per-step 3 --group-size 4 --max-tokens 8 --max-model-len 512 "
COMMON += "--lr 3e-3 --kl-coef 0.05 --eval-every 2 --save-every 2 --holdout 4"
OWN = "--task own_task.py --data questions.csv"
RUNS = {
    "full": "--task math --data sums.jsonl --overlong-tokens 8 --weight-decay 0.1",
    "lora": f"{OWN} --lora-rank 4",
    "curriculum": f"{OWN} --curriculum measure",
    "own": f"{OWN} --eval-data more.jsonl --eval-limit 2",
}


def write_inputs(folder):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    tiny_model(folder / "tiny", eos_token_id=list(range(150, 190)), **shape)
    (folder / "own_task.py").write_text(TASK)
    # Each question stands twice, and the version is a number to the release.
    rows = [
        {"idx": n, "question": f"Say {n % 10}.", "level": 1 + n % 3, "version": f"3.{n}"}
        for n in range(20)
    ]
    with (folder / "questions.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    sums = [{"problem": f"{n} + 1?", "answer": str(n + 1)} for n in range(14)]
    for name, some in (("sums", sums), ("more", [row | {"idx": 99} for row in rows[:5]])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))


def main(archive):
    trainer = [sys.executable, Path.cwd() / "nano_grpo.py"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        for name, flags in RUNS.items():
            start = f"{COMMON} {flags} --steps 2 --out runs/{name}"
            subprocess.run([*trainer, *start.split()], cwd=folder, check=True)
            shutil.copytree(folder / "runs" / name, folder / "longer")
            more = "--out longer --resume --steps 4"
            subprocess.run([*trainer, *more.split()], cwd=folder, check=True)
            (folder / "expected" / name).mkdir(parents=True)
            for kept in ("metrics.jsonl", "model/model.safetensors"):
                shutil.copy(folder / "longer" / kept, folder / "expected" / name)
            shutil.rmtree(folder / "longer")
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(folder.iterdir()):
                if path.name != "__pycache__":
                    tar.add(path, path.name)


if __name__ == "__main__":
    main(sys.argv[1])
