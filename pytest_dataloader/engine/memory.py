"""Reads processes' memory, and estimates which of a dataset's attributes take it."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import random
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from ..model.events import Holding
from ..model.trace import MemoryTotal
from ..model.units import MIB
from .channel import TRAINER, Channel
from .graph import ATOMS, attributes, is_a, is_array, is_tensor, type_name, walk
from .imports import python_command

#: A container's size is worked out from this many of its items.
_SAMPLED = 16
#: A run's memory is counted at most this often, until the shares move by fewer bytes than this.
_COUNTS, _SETTLED = 5, 4 * MIB
_CONTAINERS = (list, tuple, dict, set, collections.deque)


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
    try:
        with open(f"/proc/{pid}/smaps_rollup") as file:
            rows = [line.split() for line in file]
    except OSError:
        with contextlib.suppress(psutil.Error, OSError):
            full = psutil.Process(pid).memory_full_info()
            pss = getattr(full, "pss", full.uss)
            return Reading(full.uss, pss, full.rss, pss, full.uss)
        return Reading()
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


@dataclass(frozen=True)
class Container:
    """Counts a run's memory as if its trainer were a training script, not a fork of the tests.

    The heap that the trainer inherits is taken out, and that of a bare interpreter put in.
    """

    #: The processes outside the run that share its inherited pages.
    relatives: tuple[int, ...] = ()
    correction: int = 0

    @classmethod
    def around_this_process(cls) -> Container:
        correction = runtime_heap() - read(os.getpid()).heap_share
        return cls((os.getpid(),), correction)

    def total(self, channel: Channel, inherited: int, shared: int, pinned: int) -> MemoryTotal:
        # A fork or an exit during the count shifts every share, and pages then count twice.
        outside = self._outside()
        for _ in range(_COUNTS):
            parts = self._parts(channel, outside + self.correction + inherited)
            before, outside = outside, self._outside()
            if abs(outside - before) < _SETTLED:
                break
        return MemoryTotal(parts, shared, pinned)

    def _outside(self) -> int:
        return sum(read(pid).heap_share for pid in self.relatives)

    def _parts(self, channel: Channel, base: int) -> dict[int, int]:
        # Workers of several loaders have the same ids, and are added up.
        parts = collections.Counter({-1: base})
        for number, slot in channel.active().items():
            reading = read(slot.pid)
            if number == TRAINER:
                parts[-1] += reading.heap_share
            elif slot.is_fork:
                # Pages that a fork shares were made by the trainer, so they are put down to it.
                parts[slot.worker] += reading.heap_private
                parts[-1] += reading.heap_share - reading.heap_private
            else:
                parts[slot.worker] += reading.heap
        return dict(parts)


def _measure(value: Any, depth: int = 0) -> tuple[float, float]:
    """Estimated bytes and Python objects."""
    if is_tensor(value):
        return value.numel() * value.element_size(), 1
    if is_array(value) and not value.dtype.hasobject:
        return 0 if type(value).__name__ == "memmap" else value.nbytes, 1
    if is_a(value, ATOMS):
        return sys.getsizeof(value), 1
    if is_array(value):
        items, length, own = list(value.flat[:_SAMPLED]), value.size, value.nbytes
    elif is_a(value, (list, tuple)):
        base: Any = list if is_a(value, list) else tuple
        length, own = base.__len__(value), base.__sizeof__(value)
        # A fixed stride could fall on the entries of one worker alone.
        positions = random.Random(0).sample(range(length), min(length, 4 * _SAMPLED))
        items = [base.__getitem__(value, position) for position in positions]
    elif is_a(value, _CONTAINERS):
        length, own = len(value), sys.getsizeof(value)
        items = list(itertools.islice(value.items() if is_a(value, dict) else value, _SAMPLED))
    else:
        items = [] if callable(value) or depth == 0 else list(attributes(value).values())[:_SAMPLED]
        length, own = len(items), object.__sizeof__(value)
    if not items or depth > 3:
        return own, 1
    sizes = [_measure(item, depth + 1) for item in items]
    scale = length / len(items)
    return own + scale * sum(size for size, _ in sizes), 1 + scale * sum(n for _, n in sizes)


def _holds_data(value: Any) -> bool:
    long = is_a(value, _CONTAINERS) and len(value) > _SAMPLED
    return long or is_tensor(value) or is_array(value)


def holdings(roots: Mapping[str, Any], before: tuple[Holding, ...] = ()) -> tuple[Holding, ...]:
    """The long containers and the arrays, largest first, with their growth since `before`."""
    earlier = {holding.path: holding.bytes for holding in before}
    found = []
    for path, value in walk(roots, code=True, stop=_holds_data):
        if _holds_data(value):
            with contextlib.suppress(Exception):
                size, objects = map(int, _measure(value))
                grown = size - earlier.get(path, 0)
                found.append(Holding(path, type_name(value), size, grown, objects))
    return tuple(sorted(found, key=lambda holding: -holding.bytes))
