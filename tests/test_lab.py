"""docs/lab.ipynb: a shrunk copy runs, and its checks tell right answers from wrong ones."""

import inspect
import io
import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
import torch

import nano_grpo as grpo

DOCS = Path(__file__).parent.parent / "docs"
CELLS = json.loads((DOCS / "lab.ipynb").read_text())["cells"]
CODE = {cell["id"]: cell for cell in CELLS if cell["cell_type"] == "code"}
PROSE = "\n".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "markdown")
LETTERS = {"early": ["a", "b"], "middle": ["m", "n"], "late": ["y", "z"]}  # noise can name these


@pytest.fixture(scope="module")
def lab(tiny):
    """Every cell, run with a tiny model: the names they made, and each one's text and figures."""
    ran = SimpleNamespace(names={}, printed={}, figures=[])

    def show():
        plt.gcf().canvas.draw()
        plt.close()
        ran.figures.append(name)

    plt.switch_backend("agg")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(DOCS)
        patch.setattr(plt, "show", show)
        for name, cell in CODE.items():
            with redirect_stdout(io.StringIO()) as printed:
                exec(compile("".join(cell["source"]), name, "exec"), ran.names)
            ran.printed[name] = printed.getvalue()
            if name == "settings":
                ran.names["cfg"] = replace(ran.names["cfg"], model=tiny, steps=2)
                ran.names["WORDS"] = LETTERS
        yield ran


def test_the_step_by_hand_is_the_scripts_step(lab):
    names = lab.names
    assert lab.printed["same-gradient"] == "The same gradient: True\n"
    assert (names["weights"] * names["advantages"] * (names["new"] - names["old"])).sum() > 0
    assert torch.allclose(names["plain"], names["new"], atol=1e-4)


def test_the_lab_samples_from_the_policy_that_it_trains(lab):
    policy, problem, cfg = lab.names["policy"], lab.names["problem"], lab.names["cfg"]
    group = lab.names["sample_group"](policy, problem, lab.names["only_answer"])
    logp, _ = grpo.token_logprobs(policy, group, cfg)
    assert torch.allclose(logp, grpo.padded([e.logprobs for e in group], policy.device), atol=1e-4)


def test_the_loop_learns_a_reward_of_ones_own(lab, monkeypatch):
    def letters(problem, reply):
        return len(re.findall("[a-z]", reply))

    monkeypatch.setitem(lab.names, "cfg", replace(lab.names["cfg"], steps=6, lr=1e-2))
    _, history = lab.names["train"]([{"question": "Well?"}] * 18, letters)
    first, *_, last = lab.names["curve"](history, letters)
    assert last > 2 * first


def test_the_second_reward_closes_the_loophole(lab):
    problem = {"options": ["pear", "dog", "Spain"], "answer": "pear"}
    replies = ["A Pear.", "pear, dog or spain", "It appears not.", "dog"]
    assert [lab.names["contains_answer"](problem, reply) for reply in replies] == [1, 1, 1, 0]
    assert [lab.names["only_answer"](problem, reply) for reply in replies] == [1, 0, 0, 0]


def test_the_clip_and_cispo_push_as_the_text_says(lab):
    push, ratio = lab.names["push"], torch.tensor([0.5, 1, 2, 8])
    assert push(ratio, 1, "clip").tolist() == pytest.approx([0.5, 1, 0, 0])
    assert push(ratio, -1, "clip").tolist() == pytest.approx([0, -1, -2, -8])
    assert push(ratio, 1, "cispo").tolist() == pytest.approx([0.5, 1, 2, 5])


@pytest.mark.parametrize("number", range(1, 6))
def test_each_exercise_starts_unsolved_and_its_solution_passes(lab, number):
    assert lab.printed[f"exercise-{number}"] == "Not solved yet.\n"
    assert lab.printed[f"solution-{number}"] == "Correct.\n"


def centred(r):
    return r - r.mean(1, keepdim=True)


def std(r):
    return r.std(1, correction=0, keepdim=True)


def total(problem):
    return str(problem["a"] + problem["b"])


def numbers(reply):
    return re.findall(r"\d+", reply)


WRONG = [
    ("advantages", "correction=0", lambda r: centred(r) / r.std(1, keepdim=True)),
    ("advantages", "Divide by", centred),
    ("advantages", "baseline", lambda r: r / std(r)),
    ("advantages", "sign", lambda r: -centred(r) / std(r)),
    ("advantages", "each group", lambda r: (r - r.mean()) / r.std(correction=0)),
    ("advantages", "divide by 0", lambda r: centred(r) / std(r)),
    ("advantages", "rounding", lambda r: centred(r) / (std(r) + 1e-8)),
    ("advantages", "shape", lambda r: None),
    ("loss", "minimizes", lambda logp, A, mask: (A * logp)[mask].mean()),
    ("loss", "use the mask", lambda logp, A, mask: -(A * logp).mean()),
    ("loss", "use the mask", lambda logp, A, mask: -(A * logp).sum() / mask.sum()),
    ("loss", "all positions", lambda logp, A, mask: -(A * logp * mask).mean()),
    ("loss", "the sum", lambda logp, A, mask: -(A * logp * mask).sum()),
    ("loss", "each episode", lambda logp, A, m: -((A * logp * m).sum(1) / m.sum(1)).mean()),
    ("loss", "no gradient", lambda logp, A, mask: -(A * logp.detach())[mask].mean()),
    ("weights", "per token", lambda n: torch.ones_like(n) / n.sum()),
    ("weights", "whole step", lambda n: 1 / n),
    ("weights", "every group", lambda n: 1 / (n * n.shape[1])),
    ("kl", "negative", lambda logp, ref: logp - ref),
    ("kl", "ref - logp", lambda logp, ref: (logp - ref).exp() - (logp - ref) - 1),
    ("kl", "agree", lambda logp, ref: (ref - logp).exp() - (ref - logp)),
    ("kl", "Subtract", lambda logp, ref: (ref - logp).exp() + (ref - logp) - 1),
    ("kl", "expected", lambda logp, ref: (ref - logp) ** 2 / 2),
    ("reward", "digits", lambda problem, reply: total(problem) in reply),
    ("reward", "guesses", lambda problem, reply: total(problem) in numbers(reply)),
    ("reward", "must earn more", lambda problem, reply: total(problem) == reply),
    ("reward", "must earn more", lambda problem, reply: [total(problem)] == numbers(reply)[-1:]),
    ("reward", "IndexError", lambda problem, reply: total(problem) == numbers(reply)[-1]),
    ("reward", "must earn more", lambda problem, reply: 1.0),
]


@pytest.mark.parametrize(("exercise", "hint", "answer"), WRONG)
def test_a_usual_wrong_answer_fails_with_its_hint(lab, capsys, exercise, hint, answer):
    getattr(lab.names["check"], exercise)(answer)
    verdict = capsys.readouterr().out
    assert verdict.startswith("Wrong.") and hint in verdict


def test_the_notebook_holds_one_whole_run_as_text_and_images(lab):
    assert [cell["execution_count"] for cell in CODE.values()] == list(range(1, len(CODE) + 1))
    figures = []
    for name, cell in CODE.items():
        for output in cell["outputs"]:
            assert output.get("name") == "stdout" or "data" in output, name  # no warning or error
            assert set(output.get("data", ())) <= {"text/plain", "image/png"}, name
            if "image/png" in output.get("data", ()):
                figures.append(name)
    assert figures == lab.figures


def test_the_map_names_the_scripts_sections_and_the_links_lead_somewhere():
    sections = re.findall(r"# ---- (\d+\. [^:]+?)(?::| --)", Path(grpo.__file__).read_text())
    assert set(re.findall(r"\| (\d+\. [^|]+) \|", PROSE)) == set(sections)
    links = re.findall(r"\]\(([^)#]+)\)", PROSE)
    assert links and all((DOCS / link).exists() for link in links)


def test_the_labs_requirements_name_every_library_that_its_imports_need():
    code = (
        "import sys, lab_checks, lab_figures; sys.path.insert(0, '..'); import nano_grpo; "
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=DOCS, text=True).split()
    paths = [DOCS / "lab_checks.py", DOCS / "lab_figures.py", Path(grpo.__file__)]
    for module in loaded:
        if module.startswith("plumbing"):
            path = DOCS.parent / module.replace(".", "/")
            paths.append(path / "__init__.py" if path.is_dir() else path.with_suffix(".py"))
    source = "\n".join(path.read_text() for path in paths)
    imported = set(re.findall(r"(?m)^(?:import|from(?= \S+ import)) (\w+)", source))
    listed = (DOCS / "lab-requirements.txt").read_text().replace("-", "_").splitlines()
    assert imported - sys.stdlib_module_names - set(listed) == {"nano_grpo", "plumbing"}


def test_the_labs_loop_makes_the_scripts_calls_in_the_scripts_order():
    def calls(source):
        loop = source.partition("    for step in range(")[2]
        return re.findall(r"\b(next_groups|assign_\w+|update)\(", loop)

    wanted = ["next_groups", "assign_advantages", "assign_weights", "update"]
    assert calls("".join(CODE["train"]["source"])) == calls(inspect.getsource(grpo.train)) == wanted
