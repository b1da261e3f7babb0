"""Keeps the test process's OpenMP threads from hanging a trainer, without hiding the user's hang.

GNU OpenMP keeps a pool of threads. A fork has the pool's records but not its threads, so its next
parallel operation waits for ever. The test process therefore lets its pools go before it forks,
and they start again at their next use. Other OpenMP runtimes handle a fork by themselves.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path

import torch

from pytest_dataloader.model import changes

_HARD_PAUSE = 2
#: More elements than torch handles on one thread.
_PARALLEL_SIZE = 2**17

#: Whether this process, or the one that it was forked from, has had a pool.
was_used = False


@functools.lru_cache(maxsize=1)
def _runtimes(modules: int) -> list[ctypes.CDLL]:
    """Libraries bring their own copies, so they are looked for again after any import."""
    found = []
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/maps").read_bytes()
        lines = (line for line in maps.splitlines() if b"/libgomp" in line)
        for path in {re.sub(rb"^[^/]*", b"", line) for line in lines}:
            with contextlib.suppress(OSError):
                found.append(ctypes.CDLL(os.fsdecode(path)))
    return found


@changes.repair(
    "A fork of a process with an OpenMP pool hangs. Objects that the test built get the pool "
    "back, and torch 2.1, which cannot release it, gets one thread.",
    test="threaded_workers_after_openmp",
    blind_spot="A caveat names a worker with several threads whose trainer may lack the pool.",
)
def release_pools() -> bool:
    """False if a runtime is too old to do so, as the one in torch 2.1 is."""
    global was_used
    runtimes = _runtimes(len(sys.modules))
    able = [each for each in runtimes if hasattr(each, "omp_pause_resource_all")]
    if able:
        before = len(os.listdir("/proc/self/task"))
        for runtime in able:
            runtime.omp_pause_resource_all(_HARD_PAUSE)
        was_used |= len(os.listdir("/proc/self/task")) < before
    return len(able) == len(runtimes)


def start_pool() -> None:
    torch.ones(_PARALLEL_SIZE).add_(1)
