"""The limits of this process's container, from its control groups of either version."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def memory_limit(root: Path = Path("/")) -> int | None:
    limits = [
        int(word)
        for group in _groups("memory", root)
        for word in _words(group, "memory.max", "memory.limit_in_bytes")
        if word.isdigit()
    ]
    # Version 1 writes "no limit" as a huge number.
    return min((limit for limit in limits if limit < 2**60), default=None)


def usable_cores(root: Path = Path("/")) -> int:
    """`os.cpu_count()` gives the host's, which may be a hundred times a container's share."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for group in _groups("cpu", root):
        words = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and all(map(str.isdigit, words)):
            quota, period = map(int, words)
            cores = min(cores, math.ceil(quota / period))
    return cores


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folder of this process's group, and of each above it, since all their limits hold."""
    if sys.platform != "linux":
        return
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one tree, and names no controller.
        if not controllers or controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (tree / group for group in [own, *own.parents])


def _words(group: Path, *files: str) -> list[str]:
    return [word for file in files for word in _text(group / file).split()]


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
