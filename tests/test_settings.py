"""From flags and recipes to a Config, for the stock Config and for forks of it."""

import re
from dataclasses import dataclass, field, fields, make_dataclass, replace
from pathlib import Path

import pytest
from helpers import weightless_run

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
        ("lr = nan", "--lr is nan. Input should be a finite number"),
        ("group_size = 1", "--group-size is 1. Input should be greater than or equal to 2"),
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
        ("--clip-high=0.3", ["--clip-high"]),
        ("--clip-high 0.3 --tied resample", []),
        ("--recipe math-cispo", []),
        ("--recipe math --loss cispo", []),
    ],
)
def test_the_start_names_each_limit_that_was_set_and_cannot_act(capsys, flags, idle):
    settings.parse(grpo.Config, f"--task countdown --dry-run {flags}".split())
    assert re.findall(r"(\S+) has no effect", capsys.readouterr().out) == idle


# ---- A resume ----


@pytest.fixture
def begin(tiny, tmp_path, monkeypatch):
    """Store a run, and then upgrade to a release whose recipes are other. -> a resume's parser."""
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text(
        "problem,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(9))
    )
    old = f'[math]\ntask = "math"\nmodel = "{tiny}"\ndata = "sums.csv"\nlr = 0.1\nsteps = 7\n'
    longer = '[longer]\nlike = "math"\nmax_tokens = 2000\n'
    monkeypatch.setattr(settings, "RECIPES", Path("ours.toml"))
    monkeypatch.setattr(settings, "check_gpu", lambda model: None)

    def parse(flags, config_class=grpo.Config):
        return settings.parse(config_class, [*flags.split(), "--resume"])

    def store(flags, step=2):
        settings.RECIPES.write_text(old + longer)
        cfg = parse(flags)
        with weightless_run(cfg) as run:
            if step:
                run.save(step)
        settings.RECIPES.write_text(old.replace("0.1", "0.2") + 'tied = "resample"\n' + longer)
        return cfg, parse

    return store


@pytest.mark.parametrize("flags", ["--task math", "--recipe math --seed 1", "--recipe longer"])
def test_the_same_command_resumes_with_the_same_settings_after_an_upgrade(begin, flags, capsys):
    cfg, resume = begin(flags)
    assert resume(flags) == cfg == resume(f"--out {cfg.out}")
    assert "keeps --tied 'skip'. A new one would have 'resample'." in capsys.readouterr().out
    assert resume(f"{flags} --out elsewhere").tied == "resample"


def test_a_new_default_or_setting_does_not_change_a_resume(begin):
    @dataclass(frozen=True)
    class Later(grpo.Config):
        clip_high: float = 0.3
        bonus: float = 0.0
        notes: Path = Path("notes")

    cfg, resume = begin("--task math")
    settings.RECIPES.write_text(settings.RECIPES.read_text().replace("lr = 0.2", "bonus = 1.0"))
    later = resume("--task math", Later)
    assert vars(later) == vars(cfg) | {"bonus": 0.0, "notes": Path("notes")}


def test_a_typed_flag_changes_a_resume_and_one_left_out_does_not(begin):
    cfg, resume = begin("--task math --kl-coef 0.5 --thinking")
    again = resume("--task math --tied=resample --no-thinking --eval_by level")
    assert again == replace(cfg, tied="resample", thinking=False, eval_by=("level",))


def test_the_steps_and_the_watching_follow_the_command_unless_that_gives_only_the_folder(begin):
    cfg, resume = begin("--task math --wandb project --gpu-gib 24 --steps 2")
    assert resume("--task math") == replace(cfg, wandb="", gpu_gib=None, steps=7)
    assert resume(f"--out {cfg.out}") == cfg


def test_another_recipe_changes_only_what_sets_the_two_apart(begin):
    cfg, resume = begin("--recipe longer --out run")
    assert resume("--recipe math --out run") == replace(cfg, recipe="math", max_tokens=1024)


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ('like = "math"\nsteps = 9', {}),
        ('like = "math"\nsteps = 11\ntied = "drop"', {"steps": 11, "tied": "drop"}),
        ('like = "math"', {"steps": 7}),
        ('like = "longer"\nsteps = 9', {"max_tokens": 2000}),
    ],
)
def test_an_edit_to_a_users_recipe_changes_a_resume_and_one_to_ours_does_not(begin, text, changes):
    Path("mine.toml").write_text('like = "math"\nsteps = 9')
    cfg, resume = begin("--recipe mine.toml")
    Path("mine.toml").write_text(text)
    assert resume("--recipe mine.toml") == replace(cfg, **changes)


def test_a_flag_that_overrode_a_users_recipe_still_does_on_a_resume(begin):
    Path("mine.toml").write_text('like = "math"\nlr = 0.5')
    cfg, resume = begin("--recipe mine.toml --lr 0.25")
    assert resume("--recipe mine.toml") == cfg and cfg.lr == 0.25


def test_a_run_that_never_took_a_step_starts_from_the_command_alone(begin):
    _, resume = begin("--task math --micro-batch-tokens 99999", step=0)
    again = resume("--task math")
    assert (again.micro_batch_tokens, again.tied) == (8192, "resample")
