"""How many threads a host should start."""

import os
from contextlib import suppress
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """A container's quota counts too: threads that wait for each other crawl when throttled."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # There is no such file, or it says "max".
        quota, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores
