"""A page of the episodes that a run logged."""

from pathlib import Path

from jinja2 import Template

from plumbing.messages import UserError, printable, say
from plumbing.storage.stored import read_config, read_log
from plumbing.training import files


def write_page(run: Path) -> None:
    read_config(run)  # which says so if this is no run
    episodes = read_log(run, "episodes.jsonl")
    if not episodes:
        raise UserError(f"{run} has logged no episode. Wait for a step, or raise --log-groups.")
    template = Path(__file__).with_name("episodes.html").read_text(encoding="utf-8")
    page = Template(template, autoescape=True).render(run=run, episodes=episodes)
    files.write(run / "episodes.html", printable(page).encode())
    say(f"Wrote {len(episodes):,} episodes to {run / 'episodes.html'}.")
