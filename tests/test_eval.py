import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launch import ROOT, launch, train
from plumbing.problems import problem_key

import eval as evaluation
from checks.tiny import LETTER_TASK, tiny_model, tiny_tokenizer
from nano_grpo import Chat, Episode
from plumbing import run_format, settings
from plumbing.data import read_pass_rates
from plumbing.evaluation import results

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


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """In place of vLLM: the sum n + 1 is solved by its first n samples, and nothing else is."""
    monkeypatch.chdir(tmp_path)
    state = SimpleNamespace(started=0, calls=[], fail_at=None, truncated=())

    def sample(problems, cfg, label, top_p):
        if len(state.calls) == state.fail_at:
            raise KeyboardInterrupt
        state.calls.append((label, len(problems), cfg, top_p))
        return [[episode(p, g) for g in range(cfg.group_size)] for p in problems]

    def episode(problem, g):
        correct = float(g < int(problem.get("answer", 0)) - 1)
        parts = {"correct": correct}
        parts |= {"_first": 1.0 + correct} if g == 0 and problem.get("level") != 2 else {}
        found = Episode(problem, replies=["\x1b[2J"], lengths=[3], parts=parts, reward=correct)
        found.truncated = g in state.truncated
        return found

    def start(self, cfg, *_, **__):
        state.started += 1
        self.cfg, self.sampler = cfg, SimpleNamespace(sample=sample)

    monkeypatch.setattr(evaluation.Examiner, "__init__", start)
    monkeypatch.setattr(evaluation.Examiner, "load", lambda *_: None)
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
    assert [rates.get(problem_key(p)) for p in SUMS] == [0, 0.25, 0.5, 0.75, None, 1]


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
    assert keys == [problem_key(problem) for problem in SUMS]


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
        ("--samples 0", "--samples must be more than 0"),
        ("--temperature nan", "--temperature must be 0 or more"),
        ("--top-p 1.5", "--top-p must be above 0"),
        ("--limit -1", "--limit must be 0 or more"),
        ("--max-model-len 20", "No prompt of sums leaves room"),
        ("--max-model-len 9000", "reads at most 8192"),
        ("--data sums.jsonl sums.jsonl", "Two sets are named sums"),
        ("--table math", "Cannot tell which set"),
        ("--table math --samples 2", "--table does not take --samples"),
        ("--table countdown", "cannot score the task math"),
        ("--run somewhere", "--run does not take --task or --model"),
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


def test_a_default_model_that_needs_a_gpu_is_refused(capsys):
    assert "There is no GPU, and Qwen/Qwen2.5-3B" in refusal(capsys, "--table", "countdown")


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
    assert [cell.split()[0] for cell in row.split("|")[2:5]] == ["75.0", "21.0", "55.2"]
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
    assert "a bare `<think>`" in (tmp_path / "out/summary.md").read_text()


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
    assert "its task file differs" in refusal(capsys, *flags)
    assert engine.started == 1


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
    assert "no part named `correct`" in job.output


RANKED = """
def build_prompt(problem, replies, episode):
    episode.state["asked"] = episode.state.get("asked", 0) + 1
    return [{"role": "user", "content": f"Write {problem['share']}."}]

def reward(problem, replies, episode, group):
    parts = {"_group": len(group), "_asked": episode.state["asked"], "_tokens": episode.lengths[0]}
    return parts | {"share": float(problem["share"]), "_unused": None}
"""


def test_stops_groups_python_data_and_an_own_recipe_work_together(tiny, tmp_path):
    (tmp_path / "ranked.py").write_text(RANKED)
    rows = "[{'share': Fraction(n, 4), 'seen': {n}, 'map': {(n, n): 0}} for n in (1, 2)]"
    (tmp_path / "rows.py").write_text(f"from fractions import Fraction\nproblems = lambda: {rows}")
    (tmp_path / "own.toml").write_text(f"[own]\ntask='ranked.py'\nmodel='{tiny}'\nmax_tokens=200\n")
    flags = ["--recipe", "own.toml", "--data", "rows.py", "--samples", 3, "--stop", *"aeiou"]
    job = launch("eval", *flags, "--by", "share", "--out", "out", cwd=tmp_path)
    assert job.status == 0, job.output
    record = read_summary(tmp_path / "out")["results"][0]
    means = [record[f"reward/{part}"]["mean"] for part in ("share", "_group", "_asked", "_tokens")]
    assert means == [3 / 8, 3, 1, record["reply_tokens"]["mean"]]
    replies = [r for row in read_rows(tmp_path / "out/rows.jsonl") for (r,) in row["replies"]]
    assert any(reply.endswith(tuple("aeiou")) for reply in replies)
    assert not any(re.search("(?s)[aeiou].{4}", reply) for reply in replies)
    again = launch("eval", *flags, "--out", "out", cwd=tmp_path)
    assert "2 of 2 rows are in" in again.output


def test_a_run_is_scored_by_its_own_trainer_and_the_files_that_its_task_imported(letters, tmp_path):
    fork = (ROOT / "nano_grpo.py").read_text()
    fork = fork.replace("max_tokens=cfg.max_tokens,", "max_tokens=cfg.brief,")
    fork = fork.replace("    max_turns: int", "    brief: int = 7\n    max_turns: int")
    (tmp_path / "my_grpo.py").write_text(fork)
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/worth.py").write_text("POINTS = 0.25\n")
    (tmp_path / "own.py").write_text(
        "def build_prompt(problem, replies): return [{'role': 'user', 'content': str(problem)}]\n"
        "def reward(problem, replies):\n"
        "    from rules.worth import POINTS\n"
        "    return {'points': POINTS}\n"
    )
    flags = [*letters, "--task", "own.py", "--steps", 1, "--brief", 2, "--out", "run"]
    job = launch("my_grpo", *flags, cwd=tmp_path, before=import_from_here)
    assert job.status == 0, job.output
    (tmp_path / "my_grpo.py").unlink()
    (tmp_path / "rules/worth.py").write_text("POINTS = 100\n")

    job = launch("eval", "--run", "run", cwd=tmp_path)
    assert job.status == 0, job.output
    records = read_summary(tmp_path / "run/evals/own")["results"]
    assert [(r["reward"]["mean"], r["reply_tokens"]["mean"]) for r in records] == [(0.25, 2)] * 2
    assert "the run's copy of my_grpo.py, rules/worth.py" in job.output
    (tmp_path / "run/source/my_grpo.py").unlink()
    assert "trained by my_grpo.py" in launch("eval", "--run", "run", cwd=tmp_path).output


def import_from_here():
    sys.path.insert(0, "")


@pytest.fixture(scope="module")
def run(letters, tmp_path_factory):
    """A finished LoRA run whose task file has gone, and which a fork made."""
    folder = tmp_path_factory.mktemp("run")
    task = shutil.copy(LETTER_TASK, folder)
    flags = ["--steps", 4, "--save-every", 2, "--eval-every", 2, "--lora-rank", 4]
    train(*letters, *flags, "--task", task, "--out", folder / "run")
    Path(task).unlink()
    config = run_format.read_config(folder / "run") | {"entropy_bonus": 0.1}
    (folder / "run" / "config.json").write_text(json.dumps(config))
    return folder / "run"


def test_a_runs_checkpoints_score_as_they_did_in_training(run):
    job = launch("eval", "--run", run)
    assert job.status == 0, job.output
    logged = {row["step"]: row.get("eval/holdout/reward") for row in run_format.read_metrics(run)}
    records = read_summary(run / "evals" / "letter")["results"]
    scored = {record["step"]: record["reward"]["mean"] for record in records}
    assert scored == pytest.approx({step: logged[step] for step in (0, 2, 4)})
    assert records[-1]["reward_change"]["mean"] == pytest.approx(logged[4] - logged[0])
    assert logged[4] > logged[0]
    assert "the run's copy" in job.output and job.output.count("Starting vLLM") == 1
    assert (run / "evals" / "letter" / "curve.pdf").stat().st_size > 0


def test_a_runs_training_problems_are_not_held_out(engine, run, tmp_path):
    main("--run", run, "--data", run_format.read_config(run)["data"], "--out", "out")
    summary = read_summary(tmp_path / "out")
    assert [record["problems"] for record in summary["results"]] == [4, 4, 4]
    assert "Left out of topics: 10 (among the run's training problems)." in summary["notes"]


def test_the_problems_gained_and_lost_are_named(engine, run, tmp_path, monkeypatch, capsys):
    def rows(self, exam, positions):
        right = {0: [0, 1], 2: [0, 1], 4: [1, 3]}[self.step]
        groups = [[Episode({}, parts={"correct": p in right})] for p in positions]
        return [results.problem_row(exam.problems[p], groups[p], 1) for p in positions]

    monkeypatch.setattr(evaluation.Examiner, "load", lambda s, c: setattr(s, "step", c.step))
    monkeypatch.setattr(evaluation.Examiner, "rows", rows)
    main("--run", run, "--out", "out")
    assert "gained-and-lost.jsonl" in capsys.readouterr().out
    found = read_rows(tmp_path / "out/gained-and-lost.jsonl")
    assert [(r["step"], r["change"], r["line"]) for r in found] == [
        (4, "gained", 4),
        (4, "lost", 1),
    ]
    assert (
        found[0]["problem"] == read_rows(tmp_path / "out/step-000004/holdout.jsonl")[3]["problem"]
    )


def test_a_damaged_run_is_refused(engine, run, tmp_path, capsys):
    copy = Path(shutil.copytree(run, tmp_path / "copy"))
    other = write_rows(tmp_path / "other.jsonl", [{"topic": n} for n in range(9)])
    (copy / "config.json").write_text(json.dumps(run_format.read_config(run) | {"data": other}))
    assert "no longer gives the problems" in refusal(capsys, "--run", copy)
    (run_format.checkpoint_path(copy, 2) / "model.safetensors").unlink()
    assert "step-000002 has no weights" in refusal(capsys, "--run", copy)
    shutil.rmtree(copy / "checkpoints")
    assert "has no checkpoint" in refusal(capsys, "--run", copy)
    assert "is a run" in refusal(capsys, "--task", "math", "--model", copy)
    assert engine.started == 0
