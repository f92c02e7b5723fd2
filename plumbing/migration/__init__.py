"""Open the runs of format 1, which the releases 69026fc and dca1c2f wrote.

    records.py   their config, logs and checkpoints, brought up to date in memory
    rebuild.py   their problems, which they did not store, rebuilt once and added to the folder
    reader.py    the program that reads those problems, with dca1c2f's code

Nothing that a release wrote is changed, so it can still open the run until we resume it.
"""

from plumbing.migration.rebuild import migrate
from plumbing.migration.records import (
    WITH_SAVED_CODE,
    current_config,
    current_log,
    current_state,
    put_back,
)

__all__ = [
    "WITH_SAVED_CODE",
    "current_config",
    "current_log",
    "current_state",
    "migrate",
    "put_back",
]
