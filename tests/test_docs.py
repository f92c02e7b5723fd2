"""The docs' diffs and task files, as they are printed there, and the project's own rules."""

import ast
import re
import runpy
import subprocess
import sys
import tomllib

import pytest
from helpers import read_lines
from launch import ROOT, train

import nano_grpo as grpo
from plumbing import install_cpu
from plumbing.storage.stored import read_log
from plumbing.training import metrics

EXAMPLES = ROOT / "docs/examples"
README = ROOT / "README.md"
MANUAL = [README, *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
PRINTED = ["reverse_task.py", "number_task.py"]


def end_replies_soon():
    params = grpo.Sampler.params

    def ending_soon(*args):
        made = params(*args)
        made.logit_bias = {2: 3.5}
        return made

    grpo.Sampler.params = ending_soon
    metrics.MOST_GAP = 100  # the trainer does not know of the bias


@pytest.mark.parametrize(
    ("task", "data", "turns"), [("reverse", "words", 1), ("number", "secrets", 3)]
)
def test_each_example_task_trains_on_its_csv(tiny, tmp_path, task, data, turns):
    flags = ["--task", EXAMPLES / f"{task}_task.py", "--data", EXAMPLES / f"{data}.csv"]
    flags += ["--model", tiny, "--steps", 1, "--max-tokens", 32, "--max-turns", turns]
    train(*flags, "--group-size", 24, "--out", tmp_path, before=end_replies_soon)
    assert read_log(tmp_path)[1]["grad_norm"] > 0
    assert max(len(e["replies"]) for e in read_lines(tmp_path / "episodes.jsonl")) == turns


def test_the_number_task_does_not_read_a_guess_out_of_a_longer_number():
    guess_in = runpy.run_path(str(EXAMPLES / "number_task.py"))["guess_in"]
    assert [guess_in(reply) for reply in ("7, or 12.", "1995.", "9" * 5000)] == [12, None, None]


@pytest.mark.parametrize("path", [EXAMPLES / name for name in PRINTED], ids=lambda p: p.name)
def test_the_docs_print_an_example_as_it_is(path):
    assert any(path.read_text() in page.read_text() for page in PAGES)


def test_the_docs_name_every_example():
    text = "".join(page.read_text() for page in PAGES)
    assert [path.name for path in EXAMPLES.glob("*.*") if path.name not in text] == []


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, or "", of each link that stays in the project."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no #{anchor}"


def test_the_readme_links_to_every_page_and_some_page_shows_every_image():
    assert set(MANUAL) - {path for path, _ in links(README)} == {README}
    linked = {path for page in PAGES for path, _ in links(page)}
    assert set(ROOT.glob("docs/images/*")) - linked == set()


def test_every_page_that_the_code_names_is_there():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("*.toml"), *ROOT.glob("*.txt"), ROOT / "Makefile"]
    for folder in ("plumbing", "checks", "benchmarks", "docs/examples"):
        for suffix in ("py", "toml", "sh", "diff"):
            paths += (ROOT / folder).rglob(f"*.{suffix}")
    for path in paths:
        for name in re.findall(r"docs/\w+\.md", path.read_text()):
            assert (ROOT / name).exists(), path


def test_the_manual_keeps_to_its_word_limit():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 15_400


def test_the_trainer_keeps_to_its_line_limit():
    assert 750 <= len((ROOT / "nano_grpo.py").read_text().splitlines()) <= 850


@pytest.mark.parametrize(("folder", "most"), [("plumbing/training", 2850), ("plumbing", 11_800)])
def test_the_plumbing_grows_only_by_a_decision(folder, most):
    paths = (ROOT / folder).rglob("*.py")
    assert sum(len(path.read_text().splitlines()) for path in paths) <= most


def test_only_run_and_main_call_what_is_outside_training():
    module = ast.parse((ROOT / "nano_grpo.py").read_text())
    outside = set()
    for node in module.body:
        if isinstance(node, ast.ImportFrom) and re.match("plumbing.(?!training|mess)", node.module):
            outside |= {alias.name for alias in node.names}
    callers = set()
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == "Config":
            continue  # a field has a module's name
        if outside & {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}:
            callers.add(node.name)
    assert callers == {"run", "main"}


def test_no_plumbing_or_task_imports_a_script():
    for path in [*ROOT.glob("plumbing/**/*.py"), *ROOT.glob("*_task.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
        names |= {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
        assert not names & {"nano_grpo", "eval"}, path


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("countdown_task, math_task, wordle_task, code_task", {"torch"}),
        ("benchmarks.training", {"pandas", "tabulate"}),  # it runs on a bare machine
        ("nano_grpo, eval", {"vllm", "deepspeed", "transformers"}),
    ],
)
def test_importing_leaves_the_heavy_libraries_alone(modules, unwanted):
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, cwd=ROOT, text=True).split())


def test_a_countdown_run_imports_nothing_of_another_task(tiny):
    code = (
        "import sys, nano_grpo; "
        f"nano_grpo.main(['--recipe', 'countdown-cpu', '--model', '{tiny}', '--dry-run']); "
        "print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    ours = [name for name in printed.splitlines()[-1].split() if name.startswith("plumbing.")]
    assert "plumbing.data.layouts.countdown" in ours
    assert [name for name in ours if re.search("math|word|code|sandbox", name)] == []


def test_the_packages_extras_pin_the_vllm_of_the_requirements():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    files = {"gpu": "requirements.txt", "cpu": "requirements-cpu.txt"}
    assert extras["cpu"] == [install_cpu.VLLM_CPU]
    for kind, name in files.items():
        assert extras[kind][-1] == (ROOT / name).read_text().split()[-1]


def test_the_names_that_forks_may_rely_on_are_there_and_cover_the_script():
    page = (ROOT / "docs/forking.md").read_text().partition("## Names that later")[2]
    kept = {}
    for module, names in re.findall(r"(?m)^\| `(\w+)` \| (.*)", page):
        kept[module] = re.findall(r"`(\w+)`", names)
        text = (ROOT / f"plumbing/training/{module}.py").read_text()
        assert [name for name in kept[module] if not re.search(rf"\b{name}\b", text)] == []
    script = (ROOT / "nano_grpo.py").read_text()
    used = re.findall(r"(?<![.\w])(engine|exits|models|process|ranks|tree)\.(\w+)", script)
    for module, names in re.findall(r"from plumbing\.training\.(\w+) import (.*)", script):
        used += [(module, name) for name in names.split(", ")]
    assert [(module, name) for module, name in used if name not in kept[module]] == []
