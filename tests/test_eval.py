import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from launch import ROOT, launch, train

import eval as evaluation
from checks.tiny import LETTER_TASK, letter_flags, tiny_model, tiny_tokenizer
from nano_grpo import Chat, Episode
from plumbing.data import problem_key
from plumbing.data.curriculum import read_pass_rates
from plumbing.evaluation import results
from plumbing.preflight import settings
from plumbing.storage import source
from plumbing.storage.stored import read_config, read_log
from plumbing.training import models
from plumbing.training.format import checkpoint_path

SUMS = [{"problem": f"{n} + 1?", "answer": str(n + 1), "level": 1 + n % 5} for n in range(6)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_summary(folder):
    return json.loads((folder / "summary.json").read_text())


def main(*flags):
    evaluation.main([str(flag) for flag in flags])


def refusal(capsys, *flags):
    with pytest.raises(SystemExit) as stopped:
        main(*flags)
    assert stopped.value.code == 2
    return capsys.readouterr().err


def sum_parts(problem, g):
    """The sum n + 1 is solved by its first n samples, and nothing else is."""
    parts = {"correct": float(g < int(problem.get("answer", 0)) - 1)}
    if g == 0 and problem.get("level") != 2:
        parts["_first"] = 1.0 + parts["correct"]
    return parts


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """Scripted episodes in place of vLLM's, so that each score is known."""
    monkeypatch.chdir(tmp_path)
    state = SimpleNamespace(started=0, calls=[], fail_at=None, truncated=(), parts=sum_parts)

    def sample(problems, cfg, label, top_p, evaluating):
        if len(state.calls) == state.fail_at:
            raise KeyboardInterrupt
        state.calls.append((label, len(problems), cfg, top_p))
        return [[episode(p, g) for g in range(cfg.group_size)] for p in problems]

    def episode(problem, g):
        parts = state.parts(problem, g)
        found = Episode(problem, replies=["\x1b[2J"], lengths=[3], parts=parts)
        found.reward = sum(value for name, value in parts.items() if name[0] != "_")
        found.truncated = g in state.truncated
        return found

    def start(self, what, waiting):
        state.started += 1
        self.cfg, self.held = what.cfg, what.cfg.model
        self.sampler = SimpleNamespace(sample=sample)

    monkeypatch.setattr(evaluation.Examiner, "__init__", start)
    monkeypatch.setattr(evaluation.Examiner, "swap", lambda self, new: setattr(self, "held", new))
    return state


@pytest.fixture
def sums(tmp_path, tiny):
    return ["--task", "math", "--model", tiny, "--data", write_rows(tmp_path / "sums.jsonl", SUMS)]


def test_scores_are_summarised_and_the_curriculum_reads_them(engine, sums, tmp_path):
    flags = ["--samples", 4, "--pass-at", 2, "--where", "level<5", "--by", "level", "--greedy"]
    main(*sums, *flags, "--out", "out")
    records = read_summary(tmp_path / "out")["results"]
    greedy, sampled = (record for record in records if not record["group"])
    assert (greedy["temperature"], greedy["accuracy"]["mean"]) == (0, 0.8)
    assert sampled["accuracy"]["mean"] == pytest.approx((0 + 1 + 2 + 3 + 4) / 20)
    assert sampled["pass@2"]["mean"] == pytest.approx((0 + 1 / 2 + 5 / 6 + 1 + 1) / 5)
    by_level = [(r["group"]["level"], r["accuracy"]["mean"]) for r in records[-4:]]
    assert by_level == [("1", 0.5), ("2", 0.25), ("3", 0.5), ("4", 0.75)]
    rates = read_pass_rates(tmp_path / "out" / "sums.jsonl")
    assert [rates.get(problem_key(p, "math")) for p in SUMS] == [0, 0.25, 0.5, 0.75, None, 1]


def test_a_prompt_that_is_too_long_counts_as_unsolved(engine, sums, tmp_path, capsys):
    rows = [SUMS[5] | {"tag": "\x1b[2J"}, {"problem": "x" * 300, "answer": "9", "tag": "b"}]
    write_rows(tmp_path / "sums.jsonl", rows)
    main(*sums, "--max-model-len", 200, "--by", "tag", "--out", "out")
    record = read_summary(tmp_path / "out")["results"][0]
    assert (record["problems"], record["too_long"], record["accuracy"]["mean"]) == (2, 1, 0.5)
    said = capsys.readouterr().out
    assert "Too long for a context of 200 tokens: 1 " in said and "\x1b" not in said


def test_an_interrupted_evaluation_continues(engine, sums, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "EPISODES_PER_ROUND", 2)
    engine.fail_at = 2
    with pytest.raises(KeyboardInterrupt):
        main(*sums, "--out", "out")
    with (tmp_path / "out" / "sums.jsonl").open("a") as file:
        file.write('{"key": "half a round"}\n{"key": "cut sh')
    engine.fail_at = None
    main(*sums, "--out", "out")
    main(*sums, "--out", "out", "--by", "level")
    assert [call[0] for call in engine.calls] == ["sums", "sums 2", "sums 4"]
    assert engine.started == 2
    keys = [row["key"] for row in read_rows(tmp_path / "out" / "sums.jsonl")]
    assert keys == [problem_key(problem, "math") for problem in SUMS]


def test_another_result_is_never_overwritten(engine, sums, tmp_path, capsys):
    main(*sums)
    main(*sums, "--seed", 1)
    first, second = sorted((tmp_path / "evals").iterdir())
    assert second.name == f"{first.name}-2"
    assert "its seed differs" in refusal(capsys, *sums, "--seed", 2, "--out", first)
    assert "it has a sums.jsonl" in refusal(capsys, *sums, "--out", tmp_path)


def test_new_weights_in_an_old_place_are_scored_afresh(engine, sums, tmp_path, capsys):
    main(*sums, "--model", tiny_model(tmp_path / "m"), "--out", "out")
    tiny_model(tmp_path / "m", seed=1)
    assert "its model differs" in refusal(capsys, *sums, "--model", "m", "--out", "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model runs/a/checkpoints/step-000009", "does not exist"),
        ("--by levle", "Did you mean level?"),
        ("--where colour=red", "no column colour"),
        ("--samples 4 --pass-at 8", "from 1 to --samples, which is 4"),
        ("--where level=7", "No problem of sums has level=7"),
        ("--samples 0", "--samples is 0. Input should be greater than 0"),
        ("--temperature nan", "--temperature is nan. Input should be a finite"),
        ("--top-p 1.5", "--top-p is 1.5. Input should be less than or equal to 1"),
        ("--limit -1", "--limit is -1. Input should be greater than or equal to 0"),
        ("--max-model-len 20", "No prompt of sums leaves room"),
        ("--max-model-len 9000", "reads at most 8192"),
        ("--data sums.jsonl sums.jsonl", "Two sets are named sums"),
        ("--table math", "Cannot tell which set"),
        ("--table math --samples 2", "--table does not take --samples"),
        ("--table countdown", "cannot score the task math"),
        ("--run somewhere", "--run does not take --task"),
        ("--compare somewhere", "--compare does not take"),
        ("--metrics clip_frac", "Add --compare"),
        ("--max-tokens 300 --max-model-len 200", "more than --max-model-len"),
        ("--labels a", "Add --compare"),
        ("--episodes somewhere", "--episodes does not take"),
        ("--out sums.jsonl", "Cannot use sums.jsonl as --out"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(engine, sums, capsys, flags, message):
    assert message in refusal(capsys, *sums, *flags.split())
    assert engine.started == 0


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "eval.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--compare" in done.stdout and "torch" not in done.stderr


def test_a_default_model_that_needs_a_gpu_is_refused(capsys):
    assert "Qwen/Qwen2.5-3B needs a GPU" in refusal(capsys, "--table", "countdown")


def test_unset_flags_follow_the_recipe(engine, tiny):
    main("--recipe", "countdown-cpu", "--model", tiny, "--max-tokens", 8)
    ((label, count, cfg, _),) = engine.calls
    recipe = settings.recipes()["countdown-cpu"]
    assert (label, count, cfg.max_tokens) == ("holdout", recipe["holdout"], 8)
    assert list(cfg.task_args) == recipe["task_args"]


def test_math_table_follows_the_published_protocol(engine, tiny, tmp_path, capsys):
    names = ["MATH-500.jsonl", "gsm8k_test.jsonl", "aime24.jsonl", "aime_2025.jsonl", "x.jsonl"]
    *named, other = (write_rows(tmp_path / name, SUMS) for name in names)
    main("--table", "math", "--model", tiny, "--data", *named, f"aime26={other}")
    calls = [(n, c.group_size, c.temperature, p, c.max_tokens) for n, _, c, p in engine.calls]
    assert calls == [
        ("math500-greedy", 1, 0, 1, 4096),
        ("math500", 4, 0.6, 0.95, 4096),
        ("gsm8k", 1, 0, 1, 1024),
        *((f"aime{year}", 16, 0.6, 0.95, 4096) for year in (24, 25, 26)),
    ]
    assert engine.calls[0][2].max_model_len == 5120
    said = capsys.readouterr().out
    row = next(line for line in said.splitlines() if "levels 3-5" in line)
    assert [cell.split()[0] for cell in row.split("|")[2:6]] == ["75.0", "21.0", "55.2", "59.0"]
    assert "published base" in said and "27.3 at step 25" in " ".join(said.split())
    assert "published step 200" in said and "departs" not in said
    assert "gained-and-lost" not in said  # only a run has that file


def test_countdown_table_fills_its_four_cells(engine, tiny, tmp_path):
    flags = ["--table", "countdown", "--data", "builtin", "--limit", 8, "--out", "out"]
    main(*flags, "--model", tiny)
    ((_, _, cfg, _),) = engine.calls
    assert (cfg.group_size, cfg.temperature, cfg.max_tokens) == (10, 0.7, 1024)
    summary = read_summary(tmp_path / "out")
    assert [record["problems"] for record in summary["results"]] == [8, 2, 2, 2, 2]
    assert "This departs from the published protocol by --limit." in summary["notes"]
    assert "first answer after the thought" in (tmp_path / "out/summary.md").read_text()


def test_under_the_math_table_a_truncated_reply_is_unsolved(engine, sums, tiny, tmp_path):
    engine.truncated = [0]
    sets = [f"{name}=sums.jsonl" for name in ("math500", "gsm8k", "aime24", "aime25", "aime26")]
    main("--table", "math", "--model", tiny, "--data", *sets, "--out", "table")
    cells = read_summary(tmp_path / "table")["table"]["measured"][str(tiny)]
    assert cells["GSM8K greedy"]["mean"] == 0
    assert cells["MATH-500 avg@4"]["mean"] == pytest.approx((0 + 0 + 1 + 2 + 3 + 3) / 24)
    assert read_rows(tmp_path / "table/math500.jsonl")[2]["pass_rate"] == 1 / 4
    main(*sums, "--out", "plain")
    assert read_summary(tmp_path / "plain")["results"][0]["accuracy"]["mean"] == 5 / 6


def test_a_part_is_averaged_over_the_episodes_that_report_it(engine, sums, tmp_path):
    main(*sums, "--samples", 4, "--by", "level", "--out", "out")
    whole, _, second, *_ = read_summary(tmp_path / "out")["results"]
    assert whole["reward/_first"]["mean"] == pytest.approx((1 + 2 + 2 + 2 + 2) / 5)
    assert (second["group"], second["reward/_first"]) == ({"level": "2"}, None)


def test_an_edit_to_a_file_that_the_task_imports_is_scored_afresh(engine, tiny, tmp_path, capsys):
    (tmp_path / "own.py").write_text("from rules_of_own import build_prompt, reward\n")
    rules = Path(shutil.copy(LETTER_TASK, tmp_path / "rules_of_own.py"))
    data = write_rows(tmp_path / "topics.jsonl", [{"topic": "cats"}])
    flags = ["--task", "own.py", "--model", tiny, "--data", data, "--out", "out"]
    main(*flags)
    main(*flags)
    rules.write_text(rules.read_text() + "# edited\n")
    assert "its code differs" in refusal(capsys, *flags)
    assert engine.started == 1


def test_an_edit_to_a_grader_is_scored_afresh(engine, sums, tmp_path, capsys, monkeypatch):
    copy = shutil.copytree(ROOT / "plumbing", tmp_path / "copy/plumbing")
    monkeypatch.setattr(source, "ROOT", copy.parent)
    main(*sums, "--out", "out")
    for path in (copy / "graders/__init__.py", min(copy.glob("graders/**/*.toml"))):
        original = path.read_text()
        path.write_text(original + "# edited\n")
        assert "its code differs" in refusal(capsys, *sums, "--out", "out")
        path.write_text(original)
    main(*sums, "--out", "out")
    assert engine.started == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [("chat_template.jinja", "chat template"), ("generation_config.json", "model")],
)
def test_an_edit_to_the_models_files_is_scored_afresh(engine, sums, tiny, capsys, name, cause):
    path = Path(shutil.copytree(tiny, Path(name).stem), name).resolve()
    flags = [*sums, "--model", path.parent, "--out", "out"]
    main(*flags)
    path.write_text(" " + path.read_text())
    assert f"its {cause} differs" in refusal(capsys, *flags)


@pytest.mark.parametrize(
    ("parts", "accuracy"),
    [
        (lambda level: {"format": 1, "accuracy": 0}, None),
        (lambda level: {"right": level == 1, "_logged": 7}, 2 / 6),
        (lambda level: {"closeness": 0.5 if level == 5 else 1}, None),  # 1 in the first rounds
        (lambda level: {"format": 1, "correct": 0}, 0),
    ],
)
def test_accuracy_is_correct_or_an_only_part_of_zeros_and_ones(
    engine, sums, tmp_path, monkeypatch, capsys, parts, accuracy
):
    monkeypatch.setattr(results, "EPISODES_PER_ROUND", 4)
    engine.parts = lambda problem, *_: parts(problem["level"])
    main(*sums, "--samples", 2, "--out", "out")
    (record,) = read_summary(tmp_path / "out")["results"]
    rates = [row["pass_rate"] for row in read_rows(tmp_path / "out/sums.jsonl")]
    if accuracy is None:
        assert not {"accuracy", "pass@2"} & record.keys() and rates == [None] * 6
        assert "avg@2" not in capsys.readouterr().out
    else:
        assert record["accuracy"]["mean"] == record["pass@2"]["mean"] == sum(rates) / 6 == accuracy


def test_a_reward_that_asks_for_its_group_gets_a_whole_one_when_greedy_too(engine, tiny, tmp_path):
    (tmp_path / "ranked.py").write_text(RANKED)
    data = write_rows(tmp_path / "shares.jsonl", [{"share": 1}])
    main("--task", "ranked.py", "--model", tiny, "--data", data, "--greedy", "--pass-at", 8)
    sizes = [(label, cfg.group_size) for label, _, cfg, _ in engine.calls]
    assert sizes == [("shares-greedy", 8), ("shares", 8)]


def test_a_typed_line_break_stops_a_reply(engine, sums):
    main(*sums, "--stop", r"\n\n", r"\boxed")
    assert engine.calls[0][2].stop == ("\n\n", r"\boxed")


def test_a_datasets_text_stays_text_in_the_summary(engine, sums, tmp_path):
    write_rows(tmp_path / "sums.jsonl", [SUMS[0] | {"<b>": "<img src=x>"}])
    main(*sums, "--by", "<b>", "--out", "out")
    assert "&lt;b>=&lt;img src=x>" in (tmp_path / "out/summary.md").read_text()


def test_nothing_private_reaches_a_summary(engine, tiny, tmp_path, capsys):
    model = shutil.copytree(tiny, tmp_path / "SECRET/model")
    task = shutil.copy(ROOT / "math_task.py", tmp_path / "SECRET/SECRET_task.py")
    data = write_rows(tmp_path / "SECRET/sums.jsonl", SUMS)
    sets = [f"{name}={data}" for name in ("math500", "gsm8k", "aime24", "aime25", "aime26")]
    flags = ["--table", "math", "--task", task, "--model", model, "--data", *sets, "--out", "out"]
    main(*flags, "--stop", "SECRET", "--task-args", "key=SECRET")
    for name in ("summary.md", "protocol.json"):
        assert "SECRET" not in (tmp_path / "out" / name).read_text()
    assert "SECRET" not in (tmp_path / "out/summary.json").read_text().replace(str(model), "")
    other = ["--stop", "SECRET", "--task-args", "key=another"]
    assert "its task_args differs" in refusal(capsys, *flags, *other)


def test_an_episode_without_a_whole_correct_is_unsolved(engine, sums, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "EPISODES_PER_ROUND", 1)
    by_level = {2: {"correct": 1}, 3: {"correct": 0.5}}
    engine.parts = lambda problem, _: {"format": 1} | by_level.get(problem["level"], {})
    main(*sums, "--out", "out")
    assert read_summary(tmp_path / "out")["results"][0]["accuracy"]["mean"] == 1 / 6
    assert [row["pass_rate"] for row in read_rows(tmp_path / "out/sums.jsonl")] == [
        0,
        1,
        0,
        0,
        0,
        0,
    ]


# ---- With vLLM ----


def adapter_of(model, folder, **lora):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", **lora}, init_lora_weights=False)
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    policy.save_pretrained(folder, save_embedding_layers=False)
    return policy


def generate(model, chat, messages, count):
    """What transformers replies, greedily."""
    prompt, stops = chat.encode(messages), [chat.tokenizer.eos_token_id, *chat.stop_tokens]
    tokens = model.generate(
        input_ids=torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=stops
    )[0, len(prompt) :].tolist()
    return chat.tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens)


def test_greedy_replies_of_an_adapter_equal_transformers(tmp_path):
    base = tiny_model(tmp_path / "base", initializer_range=0.2)  # wide enough not to repeat itself
    policy = adapter_of(base, tmp_path / "adapter", use_rslora=True).eval()
    topics = ["cats", "the sea", "9"]
    data = write_rows(tmp_path / "topics.jsonl", [{"topic": topic} for topic in topics])
    flags = ["--task", LETTER_TASK, "--data", data, "--temperature", 0, "--max-tokens", 12]
    job = launch("eval", *flags, "--model", tmp_path / "adapter", "--out", tmp_path / "out")
    assert job.status == 0, job.output

    chat = Chat(tiny_tokenizer())
    prompts = [[{"role": "user", "content": f"Write about {topic}."}] for topic in topics]
    expected = [generate(policy, chat, prompt, 12) for prompt in prompts]
    assert [row["replies"][0][0] for row in read_rows(tmp_path / "out/topics.jsonl")] == expected
    with policy.disable_adapter():
        assert [generate(policy, chat, prompt, 12) for prompt in prompts] != expected


def test_every_turn_of_an_episode_is_played(tiny, tmp_path):
    task = tmp_path / "turns.py"
    task.write_text(
        "def build_prompt(problem, replies=()): return [{'role': 'user', 'content': 'Go on.'}]\n"
        "def reward(problem, replies): return {'turns': len(replies) * problem['pay']}\n"
    )
    model = tiny_model(tmp_path / "brief", eos_token_id=list(range(320)))  # any token ends a turn
    data = write_rows(tmp_path / "one.jsonl", [{"id": 1}])
    flags = ["--task", task, "--data", data, "--max-turns", 3, "--task-args", "pay=0.25"]
    job = launch("eval", *flags, "--model", model, "--out", tmp_path / "out")
    assert job.status == 0, job.output
    (record,) = read_summary(tmp_path / "out")["results"]
    assert (record["reward"]["mean"], record["reply_tokens"]["mean"]) == (0.75, 3)
    assert "has no accuracy" in job.output


RANKED = """
def build_prompt(problem, replies, episode):
    episode.state["asked"] = episode.state.get("asked", 0) + 1
    return [{"role": "user", "content": f"Write {problem['share']}."}]

def reward(problem, replies, episode, group):
    parts = {"_group": len(group), "_asked": episode.state["asked"], "_tokens": episode.lengths[0]}
    parts["_evaluating"] = float(episode.evaluating)
    return parts | {"share": float(problem["share"]), "_unused": None}
"""


def test_stops_groups_python_data_and_an_own_recipe_work_together(tiny, tmp_path):
    (tmp_path / "ranked.py").write_text(RANKED)
    rows = "[{'share': Fraction(n, 4), 'seen': {n}, 'map': {(n, n): 0}} for n in (1, 2)]"
    (tmp_path / "rows.py").write_text(f"from fractions import Fraction\nproblems = lambda: {rows}")
    (tmp_path / "own.toml").write_text(
        f"[own]\ntask='ranked.py'\nmodel='{tiny}'\nmax_tokens=200\ngroup_size=3\n"
    )
    flags = ["--recipe", "own.toml", "--data", "rows.py", "--stop", *"aeiou"]
    job = launch("eval", *flags, "--by", "share", "--out", "out", cwd=tmp_path)
    assert job.status == 0, job.output
    record = read_summary(tmp_path / "out")["results"][0]
    means = [record[f"reward/{part}"]["mean"] for part in ("share", "_group", "_asked", "_tokens")]
    assert means == [3 / 8, 3, 1, record["reply_tokens"]["mean"]]
    assert record["reward/_evaluating"]["mean"] == 1
    replies = [r for row in read_rows(tmp_path / "out/rows.jsonl") for (r,) in row["replies"]]
    assert any(reply.endswith(tuple("aeiou")) for reply in replies)
    assert not any(re.search("(?s)[aeiou].{4}", reply) for reply in replies)
    again = launch("eval", *flags, "--out", "out", cwd=tmp_path)
    assert "2 of 2 rows are in" in again.output


OWN_TASK = """
def build_prompt(problem, replies): return [{"role": "user", "content": str(problem)}]

def reward(problem, replies):
    from rules.worth import POINTS
    return {"points": POINTS}
"""


def import_from_here():
    sys.path.insert(0, "")


def rewards_and_tokens(folder):
    records = read_summary(folder)["results"]
    return {(record["reward"]["mean"], record["reply_tokens"]["mean"]) for record in records}


def test_a_run_is_scored_by_the_users_code_unless_they_name_the_saved_copy(tiny, tmp_path):
    fork = (ROOT / "nano_grpo.py").read_text()
    fork = fork.replace("max_tokens=cfg.max_tokens,", "max_tokens=cfg.brief,")
    fork = fork.replace("    max_turns: ", "    brief: int = 7\n    max_turns: ")
    (tmp_path / "my_grpo.py").write_text(fork)
    (tmp_path / "own.py").write_text(OWN_TASK)
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/worth.py").write_text("POINTS = 0.25\n")
    start = shutil.copytree(tiny, tmp_path / "start")
    flags = [*letter_flags(tmp_path, str(start)), "--task", "own.py", "--steps", 1, "--brief", 2]
    job = launch("my_grpo", *flags, "--out", "run", cwd=tmp_path, before=import_from_here)
    assert job.status == 0, job.output
    elsewhere = tmp_path / "else where"
    elsewhere.mkdir()
    (tmp_path / "run").rename(elsewhere / "a run")
    start.rename(elsewhere / "moved")
    flags = ["--run", "a run", "--model", "moved"]

    (tmp_path / "rules/worth.py").write_text("POINTS = 100\n")
    job = launch("eval", *flags, cwd=elsewhere)
    assert job.status == 0, job.output
    assert rewards_and_tokens(elsewhere / "a run/evals/own") == {(100, 2)}
    assert "Edited: rules/worth.py. To use the saved code" in job.output
    shared = (elsewhere / "a run/evals/own/summary.md").read_text()
    assert "not as the run saved it" in shared and not re.search("worth|moved|--run", shared)

    for name in ("my_grpo.py", "own.py", "topics.jsonl"):
        (tmp_path / name).unlink()
    job = launch("eval", *flags, cwd=elsewhere)
    assert job.status == 2 and "my_grpo.py, which is not here" in job.output
    _python, *command = shlex.split(job.output.split("If you trust it: ")[1])
    assert command == ["a run/source/eval.py", *flags]
    env = os.environ | {"PYTHONPATH": ""}
    subprocess.run([sys.executable, *command], cwd=elsewhere, env=env, check=True)
    assert rewards_and_tokens(elsewhere / "a run/evals/own-2") == {(0.25, 2)}


HUB_MODEL = "someone/moving"


def push(cache, commit, seed):
    """Move the model's main branch, in a hub cache."""
    repository = cache / "models--someone--moving"
    tiny_model(repository / "snapshots" / commit, seed=seed)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


def use_cache(cache, set_attribute=setattr):
    set_attribute(constants, "HF_HUB_CACHE", str(cache))
    set_attribute(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def moved_run(tmp_path_factory):
    """A LoRA run. Since it ended, it has moved, its data is gone, and its model was pushed to."""
    folder = tmp_path_factory.mktemp("run")
    push(folder / "hub", "a" * 40, seed=0)
    flags = [*letter_flags(folder, HUB_MODEL), "--data", "topics.jsonl", "--out", "first"]
    flags += ["--steps", 4, "--save-every", 2, "--eval-every", 2, "--lora-rank", 4]
    train(*flags, cwd=folder, before=partial(use_cache, folder / "hub"))
    (folder / "topics.jsonl").unlink()
    push(folder / "hub", "b" * 40, seed=1)
    return (folder / "first").rename(folder / "run")


@pytest.fixture
def run(moved_run, monkeypatch):
    use_cache(moved_run.parent / "hub", monkeypatch.setattr)
    return moved_run


def edited_copy(run, folder, **config):
    shutil.copytree(run, folder)
    (folder / "config.json").write_text(json.dumps(read_config(run) | config))
    return folder


def test_a_runs_checkpoints_score_as_they_did_in_training(run, tmp_path):
    job = launch("eval", "--run", run, cwd=tmp_path, before=partial(use_cache, run.parent / "hub"))
    assert job.status == 0, job.output
    logged = {row["step"]: row.get("eval/holdout/reward") for row in read_log(run)}
    records = read_summary(run / "evals" / "letter")["results"]
    scored = {record["step"]: record["reward"]["mean"] for record in records}
    assert scored == pytest.approx({step: logged[step] for step in (0, 2, 4)})
    assert records[-1]["reward_change"]["mean"] == pytest.approx(logged[4] - logged[0])
    assert logged[4] > logged[0]
    assert job.output.count("Starting vLLM") == 1 and "not as the run saved" not in job.output
    assert (run / "evals" / "letter" / "curve.pdf").stat().st_size > 0


def test_another_commit_of_a_hub_model_is_scored_afresh(engine, run, sums, capsys):
    flags = [*sums, "--model", HUB_MODEL, "--out", "out"]
    models.pin(HUB_MODEL, {"commit": "a" * 40})
    main(*flags)
    models.pin(HUB_MODEL, {})  # as in a new process, which follows main
    assert "its model differs" in refusal(capsys, *flags)


@pytest.mark.parametrize("setting", ["task", "trainer", "data"])
def test_no_code_in_a_run_that_someone_sent_is_run(engine, run, tmp_path, capsys, setting):
    planted = tmp_path / "sent/source/planted.py"
    sent = edited_copy(run, tmp_path / "sent", **{setting: str(planted)})
    for path in [planted, *sent.glob("source/*.py")]:
        path.write_text("open('ran', 'w')\n")
    if setting == "data":
        main("--run", sent)
        assert "came from Python" in refusal(capsys, "--run", sent, "--table", "countdown")
    else:
        assert f"python {sent}/source/eval.py --run {sent}" in refusal(capsys, "--run", sent)
    assert not (tmp_path / "ran").exists()


def test_a_runs_training_problems_are_not_held_out(engine, run, tmp_path):
    data = write_rows(tmp_path / "topics.jsonl", [{"topic": f"no. {n}"} for n in range(14)])
    main("--run", run, "--data", data, "--out", "out")
    summary = read_summary(tmp_path / "out")
    assert [record["problems"] for record in summary["results"]] == [4, 4, 4]
    assert "Left out of topics: 10 (among the run's training problems)." in summary["notes"]


def test_the_problems_gained_and_lost_are_named(engine, run, tmp_path, capsys):
    answers = iter([1, 1, 0, 0] * 2 + [0, 1, 0, 1])  # of the start and the two checkpoints
    engine.parts = lambda *_: {"correct": next(answers)}
    main("--run", run, "--out", "out")
    assert "gained-and-lost.jsonl" in capsys.readouterr().out
    gained, lost = read_rows(tmp_path / "out/gained-and-lost.jsonl")
    assert (gained["step"], gained["change"], gained["line"]) == (4, "gained", 4)
    assert (lost["step"], lost["change"], lost["line"]) == (4, "lost", 1)
    assert gained["problem"] == read_rows(tmp_path / "out/step-000004/holdout.jsonl")[3]["problem"]


def test_a_newer_checkpoint_is_added_to_the_same_results(engine, run, tmp_path):
    copy = edited_copy(run, tmp_path / "copy")
    aside = checkpoint_path(copy, 4).rename(tmp_path / "aside")
    main("--run", copy, "--out", "out")
    aside.rename(checkpoint_path(copy, 4))
    main("--run", copy, "--out", "out")
    assert [record["step"] for record in read_summary(tmp_path / "out")["results"]] == [0, 2, 4]
    assert len(engine.calls) == 3


def test_a_damaged_run_is_refused(engine, run, tiny, tmp_path, capsys):
    copy = edited_copy(run, tmp_path / "copy")
    assert "start model's folder that has moved" in refusal(capsys, "--run", copy, "--model", tiny)
    (checkpoint_path(copy, 2) / "model.safetensors").unlink()
    assert "step-000002 has no weights" in refusal(capsys, "--run", copy)
    shutil.rmtree(copy / "checkpoints")
    assert "has no checkpoint" in refusal(capsys, "--run", copy)
    assert "is a run" in refusal(capsys, "--task", "math", "--model", copy)
    assert engine.started == 0
