"""From flags and recipes to a Config, for the stock Config and for forks of it."""

import re
from dataclasses import field, fields, make_dataclass

import pytest

import nano_grpo as grpo
from plumbing.messages import UserError, flag
from plumbing.preflight import effects, settings


def without(*names):
    kept = [f for f in fields(grpo.Config) if f.name not in names]
    rows = [(f.name, f.type, field(default=f.default)) for f in kept]
    return make_dataclass("Config", rows, frozen=True)


OPTIONAL = (  # only the script reads these
    "scale_advantages average tied mask_truncated overlong_tokens loss updates_per_step clip_low "
    "clip_high cispo_cap sampler_cap lr warmup_steps decay_steps betas adam_eps weight_decay "
    "max_grad_norm lora_alpha"
).split()


def test_the_table_of_effects_has_every_setting():
    assert effects.STOCK.keys() == {f.name for f in fields(grpo.Config)}


def test_a_config_with_every_optional_field_deleted_is_parsed(tiny, tmp_path, capsys):
    flags = ["--recipe", "math-cispo", "--model", tiny, "--out", str(tmp_path)]
    cfg = settings.parse(without(*OPTIONAL), flags)
    assert cfg.group_size == 16
    assert "sets cispo_cap to 5.0, which is left out" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", settings.recipes())
def test_no_recipe_needs_an_optional_field(recipe):
    assert settings.recipe(without(*OPTIONAL), recipe)["recipe"] == recipe


def help_of(config_class, capsys, *flags):
    with pytest.raises(SystemExit) as ended:
        settings.parse(config_class, [*flags, "--help"])
    assert ended.value.code == 0
    return " ".join(capsys.readouterr().out.replace("│", " ").split())


def test_help_lists_every_flag_with_the_recipes_values(capsys):
    text = help_of(grpo.Config, capsys, "--recipe", "countdown-cpu")
    assert all(flag(f.name) in text for f in fields(grpo.Config))
    assert "(default: 1.5e-05)" in text and "--steps INT rounds of sampling and training" in text


def from_file(tmp_path, text, *flags):
    (tmp_path / "mine.toml").write_text(text)
    return settings.parse(grpo.Config, ["--recipe", str(tmp_path / "mine.toml"), *flags])


@pytest.mark.parametrize("heading", ["", "[anything]\n"])
def test_a_users_recipe_file_starts_from_ours(tmp_path, tiny, heading):
    text = f'{heading}like = "countdown-cpu"\nlr = 1\nbetas = [0.5, 0.6]\nmodel = "{tiny}"\n'
    cfg = from_file(tmp_path, text, "--steps", "3")
    assert (cfg.lr, cfg.betas, cfg.holdout, cfg.steps) == (1.0, (0.5, 0.6), 72, 3)
    assert cfg.out == "runs/mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('average = "tokens"', "average to \"tokens\". Input should be 'token', 'episode'"),
        ('loss = "ppo"', "should be 'clip' or 'cispo'"),
        ('scale_advantages = "false"', "valid boolean"),
        ("thinking = 1", "valid boolean"),
        ("steps = 2.5", "valid integer"),
        ("steps = true", "valid integer"),
        ('lr = "1e-5"', "valid number"),
        ("lr = nan", "--lr must be a finite number"),
        ("group_size = 1", "--group-size must be 2 or more"),
        ('eval_data = "math500"', "valid array"),
        ("betas = [0.9]", "sets betas to [0.9]"),
        ("seed = 2020-01-01", "valid integer"),
        ("kl_cof = 0", "Did you mean kl_coef?"),
        ("lr = ", "Cannot read"),
        ("[other]\nlr = 1", "must hold one table"),
    ],
)
def test_a_recipe_is_checked_as_flags_are(tmp_path, line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_file(tmp_path, f'[mine]\nlike = "math"\n{line}\n', "--dry-run")


def test_an_edit_to_our_own_recipes_is_checked_too(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "RECIPES", tmp_path / "recipes.toml")
    settings.RECIPES.write_text('[math]\ntask = "math"\nloss = "ppo"')
    with pytest.raises(UserError, match="The recipe math sets loss"):
        settings.parse(grpo.Config, ["--task", "math", "--dry-run"])


def test_a_recipe_file_that_is_like_nothing_or_like_a_gpu_recipe_is_told_so(tmp_path):
    with pytest.raises(UserError, match="Did you mean math-cispo"):
        from_file(tmp_path, 'like = "math-cispa"')
    with pytest.raises(UserError, match="needs a GPU"):
        from_file(tmp_path, 'like = "math"')


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"\n\n", "\n\n"),
        (r"\nQuestion:", "\nQuestion:"),
        (r"</answer>\r\n", "</answer>\r\n"),
        *[(text, text) for text in (r"\boxed", r"\nabla", r"\times", r"\right)", r"\\n", "\n")],
    ],
)
def test_a_stop_string_typed_in_a_shell_gets_its_line_breaks(typed, meant):
    flags = ["--task", "math", "--dry-run", "--stop", typed]
    assert settings.parse(grpo.Config, flags).stop == (meant,)


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--loss cispo", ["--loss"]),
        ("--loss cispo --updates-per-step 2", []),
        ("--loss cispo --steps-per-sample 2 --clip-high=0.3", ["--clip-high"]),
        ("--clip-high 0.3 --tied resample", []),
        ("--lora-alpha 8 --eval-every 0 --eval-samples 4", ["--lora-alpha", "--eval-samples"]),
        ("--recipe math-cispo", []),
    ],
)
def test_the_start_names_each_flag_that_was_set_and_cannot_act(capsys, flags, idle):
    settings.parse(grpo.Config, f"--task math --dry-run {flags}".split())
    assert re.findall(r"(\S+) has no effect", capsys.readouterr().out) == idle
