"""The trainer's readings: of shared memory and the container at each step, and of the sampler."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps import cuda
from pytest_dataloader.child.taps.reporter import Reporter, current_reporter
from pytest_dataloader.child.taps.sharing import NO_SPACE
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.objects import structure
from pytest_dataloader.objects.graph import is_tensor, walk
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.progress import LoaderInfo, Phase
from pytest_dataloader.protocol.usage import SamplerCost, ShmFull, ShmUse
from pytest_dataloader.system import memory
from pytest_dataloader.system.shm.emulated import semaphore_bytes

#: Adding up the container's memory may take at most one part in this many of the time.
_MEMORY_SHARE = 4
#: Only a sampler that takes this many bytes is asked for its length, which runs the user's code.
_COSTLY_SAMPLER = 2**24


class ShmMeter:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._plan = reporter, reporter.plan
        self._meter = reporter.sharing.meter
        self._before_loading: int | None = None

    @property
    def has_base(self) -> bool:
        return self._before_loading is not None

    def note_use_before_loading(self) -> None:
        """Each rank takes an equal part of it as its own."""
        used = self._meter.used() if self._plan.paced else None
        self._before_loading = (used or 0) // self._reporter.channel.ranks

    def report_base(self, cell_loader: CellLoader) -> None:
        """Tells what is in use besides batches: semaphores, and the dataset's own tensors."""
        if not self._plan.backend:
            return
        info = cell_loader.info
        # Sending a tensor to a worker shares it, but only on a real mount does the tensor show it.
        all_are_sent = info.workers and info.start != "fork" and self._plan.backend != "tmpfs"
        shared = [
            (path, value)
            for path, value in walk(cell_loader.roots)
            if is_tensor(value) and (all_are_sent or value.is_shared())
        ]
        tensors = structure.tensors_among(shared)
        base = max(structure.shared_bytes(tensors), self._before_loading or 0)
        base += semaphore_bytes(info.workers)
        self._reporter.emit(ShmUse(time.time(), 0, base, tensors, repeatable=False))

    def report_use(self, prefetch_is_full: bool) -> int:
        """Returns the bytes in use, or 0 if they were not read."""
        # The emulated meter is too slow to read for the plot alone.
        if not prefetch_is_full and self._plan.backend != "tmpfs":
            return 0
        used = self._meter.used()
        if used is None:
            return 0
        self._reporter.emit(ShmUse(time.time(), used, repeatable=prefetch_is_full))
        limit = self._plan.shm_limit
        if limit and used > limit:
            self._reporter.emit(ShmFull(0, used, NO_SPACE))
        return used


class MemoryMeter:
    """Does nothing without a `memory` limit."""

    def __init__(self, reporter: Reporter, container: Container) -> None:
        self._reporter, self._container = reporter, container
        self._limit = reporter.plan.memory_limit
        #: Pinned bytes by loader. They are no part of the heap, and torch keeps them for reuse.
        self._pinned: Counter[object] = Counter()
        self._next_reading_at = 0.0

    def note_batch(self, info: LoaderInfo, batch: Any) -> None:
        # Simulated pinning makes plain copies, which the trainer's own memory already shows.
        if self._limit and info.pin_memory and not cuda.is_simulated():
            # A loader that one line builds again reuses the blocks of the last.
            owner = info.built_at or info.number
            in_flight = structure.pinned_bytes(batch) * info.in_flight
            self._pinned[owner] = max(self._pinned[owner], in_flight)

    def report_total(self, info: LoaderInfo, batches: int, shared: int) -> None:
        began = time.monotonic()
        is_filling = batches <= info.in_flight + 1
        if not self._limit or (began < self._next_reading_at and not is_filling):
            return
        channel, pinned = self._reporter.channel, self._pinned.total()
        total = self._container.total(channel, info.inherited_bytes, shared, pinned)
        self._reporter.emit(total)
        while total.total > self._limit:
            # The supervisor asks each process what it holds, and then ends the run.
            time.sleep(1)
        # The last batch is always read, since a leak is largest there.
        if batches + 1 != info.length:
            self._next_reading_at = began + _MEMORY_SHARE * (time.monotonic() - began)


def draw_request(next_request: Callable[[], Any], cell_loader: CellLoader, is_first: bool) -> Any:
    reporter = current_reporter()
    # A shuffling sampler builds its whole list of indices at the first draw.
    measures = is_first and reporter.plan.memory_limit
    heap_before = _heap() if measures else 0
    reporter.slot.enter(Phase.SAMPLER)
    try:
        request = next_request()
        if measures:
            reporter.emit(_cost(cell_loader, _heap() - heap_before))
        return request
    except StopIteration:
        raise
    except BaseException as error:
        reporter.report(Phase.SAMPLER, error)
        raise
    finally:
        reporter.slot.enter(Phase.LOOP)


def _heap() -> int:
    return memory.read(os.getpid()).heap


def _cost(cell_loader: CellLoader, grown: int) -> SamplerCost:
    sampler, loader = cell_loader.sampler, cell_loader.loader
    indices = None
    if grown >= _COSTLY_SAMPLER:
        with contextlib.suppress(Exception):
            # A batch sampler's own length counts batches.
            indices = len(sampler if sampler is loader.sampler else loader.dataset)
    return SamplerCost(type(sampler).__name__, indices, grown)
