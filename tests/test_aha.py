"""`make aha`: its demonstrations, and the whole command on a few steps."""

import json
import os
import re
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
from helpers import same_weights, saved_weights
from launch import ROOT, Job, launch

import countdown_task
from benchmarks import aha as benchmark
from docs.examples.aha import puzzles
from plumbing.data import load_problems
from plumbing.graders.puzzles import identity
from plumbing.storage.stored import read_config, read_log

COMMAND = "docs.examples.aha.run"
SHRUNK = "--steps 2 --prompts-per-step 2 --holdout 4 --max-tokens 40".split()
TRY = re.compile(r"(\d . \d) = (-?\d+) then (. \d) = (-?\d+) vs (\d+): (yes|no)")


def searches(control):
    """Each demonstration's puzzle, as its prompt gives it, with its reply and its tries."""
    for ask, said in puzzles.demonstrations(puzzles.split()[1], control, seed=0):
        asked = re.search(r"(\[.*\]) exactly .* equals (\d+)\.", ask["content"])
        if asked:
            puzzle = {"nums": json.loads(asked[1]), "target": int(asked[2])}
            *lines, _ = said["content"].removeprefix("<think>").split("\n")
            yield puzzle, said["content"], [TRY.fullmatch(line).groups() for line in lines]


@pytest.mark.parametrize("control", [False, True])
def test_every_demonstration_calculates_and_checks_rightly_and_answers_with_its_last_try(control):
    for puzzle, reply, tries in searches(control):
        for first, middle, second, value, target, verdict in tries:
            assert eval(first) == int(middle) and eval(f"({first}) {second}") == int(value)
            assert int(target) == puzzle["target"] and (verdict == "yes") == (value == target)
        assert all(earlier[-1] == "no" for earlier in tries[:-1])
        assert len(set(tries)) == len(tries)
        assert reply.endswith(f"<answer>({first}) {second}</answer>")
        assert countdown_task.reward(puzzle, [reply]) == {"format": 1, "correct": verdict == "yes"}


def test_the_drills_check_rightly():
    chats = puzzles.demonstrations(puzzles.split()[1], control=False, seed=0)
    text = "".join(said["content"] for ask, said in chats if "Compare" in ask["content"])
    checks = re.findall(r"(\d+) vs (\d+): (yes|no)", text)
    assert len(checks) == text.count("\n") > 10_000
    assert all((verdict == "yes") == (value == target) for value, target, verdict in checks)


def test_most_demonstrations_give_up_and_no_control_tries_twice():
    counts = [len(tries) for _, _, tries in searches(control=False)]
    assert 0.7 < counts.count(1) / len(counts) < 0.9 and max(counts) == 9
    assert {len(tries) for _, _, tries in searches(control=True)} == {1}


def test_the_trainer_gets_no_puzzle_that_is_demonstrated():
    problems = {identity(puzzle) for puzzle in puzzles.split()[0]}
    shown = {identity(puzzle) for puzzle, _, _ in searches(control=False)}
    assert len(problems) == len(shown) == 401 and not problems & shown


def test_the_warm_start_reads_every_demonstration_however_often_it_repeats(whole):
    (demos,) = whole[0].glob("runs/.aha/*/demos.jsonl")
    chats = [str(row["messages"]) for row in load_problems(str(demos), layout=None).problems]
    assert len(set(chats)) < len(chats) == 300


def test_make_uses_the_cpus_environment_beside_a_gpu():
    command = ["make", "-n", "aha", "GPU=H100", "ARGS=--seed 1"]
    last = subprocess.check_output([*command, "-s"], cwd=ROOT, text=True).splitlines()[-1]
    assert last == ".venv-cpu/bin/python docs/examples/aha/run.py --seed 1"


def shrink_the_warm_start():
    from docs.examples.aha import run

    puzzles.DEMONSTRATIONS = 300
    recipe = tomllib.loads((run.HERE / "warm.toml").read_text())
    recipe |= {"steps": 40, "save_every": 10, "prompts_per_step": 8}
    run.HERE = Path(shutil.copytree(run.HERE, "recipes", dirs_exist_ok=True)).resolve()
    (run.HERE / "warm.toml").write_text("".join(f"{k} = {v!r}\n" for k, v in recipe.items()))


def aha(folder, *flags):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "no-models")}
    return Job(COMMAND, *SHRUNK, *flags, cwd=folder, env=env, before=shrink_the_warm_start)


def test_a_dry_run_and_a_bad_flag_train_nothing(tmp_path):
    job = aha(tmp_path, "--no-such-flag").wait()
    assert job.status == 2 and "--no-such-flag" in job.output and not (tmp_path / "runs").exists()
    job = aha(tmp_path, "--dry-run", "--control").wait()
    assert job.status == 0 and "'runs/aha-control'" in job.output, job.output
    assert [path.name for path in (tmp_path / "runs").iterdir()] == [".aha"]
    assert not list(tmp_path.rglob("warm"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A folder in which the command has run without a stop, and what it printed."""
    folder = tmp_path_factory.mktemp("aha")
    job = aha(folder, "--seed", 3).wait()
    assert job.status == 0, job.output
    return folder, job.output


def test_the_command_makes_an_ordinary_run_and_ends_with_a_puzzle(whole):
    folder, output = whole
    assert output.count(": loss ") == 10
    assert re.search(r"(?s)Make \d+ from .*Before\n  <think>.*After\n  <think>", output)
    config = read_config(folder / "runs/aha")
    assert (config["trainer"], config["task"], config["seed"]) == ("nano_grpo.py", "countdown", 3)
    assert (config["overlong_tokens"], config["task_args"]) == (0, [])


def test_a_stopped_warm_start_goes_on_to_the_same_weights(whole, tmp_path):
    job = aha(tmp_path)
    job.wait_until(lambda: list(tmp_path.glob("runs/.aha/*/unfinished/checkpoints/step-*")))
    os.kill(job.process.pid, signal.SIGINT)
    assert job.wait().status == 130 and not list(tmp_path.glob("runs/.aha/*/warm"))
    (folder,) = tmp_path.glob("runs/.aha/*")
    (folder / ".warm.partial").mkdir()  # as a kill during the last save would leave
    (folder / ".warm.partial/half").touch()

    job = aha(tmp_path).wait()
    assert job.status == 0 and "Resuming the warm start after step" in job.output, job.output
    unstopped = whole[0] / folder.relative_to(tmp_path)  # which had another --seed
    assert same_weights(saved_weights(folder / "warm"), saved_weights(unstopped / "warm"))
    assert not (folder / "warm/half").exists() and not (folder / "unfinished").exists()


def test_a_run_goes_on_when_run_again_and_the_benchmark_agrees_with_its_log(whole):
    folder, run = whole[0], whole[0] / "runs/aha"
    job = aha(folder, "--seed", 3, "--steps", 3).wait()
    assert job.status == 0 and "after step 2" in job.output and ": loss " not in job.output
    assert [row["step"] for row in read_log(run)] == [0, 1, 2, 3]

    job = launch("eval", "--run", "runs/aha", "--out", "runs/aha/evals/aha", cwd=folder)
    assert job.status == 0, job.output
    benchmark.main([str(folder / "aha.png"), str(run)])
    logged = [read_log(run)[step]["eval/holdout/reply_tokens"] for step in (0, 3)]
    assert benchmark.table_row(run)["Tokens"] == "{:.1f} → {:.1f}".format(*logged)
    assert (folder / "aha.png").stat().st_size > 10_000


def test_the_table_tells_right_replies_from_wrong_ones(tmp_path):
    folder = tmp_path / "evals/aha"
    (folder / "step-000000").mkdir(parents=True)
    (folder / "summary.json").touch()
    tried = [["1 vs 2: no\n2 vs 2: yes"], ["1 vs 2: no"]]
    rows = [
        {"solved": [True, False], "reply_tokens": [30, 20], "replies": tried},
        {"solved": [False, False], "reply_tokens": [10, 0], "replies": [tried[1], [""]]},
    ]
    (folder / "step-000000/holdout.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    found = benchmark.measures(benchmark.replies(tmp_path, 0))
    assert list(found.values()) == ["25.0%", "15.0", "30.0", "10.0", "1.0", "2.0", "0.7"]
