"""The tasks and scripts of docs/examples, each trained on the tiny model."""

import json
import re
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from types import SimpleNamespace

import pytest
from helpers import (
    TOOL_TEMPLATE,
    config,
    read_lines,
    sampler_for,
    task_for,
    untimed_metrics,
)
from launch import ROOT, launch, train

import nano_grpo as grpo
from checks.tiny import tiny_model, tiny_tokenizer
from plumbing.data import load_problems
from plumbing.training import models

EXAMPLES = ROOT / "docs/examples"


def example(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def trained(path, model, out, *flags, **options):
    """The first evaluation's metrics and the first step's."""
    small = ["--steps", 1, "--prompts-per-step", 6, "--group-size", 4, "--max-tokens", 16]
    small += ["--holdout", 8, "--model", model, "--out", out / "run"]
    train("--task", path, "--data", path, *small, *flags, **options)
    return untimed_metrics(out / "run")


def test_a_trl_project_trains(tiny, tmp_path):
    _, step = trained(EXAMPLES / "trl_task.py", tiny, tmp_path)
    assert step["grad_norm"] > 0 and {"reward/correct", "reward/brevity"} < step.keys()


def test_trl_functions_get_a_batch_of_their_own_types_and_may_return_none(monkeypatch):
    async def some(prompts, completions, completion_ids, **kwargs):
        assert prompts[0][0]["role"] == "user" and completion_ids == [[7, 2], [8, 2]]
        return [None, 2.0]

    project = example("trl_project", monkeypatch)
    project.reward_funcs, project.reward_weights = [project.correct, some], [0.25, 0.5]
    monkeypatch.setitem(sys.modules, "trl_project", project)
    task = example("trl_task", monkeypatch)
    problem = task.problems()[0]
    group = [
        grpo.Episode(problem, [5, 7 + n, 2], replies=[f"{4 + n}"], lengths=[2]) for n in (0, 1)
    ]
    assert [task.reward(problem, e.replies, e, group) for e in group] == [
        {"correct": 1, "correct_extra": -0.75, "some": None},
        {"correct": 0, "correct_extra": 0, "some": 1},
    ]


def test_a_reasoning_gym_mix_trains_and_rewards_right_answers(tiny, tmp_path, monkeypatch):
    start, _ = trained(EXAMPLES / "gym_task.py", tiny, tmp_path, "--eval-by", "generator")
    assert start["eval/holdout/generator=chain_sum/correct"] == 0
    task = example("gym_task", monkeypatch)
    problems = task.problems()
    assert sum(problem["generator"] == "chain_sum" for problem in problems) == 1500
    for problem in (problems[0], problems[-1]):
        reply = f"<answer>{problem['entry']['answer']}</answer>"
        assert task.reward(problem, [reply]) == {"correct": 1, "partial": 0}


def test_a_mix_logs_each_tasks_accuracy(tiny, tmp_path):
    sums = tmp_path / "sums.jsonl"
    rows = [{"problem": f"{n} + 1?", "answer": str(n + 1)} for n in range(2000)]
    sums.write_text("".join(json.dumps(row) + "\n" for row in rows))
    mix = (EXAMPLES / "mix_task.py").read_text().replace("gsm8k", str(sums))
    (tmp_path / "mix.py").write_text(mix)
    start, step = trained(tmp_path / "mix.py", tiny, tmp_path, "--eval-by", "task", "--holdout", 20)
    for task in ("countdown", "math"):
        assert start[f"eval/holdout/task={task}/correct"] == step[f"reward/_{task}_correct"] == 0


def test_a_task_that_imports_a_layout_reads_rows_as_the_original_does(tmp_path):
    (tmp_path / "mine.py").write_text("from math_task import LAYOUT, build_prompt, reward\n")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "1+1?", "answer": "So #### 2"}))
    task = task_for(config(task=str(tmp_path / "mine.py")))
    [problem] = load_problems(str(tmp_path / "rows.jsonl"), task.layout).problems
    assert task.reward(problem, [r"\boxed{2}"])["correct"] == 1


CALL = (
    '<tool_call>{"name": "calculate", "arguments": {"a": 1200, "op": "*", "b": 3000}}</tool_call>'
)


@pytest.fixture(scope="module")
def tool_user(tmp_path_factory):
    """The tiny model, after sft.py has taught it to call the calculator and to give the result."""
    folder = tmp_path_factory.mktemp("tools")
    tiny_model(folder / "tiny")
    tiny_tokenizer(TOOL_TEMPLATE).save_pretrained(folder / "tiny")
    (ask,) = runpy.run_path(str(EXAMPLES / "calculator_task.py"))["build_prompt"](
        {"a": 1200, "b": 3000}
    )
    demos = [
        [ask, {"role": "assistant", "content": CALL + " and more"}],
        *(
            [
                ask,
                {"role": "assistant", "content": CALL},
                {"role": "tool", "content": "3600000"},
                {"role": "assistant", "content": answer},
            ]
            for answer in ("3600000", "7")
        ),
    ]
    (folder / "demos.jsonl").write_text("".join(json.dumps({"messages": d}) + "\n" for d in demos))
    flags = ["--model", folder / "tiny", "--out", folder / "warm", "--lr", 3e-3, "--steps", 150]
    flags += ["--decay-steps", 30, "--no-gradient-checkpointing"]
    job = launch("docs.examples.sft", folder / "demos.jsonl", *flags)
    assert job.status == 0, job.output
    return str(folder / "warm")


def test_a_tool_episode_agrees_with_the_sampler_and_only_replies_carry_loss(tool_user, device):
    task = str(EXAMPLES / "calculator_task.py")
    cfg = config(
        tool_user, task=task, stop=("</tool_call>",), max_turns=3, max_tokens=100, group_size=16
    )
    (group,) = sampler_for(cfg).sample([{"a": 1200, "b": 3000}], cfg, "any")
    e, decode = max(group, key=lambda e: e.reward), models.tokenizer(tool_user).decode
    assert e.parts == {"correct": 1, "_calls": 1} and e.replies == [CALL, "3600000"]
    assert decode(e.tokens).endswith(
        f"assistant\n{CALL}<|im_end|>\n<|im_start|>tool\n3600000<|im_end|>\n"
        "<|im_start|>assistant\n3600000<|im_end|>"
    )
    assert (
        decode([t for t, chosen in zip(e.tokens, e.mask) if chosen]) == f"{CALL}3600000<|im_end|>"
    )
    logp, _ = grpo.token_logprobs(grpo.load_model(cfg, device), group, cfg)
    gap = (logp - grpo.padded([e.logprobs for e in group], device)).abs().max()
    print("largest gap", gap.item())
    assert gap < 1e-3


def test_the_calculator_task_trains(tool_user, tmp_path):
    flags = ["--stop", "</tool_call>", "--max-turns", 3, "--max-tokens", 100, "--eval-every", 0]
    (step,) = trained(EXAMPLES / "calculator_task.py", tool_user, tmp_path, *flags)
    assert step["reward/_calls"] > 0.3 and step["logprob_gap"] < 1e-4


def test_a_demonstration_has_the_templates_tokens_and_loss_on_its_replies_alone(tiny, monkeypatch):
    chat = grpo.Chat(models.tokenizer(tiny))
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    e = example("sft", monkeypatch).demonstration(messages, chat)
    whole = chat.tokenizer.apply_chat_template(messages, tokenize=False)
    assert chat.tokenizer.decode(e.tokens) + "\n" == whole
    chosen = [token for token, chosen in zip(e.tokens, e.mask) if chosen]
    assert chat.tokenizer.decode(chosen) == "2<|im_end|>4<|im_end|>"


ASKS, SAYS = {"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}


@pytest.mark.parametrize(
    "row, flags, cause",
    [
        ({"prompt": "1", "completion": "2"}, [], "needs `messages`"),
        ({"messages": [SAYS, ASKS, SAYS]}, [], "needs `messages`"),
        ({"messages": [ASKS, SAYS, ASKS]}, [], "needs `messages`"),
        ({"messages": [ASKS, SAYS, SAYS]}, [], "one reply"),
        ({"messages": [ASKS, SAYS | {"role": "Assistant"}, ASKS, SAYS]}, [], "'Assistant'"),
        (
            {"messages": [ASKS, SAYS | {"tool_calls": [{"name": "f"}]}]},
            [],
            "written in its content",
        ),
        ({"messages": [ASKS, SAYS]}, ["--dry-run"], "has no --dry-run"),
    ],
)
def test_a_warm_start_refuses_what_it_would_ignore(
    row, flags, cause, tiny, tmp_path, monkeypatch, capsys
):
    demos = tmp_path / "demos.jsonl"
    demos.write_text(json.dumps(row) + "\n")
    argv = [demos, "--model", tiny, "--out", tmp_path / "warm", "--steps", 1, *flags]
    with pytest.raises(SystemExit):
        example("sft", monkeypatch).main(list(map(str, argv)))
    assert cause in capsys.readouterr().err and not (tmp_path / "warm").exists()


@pytest.mark.parametrize("name", ["math", "code", "wordle"])
def test_no_easy_problem_is_also_a_demonstration(name, monkeypatch):
    def identities(problems):
        return {str(p.get("problem") or p["word"]) for p in problems}

    problems, demos = getattr(example("easy", monkeypatch), name)()
    assert len(problems) > 200 and len(demos) >= 240
    assert not identities(problems) & identities(problem for problem, _ in demos)


def test_no_two_easy_stories_hold_the_same_calculation(monkeypatch):
    problems, _ = example("easy", monkeypatch).math()
    calculations = {(*re.findall(r"\d+", p["problem"]), p["answer"]) for p in problems}
    assert len(calculations) == len(problems)


@pytest.mark.parametrize("name", ["math", "code"])
def test_an_easy_demonstration_is_right_by_chance_alone(name, monkeypatch):
    _, demos = getattr(example("easy", monkeypatch), name)()
    task = import_module(f"{name}_task")
    right = sum(task.reward(problem, replies)["correct"] for problem, replies in demos[:45])
    assert 8 <= right <= 22  # one operator of three


def test_the_easy_files_take_a_model_through_a_warm_start_and_a_run(tiny, tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "easy.py", "wordle", tmp_path], check=True)
    small = ["--recipe", EXAMPLES / "easy.toml", "--steps", 1, "--decay-steps", 0]
    small += ["--prompts-per-step", 2, "--max-model-len", 1024]
    warm = [tmp_path / "demos.jsonl", *small, "--model", tiny, "--out", tmp_path / "warm"]
    subprocess.run([sys.executable, EXAMPLES / "sft.py", *map(str, warm)], check=True)
    flags = ["--task", "wordle", "--data", tmp_path / "problems.jsonl", "--max-turns", 2]
    train(*small, *flags, "--holdout", 2, "--model", tmp_path / "warm", "--out", tmp_path / "run")
    assert {e["problem"]["word"][0] for e in read_lines(tmp_path / "run/episodes.jsonl")} == {"s"}


def test_the_short_wordles_demonstrations_ignore_the_marks(monkeypatch):
    problems, demos = example("easy", monkeypatch).wordle_short()
    task = import_module("wordle_task")
    wins = [task.reward(problem, replies)["correct"] for problem, replies in demos]
    assert sum(wins) / len(wins) == 2 / len(problems)


def test_the_multiplication_studys_files_make_a_run_that_logs_each_kind(tmp_path):
    study, demos = EXAMPLES / "multiplication", tmp_path / "demos.jsonl"
    subprocess.run([sys.executable, study / "puzzles.py", tmp_path], check=True)
    subprocess.run([sys.executable, EXAMPLES / "small_model.py", demos, tmp_path / "m"], check=True)
    flags = ["--task", study / "task.py", "--data", tmp_path / "problems.jsonl", "--steps", 1]
    flags += ["--recipe", EXAMPLES / "small.toml", "--model", tmp_path / "m", "--holdout", 10]
    flags += ["--eval-by", "kind", "--eval-samples", 2, "--task-args", "cue=true"]
    train(*flags, "--out", tmp_path / "run")

    scores = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    for kind in ("add%2Fsub", "needs-mult"):
        assert {f"eval/holdout/kind={kind}/{key}" for key in ("_tries", "pass@2")} <= scores.keys()
    for episode in read_lines(tmp_path / "run/episodes.jsonl"):
        problem = episode["problem"]
        cued = sorted(problem["nums"], reverse=problem["kind"] == "add/sub")
        assert re.search(r"\D+".join(map(str, cued)), episode["turns"][0])


def say_a_digit_or_stop():
    params = grpo.Sampler.params

    def limited(sampler, *args):
        made = params(sampler, *args)
        made.allowed_token_ids = [2, *sampler.chat.tokenizer.convert_tokens_to_ids(["1", "3"])]
        return made

    grpo.Sampler.params = limited
    grpo.UpdateMetrics.check = lambda *_: None  # the trainer does not know of the limit


def test_the_game_trains(tiny, tmp_path):
    flags = ["--max-turns", 8, "--eval-every", 0]
    (step,) = trained(EXAMPLES / "nim_task.py", tiny, tmp_path, *flags, before=say_a_digit_or_stop)
    assert step["grad_norm"] > 0 and -0.1 < step["reward/turn_1"] < 0


def test_the_game_makes_each_move_once(monkeypatch):
    nim, problem = example("nim_task", monkeypatch), {"stones": 3, "seed": 0}
    for replies, won in ((["3"], 1), (["2"], 0)):
        e = grpo.Episode(problem)
        assert "3 stones. How" in nim.build_prompt(problem, [], e)[0]["content"]
        assert nim.build_prompt(problem, replies, e) == []
        assert nim.reward(problem, replies, e) == {"correct": won, "turn_0": 0}


class Judge(BaseHTTPRequestHandler):
    """It prefers replies that come earlier in the alphabet."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        replies = json.loads(request["messages"][0]["content"].partition("\n")[2])["replies"]
        self.server.calls.append(self.path)
        verdict = f"Not [0]. {[int(n) for n in sorted(replies, key=replies.get)]}"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())


def test_the_judge_is_asked_once_a_group_and_its_order_becomes_the_rewards(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--task-args", f"url=http://127.0.0.1:{server.server_port}/v1", "judge=any"]
        _, step = trained(EXAMPLES / "judge_task.py", tiny, tmp_path, "--holdout", 2, *flags)
        server.shutdown()
    assert server.calls == ["/v1/chat/completions"] * (1 + 6)  # one is the check at the start
    group = read_lines(tmp_path / "run/episodes.jsonl")[:4]
    rewards = [e["reward"] for e in sorted(group, key=lambda e: e["replies"])]
    assert rewards == pytest.approx([1, 2 / 3, 1 / 3, 0]) and step["grad_norm"] > 0


@pytest.mark.parametrize("path", [*EXAMPLES.glob("*_task.py")], ids=lambda path: path.name)
def test_each_task_is_under_50_lines(path):
    assert len(path.read_text().splitlines()) < 50
