"""How many cores this process may really use."""

import math
import os
from pathlib import Path


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores or 1


def default_threads() -> int:
    """A count where a container or an affinity mask limits us, else 0: the engine's own choice."""
    cores = usable_cores()
    return cores if cores != os.cpu_count() else 0
