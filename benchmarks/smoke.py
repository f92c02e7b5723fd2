"""Check an edited nano_grpo.py with no GPU: does a tiny model learn, and does the sync hold?

Any arguments go to the trainer: `python -m benchmarks.smoke --tied train`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.tiny import letter_flags
from plumbing.run_format import read_metrics

TRAINER = Path(__file__).parent.parent / "nano_grpo.py"
ENOUGH_RISE, MOST_GAP = 0.2, 1e-3


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("Training a random two-layer model to write letters, for about a minute.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        flags = [*letter_flags(Path(scratch)), "--out", str(out), "--steps", "20", *sys.argv[1:]]
        # Only errors are shown: the episodes of a random model are noise.
        done = subprocess.run([sys.executable, TRAINER, *flags], stdout=subprocess.DEVNULL)
        if done.returncode:
            sys.exit("FAILED: the run stopped, for the reason above.")
        steps = [row for row in read_metrics(out) if row["step"]]

    first, last = (fmean(row["reward"] for row in rows) for rows in (steps[:3], steps[-3:]))
    gap = max(row["logprob_gap"] for row in steps)
    rose, held = last - first >= ENOUGH_RISE, gap < MOST_GAP
    print(f"The reward {'rose' if rose else 'DID NOT RISE enough'}: {first:.3f} -> {last:.3f}.")
    print(f"The sync {'held' if held else 'DID NOT HOLD'}: the largest gap was {gap:.1e}.")
    if not (rose and held):
        sys.exit(f"FAILED: it takes a rise of {ENOUGH_RISE} and a gap under {MOST_GAP}.")


if __name__ == "__main__":
    main()
