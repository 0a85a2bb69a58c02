"""How many threads this process should compute on."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

OWN_VARIABLE = "AXLOOM_NUM_THREADS"
_MOST_THREADS = 1024


@functools.cache
def thread_count() -> int:
    """What the environment asks for, or else the cores that the process may keep busy."""
    for name in (OWN_VARIABLE, "OMP_NUM_THREADS"):
        if text := os.environ.get(name, "").strip():
            return _parsed(name, text)
    return _available_cores()


@functools.cache
def count_despite(bad_setting: str) -> int:
    """As OpenMP does, this warns of the setting and goes on without it."""
    warnings.warn(bad_setting, RuntimeWarning, stacklevel=1)
    return _available_cores()


if hasattr(os, "register_at_fork"):
    # A worker process often narrows its affinity or environment before it computes.
    os.register_at_fork(after_in_child=thread_count.cache_clear)
    os.register_at_fork(after_in_child=count_despite.cache_clear)


def cgroup_quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up: the quota of each control group that the process is inside."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return
    for membership in memberships:
        controllers, _, path = membership.partition(":")[2].partition(":")
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own group mounted as the root, which is the last of these.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # No limit is written as "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((mount / folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _parsed(name: str, text: str) -> int:
    # OpenMP allows a list, with a count for each level of nesting.
    count = text if name == OWN_VARIABLE else text.partition(",")[0].strip()
    if not (count.isdecimal() and 1 <= int(count) <= _MOST_THREADS):
        raise ValueError(
            f"{name} is {text!r}, but must be a whole number from 1 to {_MOST_THREADS}.\n"
            "Correct it or unset it. Until then, every available core is used."
        )
    return int(count)


def _available_cores() -> int:
    return min(_allowed_cores(), *cgroup_quotas(Path("/")), _MOST_THREADS)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
