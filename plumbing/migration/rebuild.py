"""Rebuild the problems of a run of format 1 with the code that read them, and store them in it."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock

from plumbing.data import local_files
from plumbing.messages import UserError, say, shorten
from plumbing.migration.records import MIGRATED, current_config, findings
from plumbing.training import exits, files, models
from plumbing.training.format import PASS_RATES, PROBLEMS, checkpoint_path, checkpoints
from plumbing.training.modules import ROOT
from plumbing.training.tasks import BUILT_IN, task_path

RELEASE = "dca1c2f2315af88f98a05d205fd11ce229e3d49f"  # it reads the problems of 69026fc too
READER = Path(__file__).with_name("reader.py")
# The last one says that the others are whole. So a kill leaves a run that is migrated again.
ADDED = (PROBLEMS, f"{MIGRATED}/{PASS_RATES}", f"{MIGRATED}/findings.json")
# dca1c2f's model card: these headings, each over indented lines.
CARD = re.compile(
    rb"---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: \[grpo\]\n"
    rb"(base_model: .*\n)?---\n# Trained with nano-grpo\n"
    rb"\n## Results on problems that training never saw\n(    .*\n|\s)*+"
    rb"## How to prompt it: .*\n(    .*\n|\s)*+"
    rb"## How to load it and run that prompt\n(    .*\n|\s)*+"
    rb"## Settings\n\n(    .*\n)*?    steps = (?P<step>\d+)\n(    .*\n)*"
)


def migrate(run: Path, task_file: Path, layout: str | None) -> Path:
    """Returns the folder that has the problems: the run, unless that cannot be written to.

    `task_file` is the one that the user has chosen to run, and `layout` the one that it names.
    """
    with ExitStack() as held:
        with suppress(OSError):  # a read-only disk, or one with no locks
            held.enter_context(FileLock(run / MIGRATED / ".lock"))  # other ranks wait here
        found = findings(run)
        if found and found["for_layout"] == layout:  # which decides the keys of pass rates
            return run

        folder = Path(exits.temporary_folder())
        _rebuild(run, task_file, layout, folder)
        try:
            _keep_card(run)
            for name in ADDED:
                if (folder / name).exists():
                    files.write(run / name, (folder / name).read_bytes())
        except OSError as error:
            say(f"Cannot add them to {run} ({error.strerror}), so they serve this command only.")
            return folder
    return run


def _rebuild(run: Path, task_file: Path, layout: str | None, folder: Path) -> None:
    """Write the files of ADDED in `folder`."""
    say(f"An earlier release made {run}, without storing its problems. Rebuilding them, once.")
    written = (run / "config.json").read_bytes()
    saved = json.loads(written.decode("utf-8-sig"))
    config = current_config(saved, run)
    release = _from_history(run, folder / "release")

    name = _task_name(config["task"])
    is_ours = name in BUILT_IN and task_file == task_path(name)
    request = {
        "run": str(run),
        "release": str(release),
        "settings": config,
        "fingerprint": saved["problems"],
        "task_name": name,
        "task_file": str(release / task_file.name if is_ours else task_file),
        "tokenizer": str(max(checkpoints(run).values(), default=config["model"])),
        "layout": layout,
    }
    (folder / MIGRATED).mkdir()
    (folder / "request.json").write_text(json.dumps(request))
    # -P keeps the working folder, which may be the run's, out of reach of `import`.
    command = [sys.executable, "-P", "-B", str(READER), str(folder)]
    reader = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if reader.returncode:
        cause = reader.stderr.decode(errors="replace").strip()
        raise UserError(_failure(run, config, cause or f"It ended with {reader.returncode}."))

    found = {"for_config": files.digest_of(written), "for_layout": layout}
    record = _record(run, config, task_file)
    (folder / ADDED[-1]).write_text(json.dumps(found | {"config": record}, indent=2))


def _from_history(run: Path, folder: Path) -> Path:
    archive = folder.with_suffix(".zip")
    command = ["git", "--git-dir=.git", "archive", f"--output={archive}", RELEASE]
    try:
        subprocess.run([*command, ":!tests", ":!docs"], cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"Opening {run} for the first time needs git, and the commit {RELEASE[:7]} of "
            f"nano-grpo's history, which {ROOT} does not have. In a shallow clone, run `git fetch "
            "--unshallow`. Otherwise `git clone` nano-grpo, and give this command once to the "
            "script in that clone. After that, the run opens here too."
        ) from error
    shutil.unpack_archive(archive, folder)
    return folder


def _task_name(task: str) -> str:
    """It decided how rows were read. In its own checkout, `math_task.py` was `math`."""
    name = Path(task).name.removesuffix("_task.py")
    return name if name in BUILT_IN and (Path(task).parent / "plumbing").is_dir() else task


def _failure(run: Path, config: dict[str, Any], cause: str) -> str:
    task = f"{config['task']}_task.py" if config["task"] in BUILT_IN else Path(config["task"]).name
    flags = ["--out", str(run), "--resume", "--task", str(run / "source" / task)]
    return (
        f"Cannot rebuild the problems of {run}: {shorten(cause, 2000, start_share=0.1)}\n"
        "This once, it needs its data as it was, and a relative path needs the folder that the run "
        f"started in. If its task has been edited since, resume it with `{shlex.join(flags)}`, "
        "which runs the saved copy. Without them, a checkpoint still serves as --model."
    )


def _record(run: Path, config: dict[str, Any], task_file: Path) -> dict[str, Any]:
    """What today's format records of a run's model, code and data, as far as we can now tell."""
    named = {config["task"]: task_file}
    for source in (config["data"], *config["eval_data"]):
        file = Path(source.rpartition("=")[2])
        if file.suffix == ".py" and file.is_file():
            named[source.rpartition("=")[2]] = file
    code = {}
    for name, file in named.items():
        # Of two files with one name, the second was saved with a number before it.
        copies = sorted(run.glob(f"source/[0-9]*-{file.name}"))
        same = [copy.name for copy in copies if copy.read_bytes() == file.read_bytes()]
        is_saved_copy = file.resolve().is_relative_to(run.resolve())
        place = Path(name) if is_saved_copy else file
        code[name] = {"path": str(place.resolve()), "copy": same[0] if same else file.name}

    settings: Any = SimpleNamespace(**config)
    data_files = {str(path.resolve()): files.digest(path) for path in local_files(settings)}
    versions = models.versions(config["model"])
    for name, version in versions.items():
        if "commit" in version:
            say(f"It did not record the commit of {name}. From now on that is {version['commit']}.")
    return {"models": versions, "code": code, "data_files": data_files}


def _keep_card(run: Path) -> None:
    """Copy an unedited card to its checkpoint, so that a resume knows that it may replace it."""
    card = run / "model/README.md"
    content = card.read_bytes() if card.exists() else b""
    unedited = CARD.fullmatch(content)
    if unedited and checkpoint_path(run, int(unedited["step"])).is_dir():
        files.write(checkpoint_path(run, int(unedited["step"])) / card.name, content)
