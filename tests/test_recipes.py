"""Every recipe, shrunk by flags to a tiny model and rows of our own in its dataset's layout."""

import json
import re

import pytest
from helpers import read_lines
from launch import train

import nano_grpo as grpo
from checks import shapes
from checks.tiny import tiny_tokenizer
from plumbing.preflight import settings
from plumbing.storage.stored import read_log

QUESTIONS = [(f"What is {n} plus {n * n}?", str(n + n * n)) for n in range(2, 14)]
DAPO = (
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer (without quotes) where $Answer is the answer to the problem.\n\n{}"
    '\n\nRemember to put your answer on its own line after "Answer:".'
)
ROWS = {
    "countdown": [{"nums": [n, 2, 3], "target": n + 5} for n in range(10, 22)],
    "math-genesys": [
        {"prompt": q, "verification_info": json.dumps({"ground_truth": a})} for q, a in QUESTIONS
    ],
    "dapo17k": [
        {
            "prompt": [{"role": "user", "content": DAPO.format(q)}],
            "reward_model": {"ground_truth": a},
        }
        for q, a in QUESTIONS * 3
    ],
    "deepscaler": [{"problem": q, "answer": a, "solution": ""} for q, a in QUESTIONS],
    "math12k": [{"problem": q, "answer": a, "level": "Level 1"} for q, a in QUESTIONS],
    "math500": [
        {"problem": QUESTIONS[-1][0], "answer": "182"},
        {"problem": "Halve 8.", "answer": "4"},
    ],
    "i3-code": [
        {"question": q, "info": json.dumps({"tests": json.dumps({"inputs": [""], "outputs": [a]})})}
        for q, a in QUESTIONS
    ],
}


def local_flags(recipe, folder):
    def local(name):
        if name not in ROWS:
            return name
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[name]))
        return f"{name}={folder / name}.jsonl"

    values = settings.recipes()[recipe]
    flags = ["--recipe", recipe, "--data", local(values["data"]), "--holdout", "2"]
    for key in ("eval_data", "decontaminate"):
        flags += [f"--{key}", *map(local, values[key])] if key in values else []
    return flags


def add_a_reward_that_a_random_model_can_earn():
    reward = grpo.Task.reward

    def with_letters(task, problem, replies, *more):
        letters = sum(map(str.islower, replies[0])) / 100
        return reward(task, problem, replies, *more) | {"letters": letters}

    grpo.Task.reward = with_letters
    params = grpo.Sampler.params

    def ending_soon(*args):
        made = params(*args)
        made.stop_token_ids = list(range(100, 140))  # so that replies finish, and count
        return made

    grpo.Sampler.params = ending_soon
    fill = grpo.Queue.fill

    def with_a_tie(queue, *args):  # in the run's first group
        is_first = not queue.draws
        fill(queue, *args)
        for episode in queue.groups[0] if is_first else []:
            episode.reward, episode.lengths = 0.0, [1]

    grpo.Queue.fill = with_a_tie


def test_the_recipes_are_the_thirteen():
    assert set(settings.recipes()) == set(
        "countdown countdown-24gb countdown-cpu countdown-long math math-evals math-dapo17k "
        "math-deepscaler wordle code math-cispo countdown-fast countdown-16gb".split()
    )


TELESCOPE = "countdown-long math math-evals math-dapo17k math-deepscaler wordle code".split()


@pytest.mark.parametrize("recipe", sorted(settings.recipes()))
def test_each_recipe_takes_real_steps(recipe, tiny, tmp_path):
    flags = [*local_flags(recipe, tmp_path), "--model", tiny, "--out", tmp_path / "run"]
    flags += ["--steps", 2, "--prompts-per-step", 2, "--group-size", 4, "--max-tokens", 16]
    flags += ["--overlong-tokens", 4] if recipe == "math-cispo" else []
    output = train(*flags, before=add_a_reward_that_a_random_model_can_earn).output

    start, *steps = read_log(tmp_path / "run")
    assert [row["step"] for row in steps] == [1, 2]
    assert all(row["grad_norm"] > 0 for row in steps)
    values = settings.recipes()[recipe]
    resamples = values.get("tied") == "resample"
    assert resamples or recipe not in TELESCOPE
    assert (steps[0]["tied_frac"] > 0, steps[0]["sampled_groups"] > 2) == (True, resamples)
    is_stale = resamples or "steps_per_sample" in values  # a step takes what the last one left
    assert [row["staleness"] > 0 for row in steps] == [False, is_stale]
    assert all(row["logprob_gap"] < 1e-4 for row in steps if not row["staleness"])
    assert "eval/holdout/correct" in start and "reward/correct" in steps[0]
    assert (tmp_path / "run/adapter").exists() == ("lora_rank" in values)
    if recipe == "math-evals":
        assert "eval/math500/correct" in start and "1 (in an evaluation set)" in output
    if recipe == "math-cispo":
        assert "like a problem of math500" in output and "Curriculum: 0 easy, 0 medium" in output
        assert {row["pass_rate"] for row in read_lines(tmp_path / "run/pass_rates.jsonl")} == {0}
        assert re.search(r"\?\nPlease", read_lines(tmp_path / "run/episodes.jsonl")[0]["text"])
        assert [row["lr"] for row in steps] == pytest.approx([2e-6, 4e-6], rel=0.05)


def test_a_recipe_that_resamples_goes_on_when_every_group_ties(tiny, tmp_path):
    flags = [*local_flags("math", tmp_path), "--model", tiny, "--out", tmp_path / "run"]
    flags += ["--steps", 1, "--prompts-per-step", 2, "--group-size", 2, "--max-tokens", 4]
    assert "Step 1 trains on 0 of 2 groups" in train(*flags, "--eval-every", 0).output
    (row,) = read_log(tmp_path / "run")
    assert (row["sampled_groups"], row["tied_frac"]) == (16, 1) and "grad_norm" not in row
    assert (tmp_path / "run/model/model.safetensors").exists()


@pytest.mark.parametrize("recipe", sorted(settings.recipes().keys() - {"countdown-cpu"}))
def test_a_dry_run_loads_no_weights_and_fits_each_recipe_on_its_card(recipe, tmp_path, capsys):
    model = shapes.weightless(settings.recipes()[recipe]["model"], tmp_path)
    tiny_tokenizer().save_pretrained(model)
    out = tmp_path / "run"
    flags = [*local_flags(recipe, tmp_path), "--model", model, "--out", str(out), "--dry-run"]
    grpo.run(settings.parse(grpo.Config, flags))
    output = capsys.readouterr().out
    print(recipe, *re.findall(r"peak while.*|Estimated disk.*", output))
    assert "There is no GPU here" in output
    assert f"That fits a card of {settings.recipes()[recipe].get('gpu_gib', 79):.0f} GiB" in output
    held, sampled = map(int, re.findall(r"holds (\d+) episodes .* sample (\d+)", output)[0])
    if "stays awake" in output:
        assert recipe.startswith(("countdown", "math-cispo")) and 2 * held >= sampled
    else:
        assert (held < sampled) == (recipe in ("wordle", "code"))
    assert all(text in output for text in ("2 in holdout", "kl_coef", "<|im_start|>", "disk"))
    assert not out.exists()
