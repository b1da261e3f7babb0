"""Reads how much memory a process uses, and how much an interpreter with only torch takes."""

from __future__ import annotations

import collections
import contextlib
import functools
import subprocess
import sys
from dataclasses import dataclass

import psutil

from pytest_dataloader.system.interpreter import python_command


@dataclass(frozen=True)
class Reading:
    uss: int = 0
    pss: int = 0
    #: Heap pages: all that the process maps, its share of them, and those that are its alone.
    #: Mapped files are left out, since the system takes those back before it kills.
    heap: int = 0
    heap_share: int = 0
    heap_private: int = 0


def read(pid: int) -> Reading:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _read_rollup(pid)
    with contextlib.suppress(psutil.Error, OSError):
        full = psutil.Process(pid).memory_full_info()
        pss = getattr(full, "pss", full.uss)
        return Reading(full.uss, pss, full.rss, pss, full.uss)
    with contextlib.suppress(psutil.Error, OSError):
        # Some systems do not tell which pages are shared, so all count as the process's own.
        resident = psutil.Process(pid).memory_info().rss
        return Reading(resident, resident, resident, resident, resident)
    return Reading()


def _read_rollup(pid: int) -> Reading:
    with open(f"/proc/{pid}/smaps_rollup") as file:
        rows = [line.split() for line in file]
    size = collections.Counter({row[0][:-1]: int(row[1]) * 1024 for row in rows[1:]})
    share = size.get("Pss_Anon", min(size["Pss"], size["Anonymous"]))
    private = min(size["Private_Dirty"] - size["Pss_Shmem"], share)
    uss = size["Private_Clean"] + size["Private_Dirty"]
    return Reading(uss, size["Pss"], size["Anonymous"], share, max(0, private))


@functools.cache
def runtime_heap() -> int:
    """The heap of an interpreter that has imported torch and nothing else."""
    command = python_command("import torch; print(flush=True); input()")
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        child.stdout.readline()
        heap = read(child.pid).heap
        child.kill()
    return heap
