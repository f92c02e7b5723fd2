"""--wandb: send the metrics, and the settings that are not private, to Weights & Biases."""

from pathlib import Path
from typing import Any

from plumbing.messages import UserError
from plumbing.reports.public import public_settings
from plumbing.training import files, process, ranks
from plumbing.training.protocols import Settings


def _settings(name: str) -> Any:
    """By itself, it would also send the command line, paths, the git remote and all we print."""
    import wandb

    team, _, project = name.rpartition("/")
    if "/" in team or not project:
        raise ValueError("it must be PROJECT or TEAM/PROJECT")
    return wandb.Settings(
        project=project,
        **{"entity": team} if team else {},
        console="off",
        disable_git=True,
        disable_code=True,
        x_disable_meta=True,
        x_save_requirements=False,
    )


def check(name: str) -> None:
    """Before any weights load."""
    if not process.version("wandb"):
        raise UserError("--wandb needs Weights & Biases: run `pip install wandb`.")
    import wandb

    try:
        _settings(name)
    except (wandb.Error, ValueError) as error:
        raise UserError(f"--wandb {name} is not a project's name: {error}.") from error
    try:
        if ranks.is_first():
            wandb.login()
    except wandb.Error as error:
        remedy = "Run `wandb login`, or set WANDB_MODE=offline."
        raise UserError(f"Cannot log in to Weights & Biases ({error}). {remedy}") from error


def start(cfg: Settings, continues: bool) -> Any:
    import wandb

    folder = Path(cfg.out)
    kept_id = folder / "wandb/id"
    run = wandb.init(
        id=kept_id.read_text() if continues and kept_id.exists() else None,
        resume="allow",
        dir=folder,
        name=folder.resolve().name,
        config=public_settings(cfg),
        settings=_settings(cfg.wandb),
    )
    files.write(kept_id, run.id.encode())
    run.define_metric("*", step_metric="step")  # its own count cannot go back to a checkpoint
    return run
