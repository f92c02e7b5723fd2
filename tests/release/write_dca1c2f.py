"""Write dca1c2f.tar.xz. In a checkout of that release: `python PATH/write_dca1c2f.py OUT.tar.xz`.

Each run stops at step 2, and `expected/` holds what the release itself made of two more steps.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

OWN_TASK = """\
def build_prompt(problem, replies=()):
    return [{"role": "user", "content": problem["problem"]}]


def reward(problem, replies):
    letters = sum(map(str.islower, replies[-1]))
    return {"letters": letters / 8, "correct": float(letters >= problem["level"])}
"""
# Its rows hold what JSON cannot, some repeat as weights, and it imports a file beside it.
PYTHON_TASK = """\
from fractions import Fraction

from alphabet import VOWELS


def problems():
    rows = [{"span": (n, n + 2), "pay": Fraction(1, n), "skip": VOWELS} for n in range(1, 13)]
    return rows + rows[:5]


def build_prompt(problem, replies=()):
    return [{"role": "user", "content": f"Write {problem['span']} letters for {problem['pay']!r}."}]


def reward(problem, replies):
    letters = set(filter(str.isalpha, replies[-1])) - problem["skip"]
    return {"letters": len(letters) / problem["pay"].denominator}
"""
# The fork's edits: an entropy bonus, behind a setting of its own.
EDITS = {
    "    kl_coef: ": "    entropy_coef: float = 0.0\n    kl_coef: ",
    "cfg.kl_coef * kl": "cfg.kl_coef * kl - cfg.entropy_coef * entropy",
}
COMMON = (
    "--model tiny --prompts-per-step 3 --group-size 4 --max-tokens 8 --max-model-len 1024 "
    "--lr 3e-3 --kl-coef 0.05 --eval-every 2 --save-every 2 --holdout 4"
)
OWN = "--task own_task.py --data questions.csv"
RUNS = {
    "full": "--task countdown --data puzzles.jsonl --overlong-tokens 8 --steps-per-sample 3",
    "lora": f"{OWN} --lora-rank 4",
    "curriculum": f"{OWN} --curriculum measure",
    "own": f"{OWN} --eval-data more.jsonl --eval-limit 2 --eval-by level",
    "python": "--task python_task.py --data python_task.py --steps-per-sample 3",
    "fork": "--task my_math.py --data sums.jsonl --overlong-tokens 8 --entropy-coef 5",
}


def forked(script):
    for old, new in EDITS.items():
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs(home):
    from checks.tiny import tiny_model

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.1}
    tiny_model(home / "tiny", "qwen3", eos_token_id=list(range(150, 190)), **shape)

    (home / "own_task.py").write_text(OWN_TASK)
    (home / "python_task.py").write_text(PYTHON_TASK)
    (home / "alphabet.py").write_text('VOWELS = set("aeiou")\n')
    (home / "my_grpo.py").write_text(forked(Path("nano_grpo.py").read_text()))
    shutil.copyfile("math_task.py", home / "my_math.py")

    # Some questions stand twice, and the version is text to the release, since 3.10 is not 3.1.
    lines = [f"{n},Say {n % 16}.,{1 + n % 2},3.{n % 16}\n" for n in range(20)]
    (home / "questions.csv").write_text("idx,problem,level,version\n" + "".join(lines))
    write_rows(home / "more.jsonl", [{"problem": f"Say {n}.", "level": 1} for n in range(13, 18)])
    write_rows(home / "puzzles.jsonl", [{"nums": [n, 2, 3], "target": n + 5} for n in range(4, 18)])
    sums = [{"problem": f"{n} + 1?", "answer": str(n + 1)} for n in range(14)]
    write_rows(home / "sums.jsonl", sums)


def train(trainer, flags, home):
    from launch import launch

    job = launch(trainer, *flags.split(), cwd=home)
    assert job.status == 0, job.output


def write_run(name, home):
    trainer = "my_grpo" if name == "fork" else "nano_grpo"
    train(trainer, f"{COMMON} {RUNS[name]} --steps 2 --out runs/{name}", home)
    shutil.copytree(home / "runs" / name, home / "longer")
    train(trainer, "--out longer --resume --steps 4", home)
    (home / "expected" / name).mkdir(parents=True)
    for kept in ("metrics.jsonl", "model/model.safetensors"):
        shutil.copy(home / "longer" / kept, home / "expected" / name)
    shutil.rmtree(home / "longer")


def tidy(home):
    """Remove what is large and never read, and the absolute path of an adapter's base."""
    for cache in list(home.rglob("__pycache__")):
        shutil.rmtree(cache)
    for picture in home.glob("runs/*/curves.png"):
        picture.unlink()
    for path in home.glob("runs/lora/**/adapter/*"):
        if path.suffix in (".json", ".md"):
            path.write_text(path.read_text().replace(f"{home}/", ""))


def main(archive, tidy=tidy):
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch).resolve()
        sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "tests"), str(home)]
        write_inputs(home)
        for name in RUNS:
            write_run(name, home)
        tidy(home)
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(home.iterdir()):
                tar.add(path, path.name)


if __name__ == "__main__":
    main(sys.argv[1])
