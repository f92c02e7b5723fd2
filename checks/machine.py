"""Before an install, name what this machine lacks: `python -m checks.machine gpu`, or `cpu`."""

import shutil
import sys

from plumbing.install_cpu import no_compiler, old_driver


def check(gpu: bool) -> None:
    free = shutil.disk_usage(".").free / 2**30
    faults = [old_driver(), no_compiler()] if gpu else []
    if free < 9:
        faults.append(f"The environment needs 9 GiB of disk, and there are {free:.1f} free.")
    if any(faults):
        sys.exit("\n".join(f"Error: {fault}" for fault in faults if fault))
    if gpu and free < 111:
        print(f"Warning: {free:.0f} GiB of disk is free. `countdown` needs 111, with the install.")


if __name__ == "__main__":
    check(gpu="gpu" in sys.argv)
