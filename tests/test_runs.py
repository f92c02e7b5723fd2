"""Whole runs from the command line: what they leave behind, and how they resume."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import read_lines, same_weights, saved_weights, stock_model, untimed_metrics
from launch import ROOT, launch, train

import nano_grpo as grpo
from checks import smoke
from checks.tiny import LETTER_TASK
from plumbing.storage.stored import NOT_SETTINGS, read_config, read_log

# Ten problems at four a step: the third step crosses the end of an epoch.
RUN = ["--kl-coef", 0.05, "--eval-every", 2, "--save-every", 2, "--lr", 3e-3]
LORA = ["--lora-rank", 4]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, letters):
    out = tmp_path_factory.mktemp("runs") / "three"
    return out, train(*letters, *RUN, "--steps", 3, "--out", out).output


def test_the_folder_has_the_layout_of_format_version_3(finished):
    out, _ = finished
    model = ["chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"]
    model += ["tokenizer.json", "tokenizer_config.json"]
    resume = [
        "resume/mp_rank_00_model_states.pt",
        "resume/train_state_rank_0.pt",
        "resume/zero_pp_rank_0_mp_rank_00_optim_states.pt",
    ]
    expected = {
        ".lock",
        "model/README.md",
        "config.json",
        "metrics.jsonl",
        "episodes.jsonl",
        "curves.png",
        "problems.jsonl.gz",
        "checkpoints/step-000003/README.md",
    }
    code = ["nano_grpo.py", "eval.py", "recipes.toml", "letter_task.py"]
    expected |= {f"source/{name}" for name in code}
    for folder in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        expected |= {f"{folder}/{name}" for name in model}
    expected |= {f"checkpoints/step-000003/{name}" for name in resume}
    expected |= {f"checkpoints/step-00000{step}/checksums.json" for step in (2, 3)}
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert {name for name in found if not name.startswith("source/plumbing/")} == expected
    assert {f"source/{path.relative_to(ROOT)}" for path in ROOT.glob("plumbing/**/*.py")} <= found
    weights = (out / "model/model.safetensors").stat().st_size
    state = sum((out / "checkpoints/step-000003" / name).stat().st_size for name in resume)
    assert 3 * weights < state < 3.1 * weights  # the weights and Adam's two moments, once each

    config = json.loads((out / "config.json").read_text())
    assert (config["format_version"], config["ranks"], config["lr"]) == (3, 1, 3e-3)
    assert config.keys() - set(NOT_SETTINGS) == grpo.Config.__annotations__.keys()
    assert {"torch", "deepspeed", "transformers"} <= config["versions"].keys()
    assert (out / "source/nano_grpo.py").read_bytes() == Path(grpo.__file__).read_bytes()
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_logs_hold_a_row_a_step_and_whole_groups(finished):
    rows = read_log(finished[0])
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert [row["step"] for row in rows if "eval/holdout/letters" in row] == [0, 2, 3]
    assert rows[1].keys() >= set(
        "reward reward/letters kl entropy lr grad_norm clip_frac logprob_gap tied_frac "
        "truncated_frac reply_tokens seconds/step seconds/sample seconds/train seconds/sync".split()
    )
    assert all(0 < row["logprob_gap"] < 1e-4 for row in rows[1:])
    episodes = read_lines(finished[0] / "episodes.jsonl")
    group = [e for e in episodes if (e["step"], e["group"]) == (1, 0)]
    assert len(episodes) == 3 * 2 * len(group) == 48
    assert sum(e["advantage"] for e in group) == pytest.approx(0, abs=1e-9)
    assert all(e["reward"] == e["parts"]["letters"] for e in group)


def test_the_terminal_shows_progress_and_no_library_noise_or_control_code(finished):
    lines = [line for line in finished[1].split("\n") if line and not line.startswith("  | ")]
    ours = ("Problems:", "Starting vLLM", "Evaluation on", "Step ", "An episode", "Done.")
    assert [line for line in lines if not line.startswith(ours)] == []
    assert "Step 3/3: reward" in finished[1]
    assert not any(character < " " and character not in "\n\t" for character in finished[1])


def test_the_model_is_the_last_steps_and_loads_alone_with_its_end_tokens(finished, tiny, tmp_path):
    from transformers import AutoTokenizer

    out, _ = finished
    weights = saved_weights(out / "model")
    assert same_weights(weights, saved_weights(out / "checkpoints/step-000003"))
    assert not same_weights(weights, saved_weights(out / "checkpoints/step-000002"))
    alone = shutil.copytree(out / "model", tmp_path / "alone")
    assert stock_model(alone).generation_config.eos_token_id == [0, 2]
    chats = [grpo.Chat(AutoTokenizer.from_pretrained(folder)) for folder in (alone, tiny)]
    ours, theirs = (chat.encode([{"role": "user", "content": "ab c"}]) for chat in chats)
    assert ours == theirs


@pytest.mark.parametrize(
    "more", [[], LORA, [*LORA, "--dtype", "bfloat16"]], ids=["full", "lora", "bf16"]
)
def test_two_steps_a_resume_and_two_more_equal_four(letters, tmp_path, more):
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    train(*letters, *RUN, *more, "--steps", 4, "--out", whole)
    train(*letters, *RUN, *more, "--steps", 2, "--out", halves, "--resume")
    for log in ("metrics.jsonl", "episodes.jsonl"):  # as a kill after the checkpoint leaves them
        with (halves / log).open("a") as file:
            file.write('{"step": 3}\n{"step": 4, "rew')
    train("--out", halves, "--resume", "--steps", 4)

    assert untimed_metrics(halves) == untimed_metrics(whole)
    assert untimed_metrics(halves)[3]["kl"] > 0
    assert read_lines(halves / "episodes.jsonl") == read_lines(whole / "episodes.jsonl")
    assert same_weights(saved_weights(halves / "model"), saved_weights(whole / "model"))
    if more == LORA:
        from peft import PeftModel

        start = stock_model(read_config(whole)["model"])
        merged = PeftModel.from_pretrained(start, whole / "adapter").merge_and_unload()
        for name, weight in saved_weights(whole / "model").items():
            torch.testing.assert_close(weight, merged.get_parameter(name))


def test_settings_changed_on_a_resume_take_effect(finished, letters, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "run")
    (out / "source/nano_grpo.py").write_text("an older trainer")
    changed = ["--steps", 4, "--max-tokens", 150, "--max-model-len", 256, "--lr", 1e-4]
    job = train(*letters, *RUN, *changed, "--out", out, "--resume")
    *_, before, after = read_log(out)
    assert before["reply_tokens"] <= 16 < 50 < after["reply_tokens"]
    assert (after["step"], after["lr"], read_config(out)["max_tokens"]) == (4, 1e-4, 150)
    assert "--max-tokens was 16 and is now 150" in job.output
    assert (out / "source/until-step-000003/nano_grpo.py").read_text() == "an older trainer"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Continue it with --resume"),
        (["--resume", "--seed", 1], "--seed was 0 and is now 1"),
        (["--resume", *LORA], "--lora-rank was 0 and is now 4"),
        (["--resume", "--betas", 0.5, 0.5], "--betas was"),
        (["--resume", "--steps", 2], "already at step 3"),
        (["--resume", "--steps", 4, "--max-prompt-tokens", 36], "--max-prompt-tokens"),
    ],
)
def test_what_cannot_continue_a_run_is_refused_and_changes_nothing(
    finished, letters, flags, message
):
    out, _ = finished
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    job = launch("nano_grpo", *letters, *RUN, "--out", out, *flags)
    assert job.status == 2 and message in job.output
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_overwritten(
    finished, letters, tmp_path
):
    out = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(out / "checkpoints")
    job = launch("nano_grpo", *letters, *RUN, "--out", out, "--resume")
    assert job.status == 2 and "was removed" in job.output


def test_a_moved_run_resumes_from_another_folder_without_its_data(letters, tiny, tmp_path):
    home = tmp_path / "home"
    shutil.copytree(tiny, home / "start")
    shutil.copy(LETTER_TASK, home / "mine.py")
    shutil.copy(letters[letters.index("--data") + 1], home / "rows.jsonl")
    flags = [*letters, *RUN, "--task", "mine.py", "--data", "rows.jsonl", "--model", "start"]
    train(*flags, "--steps", 2, "--out", "run", cwd=home)
    (home / "rows.jsonl").unlink()
    (home / "run").rename(tmp_path / "moved")
    (tmp_path / "rows.jsonl").write_text('{"topic": "another file of that name"}')
    train("--out", "moved", "--resume", "--steps", 3, cwd=tmp_path)
    train(*letters, *RUN, "--steps", 3, "--out", tmp_path / "whole")
    assert untimed_metrics(tmp_path / "moved") == untimed_metrics(tmp_path / "whole")

    (home / "mine.py").unlink()
    job = launch("nano_grpo", "--out", "moved", "--resume", "--steps", 4, cwd=tmp_path)
    assert job.status == 2 and "only when you name it" in job.output
    command = job.output.partition("If you trust it: python ")[2].split()
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, *command, "--steps", "4"], cwd=tmp_path, env=clean, check=True)
    assert read_log(tmp_path / "moved")[-1]["step"] == 4


BREAKS = {
    "after the update": "        sync(trainer.model, sampler)  # vLLM will load",
    "before the step's end": "        folder.end_step(step, state)",
}


@pytest.mark.parametrize("line", BREAKS.values(), ids=BREAKS)
def test_a_break_in_the_loop_leaves_that_steps_weights_in_the_model(
    finished, letters, tmp_path, monkeypatch, line
):
    script = Path(grpo.__file__).read_text()
    assert line in script
    (tmp_path / "early.py").write_text(script.replace(line, f"        if step == 3: break\n{line}"))
    monkeypatch.syspath_prepend(tmp_path)
    job = launch("early", *letters, *RUN, "--steps", 9, "--out", tmp_path / "run")
    assert job.status == 0, job.output
    assert same_weights(saved_weights(tmp_path / "run/model"), saved_weights(finished[0] / "model"))
    assert "after step 3 of GRPO" in (tmp_path / "run/model/README.md").read_text()


def edit_the_padded_pass():
    padded = grpo.padded_logprobs
    grpo.padded_logprobs = lambda *args: (padded(*args)[0] - 0.01, None)


def test_an_edit_to_the_padded_pass_stops_the_run_unless_it_is_used(letters, tmp_path):
    flags = [*letters, "--steps", 1, "--eval-every", 0, "--out", tmp_path]
    job = launch("nano_grpo", *flags, before=edit_the_padded_pass)
    assert job.status == 2 and "--no-prefix-tree" in job.output
    train(*flags, "--no-prefix-tree", before=edit_the_padded_pass)
    assert read_log(tmp_path)[0]["logprob_gap"] == pytest.approx(0.01, abs=1e-4)


def leave_out_the_sync():
    grpo.send_weights = lambda model, llm: llm.wake_up()


def test_with_the_sync_left_out_the_run_stops(letters, tmp_path):
    job = launch("nano_grpo", *letters, "--steps", 20, "--out", tmp_path, before=leave_out_the_sync)
    assert job.status == 2 and "not the same model" in job.output
    assert not (tmp_path / "model").exists()


def test_the_smoke_check_sees_the_reward_rise_and_the_sync_hold(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["smoke"])
    smoke.main()
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()[1:]] == [
        "The reward rose",
        "The sync held",
        "The resume held",
    ]


def test_the_smoke_check_catches_state_that_is_not_saved(tmp_path, monkeypatch):
    script = Path(grpo.__file__).read_text().replace("MOST_DRAWS = 8", "SEEN = []\nMOST_DRAWS = 8")
    script = script.replace("    warmup = min(", "    SEEN.append(step)\n    warmup = min(")
    script = script.replace("return cfg.lr * warmup", "return cfg.lr * 0.99 ** len(SEEN) * warmup")
    (tmp_path / "forgetful.py").write_text(script)
    monkeypatch.setattr(sys, "argv", ["smoke", str(tmp_path / "forgetful.py")])
    with pytest.raises(SystemExit, match=r"the resume differs.*in lr.*TrainState"):
        smoke.main()
