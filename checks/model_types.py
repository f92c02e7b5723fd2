"""Train a tiny random model of each type for three steps, in full and with LoRA.

Arguments name the types: `python -m checks.model_types olmo3 smollm3`. All take ten minutes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from checks.tiny import TYPES, letter_flags, tiny_model
from plumbing.storage.stored import read_log
from plumbing.training import process

TRAINER = Path(__file__).parent.parent / "nano_grpo.py"


def flags_and_limit(kind: str, folder: Path) -> tuple[list[str], float]:
    """The trainer's flags, and the largest gap to the sampler that rounding explains."""
    rounds = kind == "qwen3_5" or process.has_gpu()
    model = tiny_model(folder / kind, kind, **TYPES.get(kind, {}))
    flags = ["--steps", "3", "--lr", "3e-3", "--eval-every", "0", "--out", str(folder / "run")]
    flags += ["--dtype", "bfloat16" if rounds else "float32"]
    return [*letter_flags(folder, model), *flags], 5e-3 if rounds else 1e-4


def passes(kind: str, rank: int) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        flags, limit = flags_and_limit(kind, Path(scratch))
        command = [sys.executable, str(TRAINER), *flags, "--lora-rank", str(rank)]
        ran = not subprocess.run(command, stdout=subprocess.DEVNULL).returncode
        rows = read_log(Path(scratch, "run")) if ran else []
    gap = max((row["logprob_gap"] for row in rows), default=float("nan"))
    print(f"{'ok' if gap < limit else 'FAILED':8}{kind:14}LoRA rank {rank}, gap {gap:.0e}")
    return gap < limit


if __name__ == "__main__":
    results = [passes(kind, rank) for kind in sys.argv[1:] or TYPES for rank in (0, 4)]
    sys.exit(not all(results))
