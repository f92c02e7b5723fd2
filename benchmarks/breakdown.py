"""Where a job's time goes, by torch's profiler."""

import os
import re
from collections import defaultdict
from collections.abc import Callable

import torch

from benchmarks import measure
from plumbing import process

KINDS = {  # the first pattern that is found in an operator's name gives its kind
    "attention": "attention|attn",
    "matrix products": "mm_?$",
    "copies": "copy_|cat$|fill_|zero_",
    "Adam": "adam",
    "other operators": "",
}


def shares(job: Callable[[], object]) -> dict[str, float]:
    """Each kind of operator's share of the job's time. Only a GPU's own time counts there."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.profiler.profile() as profile:
        total = measure.timed(job)
    seconds: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        if event.device_type == torch.autograd.DeviceType.CPU:  # a kernel would count twice
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
            own = event.self_device_time_total if process.has_gpu() else event.self_cpu_time_total
            seconds[kind] += own / 1e6
    found = {kind: seconds[kind] / total for kind in KINDS if seconds[kind]}
    return found | {"outside operators": max(0, 1 - sum(found.values()))}


def show(job: Callable[[], object]) -> None:
    largest_first = sorted(shares(job).items(), key=lambda pair: -pair[1])
    parts = (f"{kind} {share:.0%}" for kind, share in largest_first)
    print(f"  Our time: {', '.join(parts)}.", flush=True)
