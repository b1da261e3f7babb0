"""One pass over a loader at the pace of a slow training step. Runs in the trainer."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from ..model.errors import UsageError
from ..model.events import Note, PassDone, Phase, SamplerCost, SharedOffsets, ShmFull, ShmUse
from ..shm.emulated import semaphore_bytes
from . import descriptors, internals, memory, probe, structure
from .graph import is_tensor, walk
from .sharing import NO_SPACE
from .variant import Variant

#: Adding up the container's memory may take at most one part in this many of the time.
_MEMORY_SHARE = 4


class Pacer:
    """Watches the passes of all of a trainer's loaders."""

    def __init__(self, container: memory.Container) -> None:
        self.probe = probe.current()
        self.delivered = 0
        self.container = container
        self.current: Pass | None = None
        internals.around_next_index(self._next_index)
        internals.around_reraise(self._reraise)

    def _reraise(self, real: Callable[..., Any], wrapper: Any) -> Any:
        if not self.probe.in_worker:
            self.probe.emit(Note("reraised"))
        return real(wrapper)

    def _next_index(self, real: Callable[..., Any], iterator: Any) -> Any:
        this = self.probe
        if this is not probe.current() or this.slot.phase != Phase.LOOP or not self.current:
            return real(iterator)
        measure = this.plan.memory_limit and not self.current.drawn
        self.current.drawn = True
        before = memory.read(os.getpid()).heap if measure else 0
        this.slot.enter(Phase.SAMPLER)
        try:
            request = real(iterator)
            if measure:
                self._report_sampler(self.current.variant, memory.read(os.getpid()).heap - before)
            return request
        except StopIteration:
            raise
        except BaseException as error:
            this.report(Phase.SAMPLER, error)
            raise
        finally:
            this.slot.enter(Phase.LOOP)

    def _report_sampler(self, variant: Variant, grown: int) -> None:
        length = None
        with contextlib.suppress(Exception):
            drawn_from = variant.sampler is variant.loader.sampler
            length = len(variant.sampler if drawn_from else variant.loader.dataset)
        self.probe.emit(SamplerCost(type(variant.sampler).__name__, length, grown))


class Pass:
    """Iterates a loader. The caller calls `hold` while it still has each batch."""

    def __init__(self, pacer: Pacer, variant: Variant, epoch: int) -> None:
        self._pacer, self._probe, self.variant = pacer, pacer.probe, variant
        self.epoch, self.batches, self.drawn = epoch, 0, False
        self.iterator: Any = None
        self._first_at = self._last_at = self._measure_after = 0.0
        self._pinned = 0
        self._offsets: dict[str, int] = {}

    def _take_over(self) -> None:
        slot = self._probe.slot
        self._pacer.current = self
        self._probe.roots = {**self.variant.roots, "loader": self.variant.loader}
        slot.loader, slot.epoch = self.variant.info.number, self.epoch
        slot.enter(Phase.LOOP)

    def start(self, iterate: Callable[[], Any]) -> None:
        self._take_over()
        if crew := self.variant.crew:
            crew.epoch = self.epoch
            crew.forget_finished()
            if self._probe.plan.record and self._probe.plan.cell.start == "fork":
                self._offsets = descriptors.offsets(self.variant.roots)
        self.iterator = iterate()

    def next(self) -> Any:
        if self._pacer.current is not self:
            self._probe.emit(Note("current", self.variant.info.number))
        self._take_over()
        batch = next(self.iterator)
        self._last_at = time.monotonic()
        if not self.batches:
            self._first_at = self._last_at
            self._check_workers()
        self.batches += 1
        self._pacer.delivered += 1
        self._probe.emit(Note("delivered", self._pacer.delivered))
        if self.variant.info.pin_memory and self._probe.plan.memory_limit:
            self._pinned = max(self._pinned, structure.nbytes(batch))
        self._probe.slot.warmed = True
        self._probe.slot.enter(Phase.CALLBACK)
        return batch

    def _check_workers(self) -> None:
        crew, info = self.variant.crew, self.variant.info
        if crew and crew.started < info.workers:
            raise UsageError(
                f"{info.name} started {crew.started} of the {info.workers} workers asked for, so "
                "it cannot be varied: check its dataset, or a plain DataLoader over it"
            )

    def hold(self) -> None:
        """The slow step: lets every worker fill its prefetch, then reads the meters.

        With no limit to check, only the first batch waits, so that workers run side by side.
        """
        this, crew = self._probe, self.variant.crew
        plan = this.plan
        waits = plan.paced or (self.batches == 1 and plan.backend is not None and not plan.timed)
        if waits and crew:
            this.slot.enter(Phase.LOOP)
            crew.wait_until_full()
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
        this = self._probe
        pickled = self.variant.crew and this.plan.cell.start != "fork"
        roots = self.variant.roots
        held = [
            (path, value)
            for path, value in walk(roots)
            if is_tensor(value)
            and (value.is_shared() or (pickled and this.plan.backend != "tmpfs"))
        ]
        tensors = structure.tensors_among(held)
        base = structure.shared_bytes(tensors) + semaphore_bytes(self.variant.info.workers)
        this.emit(ShmUse(time.time(), 0, base, tensors, repeatable=False))

    def _check_memory(self, shared: int) -> None:
        began, this, info = time.monotonic(), self._probe, self.variant.info
        real_pinning = self.variant.loader.pin_memory
        # Pinned batches that are real are in the trainer's heap already.
        pinned = 0 if real_pinning else self._pinned * info.in_flight
        total = self._pacer.container.total(this.channel, info.inherited_bytes, shared, pinned)
        this.emit(total)
        while total.total > (this.plan.memory_limit or 0):
            time.sleep(1)  # until the supervisor has asked who holds it, and ended the run
        if self.batches > info.in_flight and self.batches != (info.length or 0) - 1:
            self._measure_after = began + _MEMORY_SHARE * (time.monotonic() - began)

    def end(self, cut_short: bool) -> None:
        this = self._probe
        self._take_over()
        now = descriptors.offsets(self.variant.roots) if self._offsets else {}
        if moved := [path for path, at in self._offsets.items() if now.get(path, at) != at]:
            this.emit(SharedOffsets(tuple(moved)))
        seconds = self._last_at - self._first_at
        this.emit(PassDone(self.variant.info.number, self.epoch, self.batches, cut_short, seconds))
        self.iterator = None
        this.slot.enter(Phase.CALLBACK)
