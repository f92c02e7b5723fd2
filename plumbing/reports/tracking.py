"""--wandb: send the metrics, and the settings that are not private, to Weights & Biases."""

from pathlib import Path
from typing import Any

from plumbing.messages import UserError
from plumbing.reports.public import public_settings
from plumbing.training import files, process, ranks

# By itself, it would also send the command line, paths, the git remote and all we print.
PRIVACY = {
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


def tracker(cfg: Any) -> "Tracker | None":
    """Call this before any weights load. Only the first rank gets one."""
    if not cfg.wandb:
        return None
    if not process.version("wandb"):
        raise UserError("--wandb needs Weights & Biases: run `pip install wandb`.")
    import wandb

    team, _, project = cfg.wandb.rpartition("/")
    try:
        if "/" in team or not project:
            raise ValueError("it must be PROJECT or TEAM/PROJECT")
        settings = wandb.Settings(project=project, **{"entity": team} if team else {}, **PRIVACY)
    except (wandb.Error, ValueError) as error:
        raise UserError(f"--wandb {cfg.wandb} is not a project's name: {error}.") from error
    if not ranks.is_first():
        return None
    try:
        wandb.login()
    except wandb.Error as error:
        remedy = "Run `wandb login`, or set WANDB_MODE=offline."
        raise UserError(f"Cannot log in to Weights & Biases ({error}). {remedy}") from error
    return Tracker(Path(cfg.out), settings, public_settings(cfg))


class Tracker:
    def __init__(self, run: Path, settings: Any, config: dict[str, Any]) -> None:
        self._folder, self._settings, self._config = run, settings, config

    def start(self, continues: bool) -> None:
        import wandb

        kept_id = self._folder / "wandb/id"
        self._run = wandb.init(
            id=kept_id.read_text() if continues and kept_id.exists() else None,
            resume="allow",
            dir=self._folder,
            name=self._folder.resolve().name,
            config=self._config,
            settings=self._settings,
        )
        files.write(kept_id, self._run.id.encode())
        # Its own count of steps cannot go back to a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: dict[str, Any]) -> None:
        self._run.log(row)

    def finish(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))
