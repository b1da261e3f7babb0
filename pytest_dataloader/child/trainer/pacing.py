"""One pass over a loader at the pace of a slow training step. Runs in the trainer."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.taps.sharing import NO_SPACE
from pytest_dataloader.child.trainer import workers
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import open_files, structure
from pytest_dataloader.objects.graph import is_tensor, walk
from pytest_dataloader.protocol import container
from pytest_dataloader.protocol.batches import ShmFull, ShmUse
from pytest_dataloader.protocol.progress import Note, PassDone, Phase
from pytest_dataloader.protocol.samples import SharedOffsets
from pytest_dataloader.protocol.usage import SamplerCost
from pytest_dataloader.system import memory
from pytest_dataloader.system.shm.emulated import semaphore_bytes

#: Adding up the container's memory may take at most one part in this many of the time.
_MEMORY_SHARE = 4
#: With no limit to check, a worker that makes no progress is waited for no longer than this.
_SHORT_PATIENCE = 2.0
#: Only a sampler that takes this many bytes is asked for its length, which runs the user's code.
_COSTLY_SAMPLER = 2**24


class Pacer:
    """Watches the passes of all of a trainer's loaders."""

    def __init__(self, container: container.Container) -> None:
        self.reporter = current_reporter()
        self.container = container
        self.current: Pass | None = None
        #: The passes that have begun, and have neither ended nor been dropped.
        self.open: list[Pass] = []
        self.waits = True
        #: The shared memory that was in use before the first loader started.
        self.before_loading: int | None = None
        #: Bytes of pinned memory, by loader. One that a line builds again reuses the blocks.
        self.pinned: Counter[object] = Counter()
        self._cell_loaders: dict[int, CellLoader] = {}
        torch_internals.around_next_index(self._next_index)
        torch_internals.around_reraise(self._reraise)

    def prepare(self, loader: Any, number: int) -> None:
        """Sets up a script's loader. What its loop holds is measured, where that can be done."""
        cell_loader = self._cell_loaders[number] = CellLoader(loader, number, default_workers=0)
        held = 2 if self.reporter.plan.backend == "estimated" else 1
        cell_loader.info = replace(cell_loader.info, held=held, stage=number)

    def forget(self, number: int) -> None:
        self._cell_loaders.pop(number, None)

    def new_pass(self, loader: Any, number: int, epoch: int) -> Pass:
        cell_loader = self._cell_loaders[number]
        if self.open:
            cell_loader.info = replace(cell_loader.info, stage=self.open[0].cell_loader.info.stage)
        return Pass(self, cell_loader, epoch)

    def wait_for_prefetch(self) -> None:
        """A worker may itself be waiting for the loop, so this gives up, once and for all."""
        if not self.waits:
            return
        plan = self.reporter.plan
        patience = plan.settings.stall / 2
        self.reporter.slot.enter(Phase.LOOP)
        self.waits = workers.wait_until_full(
            patience if plan.paced else min(patience, _SHORT_PATIENCE)
        )
        self.reporter.slot.enter(Phase.CALLBACK)
        if not self.waits:
            self.reporter.emit(Note("stopped_pacing", True))

    def _reraise(self, real: Callable[..., Any], wrapper: Any) -> Any:
        if not self.reporter.in_worker:
            self.reporter.emit(Note("reraised"))
        return real(wrapper)

    def _next_index(self, real: Callable[..., Any], iterator: Any) -> Any:
        this = self.reporter
        if this is not current_reporter() or this.slot.phase != Phase.LOOP or not self.current:
            return real(iterator)
        measure = this.plan.memory_limit and not self.current.drawn
        self.current.drawn = True
        before = memory.read(os.getpid()).heap if measure else 0
        this.slot.enter(Phase.SAMPLER)
        try:
            request = real(iterator)
            if measure:
                self._report_sampler(
                    self.current.cell_loader, memory.read(os.getpid()).heap - before
                )
            return request
        except StopIteration:
            raise
        except BaseException as error:
            this.report(Phase.SAMPLER, error)
            raise
        finally:
            this.slot.enter(Phase.LOOP)

    def _report_sampler(self, cell_loader: CellLoader, grown: int) -> None:
        if grown < _COSTLY_SAMPLER:
            self.reporter.emit(SamplerCost(type(cell_loader.sampler).__name__, None, grown))
            return
        length = None
        with contextlib.suppress(Exception):
            drawn_from = cell_loader.sampler is cell_loader.loader.sampler
            length = len(cell_loader.sampler if drawn_from else cell_loader.loader.dataset)
        self.reporter.emit(SamplerCost(type(cell_loader.sampler).__name__, length, grown))


class Pass:
    """Iterates a loader. The caller calls `hold` while it still has each batch."""

    def __init__(self, pacer: Pacer, cell_loader: CellLoader, epoch: int) -> None:
        self._pacer, self._reporter, self.cell_loader = pacer, pacer.reporter, cell_loader
        self.epoch, self.batches, self.drawn = epoch, 0, False
        self.loader = cell_loader.loader
        self._first_at = self._last_at = self._measure_after = 0.0
        self._pinned = 0
        self._offsets: dict[str, int] = {}

    def _take_over(self) -> None:
        slot = self._reporter.slot
        self._pacer.current = self
        self._reporter.roots = {**self.cell_loader.roots, "loader": self.loader}
        slot.loader, slot.epoch = self.cell_loader.info.number, self.epoch
        slot.enter(Phase.LOOP)

    def start(self, iterate: Callable[[], Any]) -> Any:
        self._take_over()
        this, cell_loader = self._reporter, self.cell_loader
        if cell_loader.context:
            start = cell_loader.context.begin_epoch(self.epoch)
            cell_loader.info = replace(cell_loader.info, start=start)
            if this.plan.record and start == "fork":
                self._offsets = open_files.offsets(cell_loader.roots)
        this.emit(cell_loader.info)
        if this.plan.paced and self._pacer.before_loading is None:
            self._pacer.before_loading = this.sharing.meter.used() or 0
        self._pacer.open.append(self)
        iterator = iterate()
        this.slot.enter(Phase.CALLBACK)
        return iterator

    def next(self, iterator: Any) -> Any:
        this, info = self._reporter, self.cell_loader.info
        if self._pacer.current is not self:
            this.emit(Note("current", info.number))
        self._take_over()
        batch = next(iterator)
        self._last_at = time.monotonic()
        if not self.batches:
            self._first_at = self._last_at
            self._check_workers()
        self.batches += 1
        this.emit(Note("batch_from", info.number))
        if info.pin_memory and this.plan.memory_limit:
            self._pinned = max(self._pinned, structure.pinned_bytes(batch))
        this.slot.warmed = True
        this.slot.enter(Phase.CALLBACK)
        return batch

    def _check_workers(self) -> None:
        workers, info = self.cell_loader.context, self.cell_loader.info
        if not workers or workers.started >= info.workers:
            return
        shortfall = f"{info.name} started {workers.started} of the {info.workers} workers asked for"
        if not self._reporter.setup.in_script:
            raise UsageError(
                f"{shortfall}, so it cannot be varied: check its dataset, or a plain DataLoader "
                "over it"
            )
        self._reporter.caveat(shortfall)

    def hold(self) -> None:
        """The slow step: lets every worker fill its prefetch, then reads the meters.

        With no limit to check, only the first batches wait, so that workers run side by side.
        """
        this, plan = self._reporter, self._reporter.plan
        is_early = self.batches <= max(2, plan.settings.held)
        waits = plan.paced or (is_early and plan.backend is not None and not plan.timed)
        if waits:
            self._pacer.wait_for_prefetch()
        used = this.sharing.meter.used() if waits or plan.backend == "tmpfs" else None
        if self.batches == 1 and plan.backend:
            self._report_base()
        if used is not None:
            this.emit(ShmUse(time.time(), used, repeatable=waits))
            if plan.shm_limit and used > plan.shm_limit:
                this.emit(ShmFull(0, used, NO_SPACE))
        if plan.memory_limit and time.monotonic() >= self._measure_after:
            self._check_memory(used or 0)

    def _report_base(self) -> None:
        this = self._reporter
        pickled = self.cell_loader.context and self.cell_loader.info.start != "fork"
        roots = self.cell_loader.roots
        held = [
            (path, value)
            for path, value in walk(roots)
            if is_tensor(value)
            and (value.is_shared() or (pickled and this.plan.backend != "tmpfs"))
        ]
        tensors = structure.tensors_among(held)
        base = max(structure.shared_bytes(tensors), self._pacer.before_loading or 0)
        base += semaphore_bytes(self.cell_loader.info.workers)
        this.emit(ShmUse(time.time(), 0, base, tensors, repeatable=False))

    def _check_memory(self, shared: int) -> None:
        began, this, info = time.monotonic(), self._reporter, self.cell_loader.info
        # Pinned batches are no part of the heap, and torch keeps their blocks for reuse.
        pinned_by = self._pacer.pinned
        lines = info.built_at or info.number
        pinned_by[lines] = max(pinned_by[lines], self._pinned * info.in_flight)
        pinned = pinned_by.total()
        total = self._pacer.container.total(this.channel, info.inherited_bytes, shared, pinned)
        this.emit(total)
        while total.total > (this.plan.memory_limit or 0):
            time.sleep(1)  # until the supervisor has asked who holds it, and ended the run
        if self.batches > info.in_flight and self.batches != (info.length or 0) - 1:
            self._measure_after = began + _MEMORY_SHARE * (time.monotonic() - began)

    def end(self, cut_short: bool) -> None:
        this = self._reporter
        self._take_over()
        now = open_files.offsets(self.cell_loader.roots) if self._offsets else {}
        if moved := [path for path, at in self._offsets.items() if now.get(path, at) != at]:
            this.emit(SharedOffsets(tuple(moved)))
        seconds = self._last_at - self._first_at
        this.emit(
            PassDone(self.cell_loader.info.number, self.epoch, self.batches, cut_short, seconds)
        )
        workers.report_bad_exits()
        self.drop()
        this.slot.enter(Phase.CALLBACK)

    def drop(self) -> None:
        """Lets go of the loader, so that it lives no longer than in training."""
        if self in self._pacer.open:
            self._pacer.open.remove(self)
        if self._pacer.current is self:
            self._reporter.roots = dict(self.cell_loader.roots)
        self.loader = None
