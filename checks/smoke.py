"""Check an edited nano_grpo.py with no GPU: does a tiny model learn, and does the sync hold?

A first argument may name a copy of it, and the rest go to the trainer:
`python -m checks.smoke my_grpo.py --tied train`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from checks.tiny import letter_flags
from plumbing.storage.stored import read_log

ROOT = Path(__file__).parent.parent
ENOUGH_RISE, MOST_GAP = 0.2, 1e-3


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])  # a copy may be anywhere
    trainer, more = str(ROOT / "nano_grpo.py"), sys.argv[1:]
    if more and not more[0].startswith("-"):
        trainer, *more = more
    if not Path(trainer).is_file():
        sys.exit(f"FAILED: there is no file {trainer}. Check TRAINER.")
    print(
        f"{Path(trainer).name} will teach a tiny model to write letters, in a minute.", flush=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        flags = [*letter_flags(Path(scratch)), "--out", str(out), "--steps", "20", *more]
        # Only errors are shown: the episodes of a random model are noise.
        done = subprocess.run([sys.executable, trainer, *flags], stdout=subprocess.DEVNULL)
        if done.returncode:
            sys.exit("FAILED: the run stopped, for the reason above.")
        steps = [row for row in read_log(out) if row["step"]]

    first, last = (fmean(row["reward"] for row in rows) for rows in (steps[:3], steps[-3:]))
    gap = max(row.get("logprob_gap", 0) for row in steps)
    rose, held = last - first >= ENOUGH_RISE, gap < MOST_GAP
    print(f"The reward {'rose' if rose else 'DID NOT RISE enough'}: {first:.3f} -> {last:.3f}.")
    print(f"The sync {'held' if held else 'DID NOT HOLD'}: the largest gap was {gap:.1e}.")
    if not (rose and held):
        sys.exit(f"FAILED: it takes a rise of {ENOUGH_RISE} and a gap under {MOST_GAP}.")


if __name__ == "__main__":
    main()
