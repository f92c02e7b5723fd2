import csv
import json
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from nano_grpo import Config
from plumbing.data.packing import pack
from plumbing.messages import UserError
from plumbing.reports import figures
from plumbing.reports.arms import arms, notes_on, read_runs
from plumbing.reports.comparison import compare
from plumbing.storage.stored import read_log


def make_run(folder, seed=0, level=0.5, done=4, source="loss = 1", **settings):
    """A run whose reward and accuracy rise to `level` at step 4."""
    (folder / "source").mkdir(parents=True)
    (folder / "source" / "nano_grpo.py").write_text(source)
    config = {
        "format_version": 2,
        "trainer": "nano_grpo.py",
        "model": "a/b",
        "models": {},
        "task": "math",
        "out": str(folder),
        "seed": seed,
        "steps": 4,
        "kl_coef": 0.01,
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    rows = [{"step": 0, "eval/holdout/correct": 0.0}]
    for step in range(1, done + 1):
        value = level * step / 4
        rows.append({"step": step, "reward": value, "reply_tokens": 20})
        rows[-1] |= {"kl": 0.02} if settings.get("kl_coef") != 0 else {}
        rows[-1] |= {"eval/holdout/correct": value} if step % 2 == 0 else {}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


def log_more(run, step, metrics):
    with open(f"{run}/metrics.jsonl", "a") as file:
        file.write(json.dumps({"step": step, **metrics}) + "\n")


def make_arm(folder, levels, seeds=(0, 1, 2), **settings):
    return [make_run(folder / str(s), s, level, **settings) for s, level in zip(seeds, levels)]


def read_table(folder):
    with (folder / "comparison.csv").open() as file:
        return {row["Settings"]: row for row in csv.DictReader(file)}


@pytest.fixture
def drawn(monkeypatch):
    """The panels by title, in place of a figure."""
    panels = {}
    monkeypatch.setattr(figures, "save", lambda some, *_: panels.update({p.title: p for p in some}))
    return panels


def test_an_ablation_gives_a_figure_and_final_values(tmp_path, capsys):
    runs = [
        make_run(tmp_path / "a0", 0, 0.4),
        make_run(tmp_path / "a1", 1, 0.6, resume=True, wandb="project"),
        make_run(tmp_path / "b0", 0, 0.8, kl_coef=0),
    ]
    (tmp_path / "notes.txt").write_text("")
    compare([*runs, str(tmp_path / "notes.txt")], str(tmp_path / "out"))

    table = read_table(tmp_path / "out")
    assert list(table) == ["kl_coef=0.01", "kl_coef=0"]
    assert table["kl_coef=0.01"]["Held-out accuracy (%) mean"] == "50"
    assert table["kl_coef=0.01"]["Training reward sd"] == "0.141421"
    assert table["kl_coef=0"]["KL from the start model mean"] == ""
    assert "50.0 ± 14.1" in (tmp_path / "out" / "comparison.md").read_text()
    assert "notes.txt: it is not a run's folder" in capsys.readouterr().out
    assert (tmp_path / "out" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    pdf = (tmp_path / "out" / "comparison.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_matching_seeds_are_paired_and_others_are_not(tmp_path, drawn, capsys):
    runs = make_arm(tmp_path / "a", [0.2, 0.5, 0.8], lr=1)
    runs += make_arm(tmp_path / "b", [0.87, 0.23, 0.55], seeds=(2, 0, 1), lr=2)
    runs += make_arm(tmp_path / "c", [0.87, 0.23, 0.55], seeds=(2, 3, 4), lr=3)
    compare(runs, str(tmp_path / "out"))

    first, paired, unpaired = read_table(tmp_path / "out").values()
    ends = [float(paired[f"Training reward {name}"]) for name in ("difference", "low", "high")]
    assert ends == pytest.approx([0.05, 0.000317, 0.099683], abs=1e-6)  # t = 4.303, sd = 0.02
    kinds = [row["Training reward interval"] for row in (first, paired, unpaired)]
    assert kinds == ["", "paired", "unpaired"]
    written = [(tmp_path / f"out/comparison.{kind}").read_text() for kind in ("md", "tex")]
    for text in [capsys.readouterr().out, *written]:
        assert "+0.050 [0.000, 0.100]" in text and "+5.0 [0.0, 10.0]" in text
        assert "+0.050 [-0.654, 0.754]" in text
        assert "one seed" not in text


@pytest.mark.parametrize("seeds", [[0], [0, 0]])
def test_one_seed_gives_no_interval_however_often_it_ran(seeds, tmp_path, drawn, capsys):
    runs = make_arm(tmp_path / "a", [0.4, 0.6], lr=1)
    runs += [make_run(tmp_path / f"b{n}", seed, 0.7 + n, lr=2) for n, seed in enumerate(seeds)]
    compare(runs, str(tmp_path / "out"))
    row = read_table(tmp_path / "out")["lr=2"]
    assert (row["Seeds"], row["Training reward low"], row["Training reward sd"]) == ("1", "", "")
    assert float(row["Training reward difference"]) == pytest.approx(0.2 + (len(seeds) - 1) / 2)
    said = capsys.readouterr().out
    assert "With one seed there is no interval" in said and "[" not in said


def test_pass_at_k_is_compared_for_each_set_and_value(tmp_path, drawn):
    runs = [make_run(tmp_path / "a", lr=1), make_run(tmp_path / "b", lr=2)]
    for run, value in zip(runs, [0.5, 0.75]):
        log_more(
            run, 4, {"eval/holdout/pass@8": value, "eval/holdout/kind=a%2Fb/pass@8": -value + 1}
        )
    compare(runs, str(tmp_path / "out"))
    row = read_table(tmp_path / "out")["lr=2"]
    assert row["Held-out pass@8 (%) difference"] == "25"
    assert row["Held-out, kind=a/b pass@8 (%) difference"] == "-25"
    assert drawn["Held-out pass@8"].curves["lr=2 (1 seed)"]["mean"][4] == 75


@pytest.mark.parametrize(
    ("done", "expected"),
    [(4, ["4", "0.5", "50"]), (3, ["2", "0.25", "25"]), (1, ["1", "0.125", ""])],
)
def test_every_value_of_a_row_is_from_its_step(done, expected, tmp_path, drawn):
    compare([make_run(tmp_path / "a"), make_run(tmp_path / "b", 1, done=done)], str(tmp_path / "o"))
    row = read_table(tmp_path / "o")["all runs"]
    names = ["Step", "Training reward mean", "Held-out accuracy (%) mean"]
    assert [row[name] for name in names] == expected


def test_an_unfinished_arm_is_compared_at_a_step_that_the_first_also_has(tmp_path, drawn):
    runs = [make_run(tmp_path / "a"), make_run(tmp_path / "cut", done=3, lr=2)]
    compare([*runs, make_run(tmp_path / "short", done=2, steps=2)], str(tmp_path / "out"))
    _, cut, short = read_table(tmp_path / "out").values()
    names = ["Step of the differences", "Held-out accuracy (%) difference"]
    assert [cut[name] for name in names] == ["2", "0"]
    assert [short[name] for name in names] == ["2 against 4", "-25"]
    assert "+0.0 at step 2 " in (tmp_path / "out/comparison.tex").read_text()


def test_what_was_not_measured_is_neither_zero_nor_an_older_value(tmp_path, drawn, capsys):
    runs = make_arm(tmp_path / "a", [0.5, 0.5, 0.5], done=20, steps=20)
    log_more(runs[0], 19, {"clip_frac": 0.25})
    log_more(runs[1], 20, {"clip_frac": 0.75})
    log_more(runs[2], 18, {"clip_frac": 9, "early": 1})
    compare(runs, str(tmp_path / "out"), ["clip_frac", "early"])
    row = read_table(tmp_path / "out")["all runs"]
    assert (row["clip_frac mean"], row["early mean"]) == ("0.5", "")
    assert "0.5 ± 0.354 (2 of the seeds)" in capsys.readouterr().out


def test_labels_stay_text_in_every_file(tmp_path, monkeypatch):
    from matplotlib.backends.backend_agg import RendererAgg

    shown = []
    monkeypatch.setattr(RendererAgg, "draw_text", lambda *args, **_: shown.append(args[4]))
    labels = ["<img src=x>", r"_$\frac{a$ 5% & b"]
    runs = [make_run(tmp_path / "a", lr=1), make_run(tmp_path / "b", lr=2)]
    compare(runs, str(tmp_path / "out"), labels=labels)
    assert "<" not in (tmp_path / "out/comparison.md").read_text()
    tex = (tmp_path / "out/comparison.tex").read_text()
    assert r"\_\$\textbackslash{}frac\{a\$ 5\% \& b & 1 & 4 & 0.500 & +0.000 \\" in tex
    assert list(read_table(tmp_path / "out")) == labels
    assert {f"{label} (1 seed)" for label in labels} <= set(shown)


def test_a_run_with_no_reference_is_left_off_the_kl_panel(tmp_path, drawn):
    runs = [make_run(tmp_path / "a"), make_run(tmp_path / "b", kl_coef=0)]
    compare(runs, str(tmp_path / "out"))
    curves = drawn["KL from the start model"].curves
    assert curves["kl_coef=0.01 (1 seed)"]["mean"][4] == 0.02
    assert curves["kl_coef=0 (1 seed)"]["mean"].empty


def test_seeds_are_averaged_only_where_all_have_reached(tmp_path, drawn, capsys):
    runs = [make_run(tmp_path / "a", 0, 0.4), make_run(tmp_path / "b", 1, 0.8, done=2)]
    compare([*runs, make_run(tmp_path / "c", 2, done=0)], str(tmp_path / "out"))
    (curve,) = drawn["Training reward"].curves.values()
    assert curve["mean"].to_dict() == pytest.approx({1: 0.15, 2: 0.3})
    assert (curve.loc[2].min(), curve.loc[2].max()) == pytest.approx((0.2, 0.4))
    row = read_table(tmp_path / "out")["all runs"]
    assert (row["Step"], row["Held-out accuracy (%) mean"]) == ("2", "30")
    said = capsys.readouterr().out
    assert (
        "Seed 1 of all runs stopped at step 2 of 4" in said
        and "c: it has not finished a step" in said
    )


def test_a_forks_setting_labels_its_arm(tmp_path):
    runs, _ = read_runs([make_run(tmp_path / "a"), make_run(tmp_path / "b", bonus=0.1)])
    assert list(arms(runs)) == ["bonus=(unset)", "bonus=0.1"]


def save_code(run, name, text):
    path = Path(run, "source", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def seeds_by_arm(paths):
    runs, _ = read_runs(paths)
    return {label: [run.seed for run in arm] for label, arm in arms(runs).items()}


def shared_text(folder):
    return [(folder / f"comparison.{kind}").read_text() for kind in ("md", "tex")]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("nano_grpo.py", True),
        ("rules/reward.py", True),
        ("plumbing/graders/maths/units.toml", True),
        ("plumbing/reports/figures.py", False),
        ("eval.py", False),
    ],
)
def test_runs_that_other_code_trained_are_another_arm(tmp_path, name, counts):
    runs = make_arm(tmp_path, [0.5] * 3)
    for run, text in zip(runs, "aab"):
        save_code(run, name, text)
    expected = {"code=#1": [0, 1], "code=#2": [2]} if counts else {"all runs": [0, 1, 2]}
    assert seeds_by_arm(runs) == expected


def test_a_file_that_a_run_did_not_save_is_no_edit(tmp_path):
    runs = make_arm(tmp_path, [0.5] * 2)
    save_code(runs[0], "plumbing/tasks.py", "a")
    assert seeds_by_arm(runs) == {"all runs": [0, 1]}


def test_code_edited_before_a_resume_is_another_arm(tmp_path, drawn):
    change = {"step": 2, "name": "code", "old": "0123abcd", "new": "4567cdef"}
    runs = [make_run(tmp_path / str(n), n, changes=[change] * (n in (1, 2))) for n in range(6)]
    save_code(runs[3], "until-step-000002/nano_grpo.py", "loss = 0")  # as an earlier release has it
    save_code(runs[4], "until-step-000000/nano_grpo.py", "loss = 0")  # which trained nothing
    save_code(runs[5], "until-step-000002/eval.py", "")
    assert seeds_by_arm(runs) == {"code=#1": [0, 4, 5], "code=#2": [1, 2], "code=#3": [3]}
    compare(runs, str(tmp_path / "out"))
    for text in shared_text(tmp_path / "out"):
        assert text.count("resumed after step 2 with edited code") == 3 and "0123" not in text


def store_problems(run, held_out, train=(0,)):
    sets = {"holdout": [{"n": n} for n in held_out], "sums": [{"n": -1}]}
    Path(run, "problems.jsonl.gz").write_bytes(pack([{"n": n} for n in train], sets, {}))


@pytest.mark.parametrize(
    ("held_out", "note"),
    [([2, 1], None), ([1, 3], "different problems in holdout"), (None, "stored no problems")],
)
def test_other_held_out_problems_are_noted(tmp_path, drawn, held_out, note):
    runs = [make_run(tmp_path / "a", lr=1), make_run(tmp_path / "b", lr=2)]
    store_problems(runs[0], [1, 2])
    if held_out:
        store_problems(runs[1], held_out, train=[7, 8])
    compare(runs, str(tmp_path / "out"))
    for text in shared_text(tmp_path / "out"):
        assert note in text if note else "problems" not in text
        assert "problems in sums" not in text


def test_every_note_is_in_the_markdown_and_the_latex(tmp_path, drawn, capsys):
    runs = [make_run(tmp_path / "a"), make_run(tmp_path / "b", done=3)]
    runs += [make_run(tmp_path / "c", task="code"), make_run(tmp_path / "d", done=0)]
    compare(runs, str(tmp_path / "out"))
    for text in [capsys.readouterr().out, *shared_text(tmp_path / "out")]:
        for note in ("left out", "may not compare", "stopped at step 3", "repeats", "be luck"):
            assert note in text


PRIVATE = {
    "task_args": lambda n: [f"key=SECRET{n}"],
    "task": lambda n: f"/home/SECRET{n}.py",
    "data": lambda n: f"SECRET{n}.jsonl",
    "eval_data": lambda n: [f"more=/SECRET{n}/more.jsonl"],
    "model": lambda n: f"SECRET{n}/model",
    "stop": lambda n: [f"SECRET{n}"],
    "a_forks_url": lambda n: f"https://SECRET{n}",
}


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("labels", [[], ["a", "b", "c"]])
def test_nothing_private_reaches_a_comparisons_folder(tmp_path, drawn, capsys, name, labels):
    value = PRIVATE[name]
    changes = [{"step": 2, "name": name, "old": value(1), "new": value(3)}]
    runs = [
        make_run(tmp_path / "SECRET-a", done=3, **{name: value(1)}),
        make_run(tmp_path / "SECRET-b", source="edited", **{name: value(2)}),
        make_run(tmp_path / "SECRET-c", changes=changes, **{name: value(3)}),
        make_run(tmp_path / "SECRET-d", done=0),
    ]
    compare(runs, str(tmp_path / "out"), labels=labels)
    written = [path.read_text() for path in (tmp_path / "out").iterdir()]
    assert len(written) >= 4 and "SECRET" not in f"{written} {drawn}"
    assert f"{name}=#1 until step 2 then #3, code=#1: {runs[2]}" in capsys.readouterr().out


def test_choices_and_our_own_names_are_not_private(tmp_path):
    types = get_type_hints(Config)
    choices = {name: get_args(kind) for name, kind in types.items() if "Literal" in str(kind)}
    del choices["sleep"]  # which changes nothing that is learned, and so makes no arm
    choices |= {"task_args": [[], ["examples=true"]], "curriculum": ["", "measure"]}
    runs = []
    for end in (0, -1):
        runs.append(make_run(tmp_path / str(end), **{k: v[end] for k, v in choices.items()}))
    for label in seeds_by_arm(runs):
        assert label.count("=") >= len(choices) > 5 and "#" not in label


def test_other_weights_in_one_folder_are_another_arm(tmp_path):
    runs = []
    for seed, digest in enumerate("aab"):
        version = {"path": "a/b", "digest": digest * 64}
        runs.append(make_run(tmp_path / str(seed), seed, models={"a/b": version}))
    assert seeds_by_arm(runs) == {"model=#1": [0, 1], "model=#2": [2]}


def test_another_comparison_is_never_overwritten(tmp_path, drawn, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = make_run(tmp_path / "a"), make_run(tmp_path / "b", lr=1)
    for runs in ([first], [first], [first, second]):
        compare(runs, "")
    assert sorted(p.name for p in (tmp_path / "evals").iterdir()) == ["comparison", "comparison-2"]
    with pytest.raises(UserError, match="holds another result"):
        compare([second], "evals/comparison")


def test_nothing_to_compare_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no run to compare"):
        compare([str(tmp_path)], "")
    with pytest.raises(UserError, match="does not exist"):
        compare([str(tmp_path / "typo")], "")


def test_more_metrics_get_a_panel_and_a_column_and_an_unknown_one_is_named(tmp_path, drawn):
    run = make_run(tmp_path / "run")
    log_more(run, 4, {"clip_frac": 0.25})
    compare([run], str(tmp_path / "out"), ["clip_frac", "reward"])
    assert list(drawn)[-2:] == ["KL from the start model", "clip_frac"]
    assert read_table(tmp_path / "out")["all runs"]["clip_frac mean"] == "0.25"
    with pytest.raises(UserError, match="Did you mean clip_frac"):
        compare([run], str(tmp_path / "out"), ["clipfrac"])


def test_runs_of_different_tasks_are_noted(tmp_path):
    runs, _ = read_runs([make_run(tmp_path / task, task=task) for task in ("math", "code")])
    assert next(notes_on(runs, arms(runs))).endswith("rewards may not compare.")


def test_the_csv_holds_no_formula_and_keeps_negative_numbers(tmp_path, drawn, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [make_run(tmp_path / "a", level=-0.5, **{"=1+1": 1}), make_run(tmp_path / "@b")]
    compare([runs[0], "@b"], "out")
    first, _ = read_table(tmp_path / "out").values()
    assert (first["Settings"], first["Training reward mean"]) == ("'=1+1=1", "-0.5")


def test_a_setting_changed_on_resume_keeps_both_values(tmp_path, drawn, capsys):
    changes = [{"step": 2, "name": "lr", "old": 0.1, "new": 0.5}]
    longer = [{"step": 2, "name": "steps", "old": 2, "new": 4}]
    runs = [
        make_run(tmp_path / "a", 0, lr=0.5),
        make_run(tmp_path / "b", 1, lr=0.5, changes=longer),
    ]
    compare([*runs, make_run(tmp_path / "c", 2, lr=0.5, changes=changes)], str(tmp_path / "out"))
    seeds = {label: row["Seeds"] for label, row in read_table(tmp_path / "out").items()}
    assert seeds == {"lr=0.5": "2", "lr=0.1 until step 2 then 0.5": "1"}
    said = capsys.readouterr().out
    assert "then 0.5 resumed after step 2 with lr changed from 0.1 to 0.5" in said
    assert "Seed 1 of lr=0.5 resumed after step 2 with steps changed from 2 to 4" in said


def test_a_newer_field_at_its_default_does_not_split_an_arm(tmp_path):
    new = {"defaults": {"bonus": 0.0}}
    paths = [make_run(tmp_path / "old"), make_run(tmp_path / "new", 1, bonus=0.0, **new)]
    paths += [make_run(tmp_path / "on", 2, bonus=0.1, **new)]
    runs, _ = read_runs(paths)
    assert {label: len(arm) for label, arm in arms(runs).items()} == {
        "bonus=0.0": 2,
        "bonus=0.1": 1,
    }


def test_a_fork_is_not_averaged_with_the_stock_trainer(tmp_path):
    fork = make_run(tmp_path / "b", 1, trainer="my_grpo.py", bonus=0.1, defaults={"bonus": 0.1})
    runs, _ = read_runs([make_run(tmp_path / "a"), fork])
    assert list(arms(runs)) == ["trainer=nano_grpo.py", "trainer=my_grpo.py"]


def test_two_commits_of_one_model_are_not_averaged(tmp_path):
    paths = [
        make_run(tmp_path / str(seed), seed, models={"a/b": {"commit": letter * 40}})
        for seed, letter in enumerate("aab")
    ]
    runs, _ = read_runs(paths)
    assert list(arms(runs)) == ["model=a/b@aaaaaaaa", "model=a/b@bbbbbbbb"]
    assert list(arms(runs[:2])) == ["all runs"]
    assert seeds_by_arm([paths[0], make_run(tmp_path / "unknown", 5)]) == {"all runs": [0, 5]}


def test_arms_take_labels(tmp_path, drawn, capsys):
    runs = [make_run(tmp_path / "a", lr=1), make_run(tmp_path / "b", level=0.8, lr=2)]
    compare(runs, str(tmp_path / "out"), labels=["slow", "fast"])
    assert drawn["Training reward"].curves["fast (1 seed)"]["mean"][4] == 0.8
    assert "fast: lr=2." in capsys.readouterr().out
    for labels in (["one"], ["same", "same"]):
        with pytest.raises(UserError, match="for each arm: lr=1; lr=2"):
            compare(runs, str(tmp_path / "out"), labels=labels)


def test_each_value_of_eval_by_gets_a_panel(tmp_path, drawn, monkeypatch):
    run = make_run(tmp_path / "run")
    log_more(run, 4, {"reward/correct": 0.5, "tied_frac": 0.5, "eval/holdout/op=%2F/correct": 0.25})
    compare([run], str(tmp_path / "out"))
    assert drawn["Held-out, op=/ accuracy"].curves["all runs (1 seed)"]["mean"][4] == 25

    plotted = {}

    def plot(_, panel, styles):
        plotted[panel.title] = [styles[label]["color"] for label in panel.curves]

    monkeypatch.undo()
    monkeypatch.setattr(figures, "_plot", plot)
    figures.curves(read_log(tmp_path / "run"), tmp_path / "curves.png")
    reward, correct = plotted["Training"]
    assert plotted["Held-out"] == plotted["Held-out, op=/"] == [correct]
    assert len({reward, correct, *plotted["Tied and truncated"]}) == 3


def curves_of(row, monkeypatch):
    """The panels of curves.png by title, for a log of one row."""
    panels = []
    monkeypatch.setattr(figures, "save", lambda some, *_, **__: panels.extend(some))
    figures.curves([{"step": 1, **row}], Path("curves.png"))
    return {panel.title: panel for panel in panels}


def test_a_part_that_is_only_logged_stays_off_the_reward_axes(monkeypatch):
    row = {"reward": 0.5, "reward/correct": 0.5, "reward/_turns": 6, "reward/_timeout": 0.1}
    panels = curves_of(row | {"eval/sums/reward": 0.4, "eval/sums/_turns": 7}, monkeypatch)
    rewards = {title: list(p.curves) for title, p in panels.items() if p.scale == "Reward"}
    assert rewards == {"Training": ["reward", "correct"], "sums": ["reward"]}
    assert panels["reward/_turns"].curves[""]["mean"][1] == 6
    assert panels["reward/_timeout"].curves[""]["mean"][1] == 0.1


def test_a_forks_diagnostics_are_drawn_and_bookkeeping_is_not(monkeypatch):
    row = {"reward": 0.5, "ratio_max": 1.5, "my/gate": 0.25, "lr": 1e-6, "seconds/step": 2}
    by_value = {f"eval/holdout/n={n}/reward": 1 for n in range(50)}
    panels = curves_of(by_value | row, monkeypatch)
    assert list(panels)[:4] == ["Training", "ratio_max", "my/gate", "Held-out, n=0"]
    assert panels["ratio_max"].curves[""]["mean"].to_dict() == {1: 1.5}


def test_only_the_held_out_set_is_renamed_in_a_title(monkeypatch):
    sets = ("holdout", "holdout/level=5", "holdout2", "reward")
    panels = curves_of({"reward": 0.5} | {f"eval/{name}/reward": 1 for name in sets}, monkeypatch)
    assert list(panels) == ["Training", "Held-out", "holdout2", "reward", "Held-out, level=5"]
    assert panels["Training"].curves["reward"]["mean"][1] == 0.5


def test_a_number_is_one_setting_however_it_is_written(tmp_path):
    runs, _ = read_runs([make_run(tmp_path / str(n), n, lr=lr) for n, lr in enumerate([1, 1.0, 2])])
    assert {label: len(arm) for label, arm in arms(runs).items()} == {"lr=1": 2, "lr=2": 1}


@pytest.mark.parametrize("rows", [[], [{"step": 0, "eval/holdout/reward": 0.5, "kl": None}]])
def test_a_run_that_stopped_before_its_first_step_has_curves(rows, tmp_path):
    figures.curves(rows, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_seed_that_never_won_counts_as_0_in_the_accuracy(tmp_path, drawn):
    runs = make_arm(tmp_path, [0.5, 0.5], seeds=(0, 1))
    log = Path(runs[1], "metrics.jsonl")
    log.write_text(log.read_text().replace("holdout/correct", "holdout/reward"))
    compare(runs, str(tmp_path / "out"))
    (row,) = read_table(tmp_path / "out").values()
    assert float(row["Held-out accuracy (%) mean"]) == 25
