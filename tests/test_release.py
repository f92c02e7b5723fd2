"""What each release gave its users still works: their runs and their tasks.

The scripts in release/ wrote the runs. A test that needs a release's code takes it from git.
"""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    TOOL_TEMPLATE,
    assign,
    config,
    read_lines,
    relative_gap,
    sampler_for,
    saved_weights,
    sgd_trainer,
    task_for,
    untimed_metrics,
)
from launch import ROOT, launch
from release.write_dca1c2f import COMMON, RUNS, forked, write_rows

import code_task
import nano_grpo as grpo
from checks.tiny import tiny_model, tiny_tokenizer
from plumbing.data import Data
from plumbing.messages import UserError
from plumbing.migration import reader, rebuild
from plumbing.preflight import settings
from plumbing.preflight.resume import Resume
from plumbing.storage.stored import StoredRun, read_config, read_log
from plumbing.training import files, models
from plumbing.training.format import EPISODES, METRICS, PASS_RATES, PROBLEMS


def from_history(path):
    command = ["git", "--git-dir=.git", "show", f"{rebuild.RELEASE}:{path}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


needs_history = pytest.mark.skipif(
    not (shutil.which("git") and from_history("LICENSE")),
    reason="needs the commit dca1c2f, which a download or a shallow clone does not have",
)


def unpack(release, folder):
    """A user's folder: a model, tasks, data, and runs that stand at step 2."""
    with tarfile.open(ROOT / f"tests/release/{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("dca1c2f", tmp_path / "home"))
    return Path.cwd()


def succeed(module, flags, folder, **options):
    job = launch(module, *flags.split(), cwd=folder, **options)
    assert job.status == 0, job.output
    return job


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def edit_config(run, **values):
    path = Path(run, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_continued_as_the_release_did(run, expected):
    # Another processor rounds differently. A wrong batch or a lost queue is off by far more.
    for ours, theirs in zip(read_log(run), read_lines(expected / METRICS), strict=True):
        theirs = {key: theirs[key] for key in theirs if not key.startswith("seconds/")}
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-2, abs=1e-5)
    start = saved_weights(run / "checkpoints/step-000002")
    moves = []
    for folder in (run / "model", expected):
        moves.append({key: weight - start[key] for key, weight in saved_weights(folder).items()})
    assert relative_gap(*moves) < 1e-2


def assert_scored_as_logged(run, scores):
    logged = {row["step"]: row for row in untimed_metrics(run)}
    records = json.loads((scores / "summary.json").read_text())["results"]
    assert {record["step"] for record in records} >= {0, 2}
    for record in records:
        if record["group"]:  # those of one value of --eval-by
            continue
        for key in ("reward", "reply_tokens"):
            expected = logged[record["step"]][f"eval/{record['set']}/{key}"]
            assert record[key]["mean"] == pytest.approx(expected)


# ---- Resuming and scoring ----


FIRST_MATH_RUN = (  # as in release/write_69026fc.py, which only that release can import
    "--task math --data sums.jsonl --overlong-tokens 8 --weight-decay 0.1 --model tiny "
    "--prompts-per-step 3 --group-size 4 --max-tokens 8 --max-model-len 512 --lr 3e-3 "
    "--kl-coef 0.05 --eval-every 2 --save-every 2 --holdout 4"
)


def fork_the_reader():
    """That saves importing torch and transformers again. The tests without it start a real one."""
    run = subprocess.run

    def read(folder):
        reader.forget_plumbing()
        reader.main(Path(folder))

    def run_or_fork(command, **options):
        if str(rebuild.READER) not in command:
            return run(command, **options)
        child = multiprocessing.get_context("fork").Process(target=read, args=command[-1:])
        child.start()
        child.join()
        return subprocess.CompletedProcess(command, child.exitcode, stderr=b"")

    subprocess.run = run_or_fork


@needs_history
@pytest.mark.parametrize(
    "case", "69026fc/full 69026fc/lora 69026fc/curriculum dca1c2f/lora".split()
)
def test_a_released_run_resumes_to_the_same_weights(case, tmp_path):
    release, name = case.split("/")
    home = unpack(release, tmp_path)
    flags = f"--out runs/{name} --resume --steps 4"
    if name == "full":  # the command that began it, whose recipe now resamples
        flags = f"{FIRST_MATH_RUN} {flags}"
    job = succeed("nano_grpo", flags, home, before=fork_the_reader)
    assert ("The run keeps --tied 'skip'" in job.output) == (name == "full")
    assert_continued_as_the_release_did(home / "runs" / name, home / "expected" / name)
    assert "turns" in read_log(home / "runs" / name, EPISODES)[0]


@needs_history
def test_pass_rates_get_todays_keys_and_an_edited_card_stays(home):
    run = home / "runs/curriculum"
    with open("own_task.py", "a") as task:
        task.write('LAYOUT = "math"\n')  # which has other keys
    with open(run / "model/README.md", "a") as card:
        card.write("\nMy own note.\n")
    succeed("nano_grpo", f"--out {run} --resume --steps 4", home, before=fork_the_reader)
    assert_continued_as_the_release_did(run, home / "expected/curriculum")
    assert len({row["key"] for row in read_log(run, PASS_RATES)}) == 2 * 12
    assert "My own note." in (run / "model/README.md").read_text()


@needs_history
def test_scoring_only_adds_files_and_then_a_run_needs_neither_its_data_nor_its_folder(home):
    before = contents(home / "runs/own")
    succeed("eval", "--run runs/own --out scores", home)
    assert_scored_as_logged(home / "runs/own", home / "scores")
    assert before.items() <= contents(home / "runs/own").items()

    with open("questions.csv", "a") as file:
        file.write("20,Say more.,1,3.20\n")
    job = launch("nano_grpo", "--out", "runs/own", "--resume", cwd=home)
    assert job.status == 2 and "questions.csv has been edited" in job.output

    os.remove("questions.csv")
    os.remove("more.jsonl")
    moved = (home / "runs/own").rename(home.parent / "moved")
    succeed("nano_grpo", "--out moved --resume --steps 4", home.parent)
    assert_continued_as_the_release_did(moved, home / "expected/own")
    card = "model/README.md"  # the earlier one has step 2's scores
    assert (moved / card).read_bytes() != before[home / "runs/own" / card]


def disk_is_read_only():
    """As far as our own writes go. Permissions would not stop root."""
    fork_the_reader()
    write = files.write

    def refuse(path, content):
        if path.is_relative_to("runs"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        write(path, content)

    files.write = refuse


@needs_history
def test_a_run_on_a_read_only_disk_is_scored(tmp_path):
    home = unpack("69026fc", tmp_path)
    job = succeed("eval", "--run runs/own --out scores", home, before=disk_is_read_only)
    assert "Read-only file system" in job.output and not (home / "runs/own" / PROBLEMS).exists()
    assert_scored_as_logged(home / "runs/own", home / "scores")
    succeed("nano_grpo", "--out runs/own --resume --steps 4", home, before=fork_the_reader)
    assert_continued_as_the_release_did(home / "runs/own", home / "expected/own")


def killed_before_the_last_file():
    fork_the_reader()
    publish = files.publish

    def publish_or_die(path):
        if path.name == "findings.json":
            os.kill(os.getpid(), signal.SIGKILL)
        publish(path)

    files.publish = publish_or_die


@needs_history
def test_a_kill_in_the_middle_loses_nothing_not_even_the_queue(home):
    run, flags = home / "runs/full", "--out runs/full --resume --steps 4"
    before = contents(run)
    job = launch("nano_grpo", *flags.split(), cwd=home, before=killed_before_the_last_file)
    assert job.status == -signal.SIGKILL and (run / PROBLEMS).exists()
    assert before.items() <= contents(run).items()
    succeed("nano_grpo", flags, home, before=fork_the_reader)
    assert_continued_as_the_release_did(run, home / "expected/full")
    assert read_log(run)[3]["staleness"] == 2


@needs_history
def test_a_fork_with_a_copied_task_resumes_and_scores_once_its_edits_are_carried_over(
    home, monkeypatch
):
    job = launch("eval", "--run", "runs/fork", cwd=home)
    assert job.status == 2 and "CHANGELOG.md" in job.output and "dca1c2f" in job.output

    Path("my_grpo.py").write_text(forked((ROOT / "nano_grpo.py").read_text()))
    monkeypatch.syspath_prepend(home)
    succeed("my_grpo", "--out runs/fork --resume --steps 4", home, before=fork_the_reader)
    assert_continued_as_the_release_did(home / "runs/fork", home / "expected/fork")
    succeed("eval", "--run runs/fork --out scores", home)
    assert_scored_as_logged(home / "runs/fork", home / "scores")


@needs_history
def test_python_rows_come_from_the_saved_copy_only_when_it_is_named(home):
    os.remove("python_task.py")
    os.remove("alphabet.py")
    flags = "--out runs/python --resume --steps 4"
    job = launch("nano_grpo", *flags.split(), cwd=home)
    assert job.status == 2 and "cp runs/python/source/python_task.py python_task.py" in job.output
    succeed("nano_grpo", f"{flags} --task runs/python/source/python_task.py", home)
    assert_continued_as_the_release_did(home / "runs/python", home / "expected/python")


@pytest.mark.parametrize("name", ["full", "lora", "curriculum", "python", "fork"])
def test_a_run_of_format_2_is_scored_and_resumes_to_the_same_weights(name, tmp_path, monkeypatch):
    home = unpack("b0a833d", tmp_path)
    (home / "my_grpo.py").write_text(forked((ROOT / "nano_grpo.py").read_text()))
    monkeypatch.syspath_prepend(home)
    run, trainer = home / "runs" / name, "my_grpo" if name == "fork" else "nano_grpo"
    if name in ("full", "lora"):
        succeed("eval", f"--run runs/{name} --out scores", home)
        assert_scored_as_logged(run, home / "scores")
    if name == "full":  # this one writes today's config and source, and no checkpoint
        succeed(trainer, f"--out runs/{name} --resume", home)
    succeed(trainer, f"--out runs/{name} --resume --steps 4", home)
    assert_continued_as_the_release_did(run, home / "expected" / name)


@pytest.mark.parametrize("release", ["dca1c2f", "b0a833d"])
def test_a_released_runs_own_command_resumes_it_though_its_recipe_has_changed(
    release, tmp_path, monkeypatch
):
    monkeypatch.chdir(unpack(release, tmp_path))
    flags = f"{COMMON} {RUNS['full']} --steps 2 --out runs/full".split()
    new, resumed = (settings.parse(grpo.Config, flags + more) for more in ([], ["--resume"]))
    assert (new.eval_temperature, resumed.eval_temperature) == (0.3, 1.0)
    assert Resume(resumed, Path("nano_grpo.py")).changed == {}


def test_a_queue_of_format_2_is_dropped_if_the_users_reward_has_been_edited(tmp_path):
    home = unpack("b0a833d", tmp_path)
    with (home / "own_task.py").open("a") as task:
        task.write("# edited\n")
    job = succeed("nano_grpo", "--out runs/lora --resume --steps 3", home)
    assert "queued groups, which the old rules judged" in job.output


# ---- What the migration refuses ----


def refusal(run):
    with pytest.raises(UserError) as caught:
        rebuild.migrate(Path(run), Path("own_task.py").resolve(), layout=None)
    assert not Path(run, PROBLEMS).exists()
    return str(caught.value)


@needs_history
def test_data_that_has_changed_is_refused(home):
    data = Path("questions.csv")
    data.write_text(data.read_text().replace("Say 3.", "Say three."))
    assert "questions.csv no longer gives the problems" in refusal("runs/own")


@needs_history
def test_a_config_cannot_have_python_in_its_own_folder_run(home):
    Path("runs/own/source/rows.py").write_text("open('ran', 'w')")
    edit_config("runs/own", eval_data=["more=runs/own/source/rows.py"])
    job = launch("eval", "--run", "runs/own", cwd=home, before=fork_the_reader)
    assert job.status == 2 and "runs only when you name it" in job.output
    assert not Path("ran").exists()


def test_with_no_history_the_message_gives_the_step(home, monkeypatch):
    monkeypatch.setattr(rebuild, "ROOT", home)
    assert "git fetch --unshallow" in refusal("runs/own")


# ---- What needs no problems, and so no history ----


def test_runs_of_all_releases_compare_and_show_their_episodes(home):
    unpack("69026fc", home / "first")
    unpack("b0a833d", home / "third")
    before = contents(home / "runs")
    runs = "first/runs/lora third/runs/curriculum runs/lora runs/curriculum runs/fork"
    job = succeed("eval", f"--compare {runs} --out figure", home)
    for label in ("lora_rank=4", "curriculum=measure", "trainer=my_grpo.py"):
        assert label in job.output
    assert "steps_per_sample" not in job.output  # which 69026fc did not have
    assert Path("figure/comparison.png").exists() and contents(home / "runs") == before

    succeed("eval", "--episodes first/runs/own", home)
    assert "Say 7." in Path("first/runs/own/episodes.html").read_text()
    for episode in read_log(home / "first/runs/own", EPISODES):
        prompt, reply = episode["turns"]
        assert episode["text"].startswith(prompt + reply) and [reply] == episode["replies"]


@pytest.mark.parametrize("release", ["69026fc", "dca1c2f", "b0a833d"])
def test_a_released_config_has_every_setting_and_its_trainer(release, tmp_path):
    saved = read_config(unpack(release, tmp_path) / "runs/lora")
    added_since = asdict(grpo.Config()).keys() - saved.keys()
    assert added_since == {"sleep"} and saved["trainer"] == "nano_grpo.py"  # it changes no result


def test_the_released_settings_keep_their_defaults(home):
    today = json.loads(json.dumps(asdict(grpo.Config())))
    assert read_config(home / "runs/own")["defaults"].items() <= today.items()


def test_a_zero_that_was_no_measurement_is_left_out_of_the_log(home):
    edit_config("runs/own", changes=[{"step": 1, "name": "kl_coef", "old": 0.0, "new": 0.05}])
    rows = [
        {"step": 1, "kl": 0.0, "clip_frac": 0.0, "eval/holdout/part=1∕2 or 50%/reward": 1},
        {"step": 2, "kl": 0.0, "eval/holdout/part=1%2F2 or 50%25/reward": 1},
        {"step": 3, "kl": 0.0, "grad_norm": 0.0, "trained_tokens": 0},
    ]
    write_rows(home / "runs/own" / METRICS, rows)
    assert read_log(home / "runs/own") == [
        {"step": 1, "clip_frac": 0.0, "eval/holdout/part=1%2F2 or 50%25/reward": 1},
        rows[1],
        {"step": 3, "trained_tokens": 0},
    ]


@pytest.mark.parametrize(("main_moved", "commit"), [(-50, "newer"), (50, "used")])
def test_a_hub_model_is_the_commit_that_the_cache_had_then(home, monkeypatch, main_moved, commit):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))
    edit_config("runs/own", model="some/model")
    began = os.path.getmtime("runs/own/checkpoints/step-000002")
    times = {"snapshots/older/config.json": -200, "snapshots/used/config.json": -100}
    times |= {"snapshots/newer/config.json": main_moved, "refs/main": main_moved}
    for name, seconds in times.items():
        path = home / "hub/models--some--model" / name
        files.write(path, b"newer")
        os.utime(path, (began + seconds, began + seconds))
    assert StoredRun(home / "runs/own").config["models"] == {"some/model": {"commit": commit}}


def test_a_stored_code_problem_with_conditions_is_still_graded():
    tests = {"fn_name": "half", "conditions": True, "inputs": ["(1, k=2)", "(0,)"]}
    tests["outputs"] = ["result == approx(0.5) and isclose(result, math.sqrt(0.25))", "not result"]
    problem = reader.current_problem({"problem": "Halve it.", "tests": tests})
    replies = [f"```python\ndef half(n, k=2): return n {sign} k\n```" for sign in "/*"]
    assert [code_task.reward(problem, [reply])["correct"] for reply in replies] == [1, 0]


@needs_history
def test_the_releases_reader_of_asserts_runs_in_todays_environment(tmp_path):
    release = rebuild._from_history(tmp_path, tmp_path / "release")
    rows = [{"text": "Halve it.", "test_list": ["assert half(1) == 0.5", "assert not half(0)"]}]
    write_rows(release / "rows.jsonl", rows)
    code = (
        "import json; from plumbing.data import load_problems; "
        "print(json.dumps(load_problems('rows.jsonl', 'code').problems))"
    )
    (problem,) = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=release))
    problem = reader.current_problem(problem)
    replies = [f"```python\ndef half(n): return n {sign} 2\n```" for sign in "/*"]
    assert [code_task.reward(problem, [reply])["correct"] for reply in replies] == [1, 0]


# ---- The release's tasks, copied elsewhere ----

ECHO = {"problem": "Echo.", "tests": {"inputs": ["1"], "outputs": ["1"]}}
HALF = {"problem": "Half?", "answer": "1/2"}
PUZZLE = {"nums": [2, 3], "target": 6}
WORD = {"word": "heart"}
RIGHT = {  # a row, and a reply that solves it
    "countdown": (PUZZLE, "<think></think><answer>2*3</answer>"),
    "math": (HALF, r"\boxed{0.5}"),
    "wordle": (WORD, "<guess>[HEART]</guess>"),
    "code": (ECHO, "```python\nprint(input())\n```"),
}
EXAMPLES = {  # with the settings that the manual gives them
    "calculator": {"stop": ("</tool_call>",), "max_turns": 3},
    "gym": {"eval_by": ("generator",)},
    "judge": {"task_args": ("url=unused", "judge=any")},
    "mix": {"eval_by": ("task",)},
    "nim": {"max_turns": 8},
    "number": {"data": "secrets.csv", "max_turns": 5},
    "reverse": {"data": "words.csv"},
    "trl": {},
}


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """A model whose replies end at random, so that a length penalty gives any task a gradient."""
    model = tiny_model(tmp_path_factory.mktemp("brief"), eos_token_id=list(range(150, 190)))
    tiny_tokenizer(TOOL_TEMPLATE).save_pretrained(model)
    return model


def assert_trains(cfg):
    task = task_for(cfg)
    data = Data.read(cfg, task, grpo.Chat(models.tokenizer(cfg.model)))
    groups = sampler_for(cfg, task).sample(data.draw(1, 1), cfg, "step 1")
    assign(groups, cfg)
    metrics = sgd_trainer(cfg).update(groups, cfg, 1.0)
    assert metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-3
    return task, data


SMALL = {"prompts_per_step": 2, "overlong_tokens": 12, "kl_coef": 0.0}


@needs_history
@pytest.mark.parametrize("name", RIGHT)
def test_a_released_task_trains_and_rewards_a_right_reply(name, brief, tmp_path):
    (tmp_path / "mine.py").write_text(from_history(f"{name}_task.py"))
    row, reply = RIGHT[name]
    write_rows(tmp_path / "rows.jsonl", [row])
    paths = {"task": str(tmp_path / "mine.py"), "data": str(tmp_path / "rows.jsonl")}
    task, data = assert_trains(config(brief, max_prompt_tokens=2000, **paths, **SMALL))
    replies = [reply, "I do not know."]
    assert [task.reward(data.train[0], [each])["correct"] for each in replies] == [1, 0]


@needs_history
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_example_trains(name, brief, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for file in (f"{name}_task.py", "trl_project.py", "secrets.csv", "words.csv"):
        text = from_history(f"docs/examples/{file}")
        Path(file).write_text(text.replace('"gsm8k"', '"sums.jsonl"'))  # which needs no download
    write_rows(Path("sums.jsonl"), [HALF])
    verdict = {"choices": [{"message": {"content": "[1, 0, 3, 2]"}}]}
    response = SimpleNamespace(json=lambda: verdict, raise_for_status=lambda: None)
    monkeypatch.setattr("requests.post", lambda *_, **__: response)
    values = {"task": f"{name}_task.py", "data": f"{name}_task.py"} | EXAMPLES[name]
    assert_trains(config(brief, **values, **SMALL))
