"""Passes over a loader at the pace of a slow training step. Runs in the trainer.

The loop, or a script's stand-in iterator, calls `start`, then `next` and `hold` for each batch,
then `end`. `hold` waits until every worker has filled its prefetch, and only then reads the
meters. That is what makes the peak the same in every run.
"""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import group, meters
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.children import leftovers, workers
from pytest_dataloader.child.trainer.meters import MemoryMeter, ShmMeter
from pytest_dataloader.child.trainer.quiet import QuietStep
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import open_files
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.faults import Reraised
from pytest_dataloader.protocol.progress import (
    PassDone,
    Phase,
    Received,
    StoppedPacing,
    Turned,
    host_of,
)
from pytest_dataloader.protocol.samples import SharedOffsets

#: With no limit to check, a worker that makes no progress is waited for no longer than this.
_SHORT_PATIENCE = 2.0


class Pacer:
    """What the passes of all of a trainer's loaders share."""

    def __init__(self, container: Container) -> None:
        self.reporter = current_reporter()
        self.shm = ShmMeter(self.reporter)
        self.memory = MemoryMeter(self.reporter, container)
        self.current: PacedPass | None = None
        #: The passes that have begun, and have neither ended nor been dropped.
        self.open_passes: list[PacedPass] = []
        self._has_given_up = False
        torch_internals.around_next_index(self._next_index)
        torch_internals.around_reraise(self._reraise)

    @changes.condition(
        "The verdict is that of a slow step, in a loop that holds `held` batches.",
        test="workers_that_wait_for_the_loop",
        blind_spot="Workers that stand still are not waited for, and a caveat says that the peak "
        "is estimated.",
    )
    def wait_for_prefetch(self) -> None:
        """A worker may itself be waiting for the loop, so this gives up, once and for all."""
        plan = self.reporter.plan
        patience = plan.settings.stall / 2
        if not plan.paced:
            patience = min(patience, _SHORT_PATIENCE)
        self.wait(lambda: workers.wait_until_full(patience))

    def wait_for_ranks(self) -> None:
        """Only under a limit, which the ranks share and so must meet at their fullest together."""
        plan, channel = self.reporter.plan, self.reporter.channel
        if plan.paced and channel.others:
            self.wait(lambda: group.keep_step(channel, plan.settings.stall / 2))

    def wait(self, wait: Callable[[], bool]) -> None:
        """`wait` returns False if it gave up, and nothing is waited for after that."""
        if self._has_given_up:
            return
        slot = self.reporter.slot
        slot.enter(Phase.LOOP)
        self._has_given_up = not wait()
        slot.enter(Phase.CALLBACK)
        if self._has_given_up:
            self.reporter.emit(StoppedPacing())

    def phase_of(self, error: BaseException) -> Phase:
        """`iter(sampler)` raises before any index is drawn, so only its frames tell of it."""
        loader = self.current.cell_loader.loader if self.current else None
        if loader is not None:
            samplers = {id(loader.sampler), id(loader.batch_sampler)} - {id(None)}
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if id(frame.f_locals.get("self")) in samplers:
                    return Phase.SAMPLER
        return Phase(self.reporter.slot.phase)

    def _reraise(self, real: Callable[..., Any], wrapper: Any) -> Any:
        if not self.reporter.in_worker:
            self.reporter.emit(Reraised())
        return real(wrapper)

    def _next_index(self, real: Callable[..., Any], iterator: Any) -> Any:
        in_trainer = self.reporter is current_reporter()
        if not (in_trainer and self.current and self.reporter.slot.phase == Phase.LOOP):
            return real(iterator)
        is_first, self.current.has_drawn = not self.current.has_drawn, True
        return meters.draw_request(lambda: real(iterator), self.current.cell_loader, is_first)


class PacedPass:
    """One iteration over a loader. The caller calls `hold` while it still has its batches."""

    def __init__(self, pacer: Pacer, cell_loader: CellLoader, epoch: int) -> None:
        self._pacer, self._reporter = pacer, pacer.reporter
        self.cell_loader, self.loader = cell_loader, cell_loader.loader
        self._epoch = epoch
        self.batches = 0
        self.has_drawn = False
        self._first_at = self._last_at = 0.0
        #: The position of each open file, before the workers were forked.
        self._offsets: dict[str, int] = {}
        self._quiet_step = QuietStep(self._reporter.slot, self._reporter.plan.shm_limit or 0)
        #: It has neither ended nor been dropped.
        self.is_open = True

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def stage(self) -> int:
        return self.cell_loader.info.stage

    def _wait_for_ranks(self) -> None:
        self._pacer.wait_for_ranks()

    def _roots(self) -> dict[str, Any]:
        return {**self.cell_loader.roots, "loader": self.loader}

    def _become_current(self) -> None:
        slot = self._reporter.slot
        self._pacer.current = self
        self._reporter.roots = self._roots()
        slot.loader, slot.epoch = self.cell_loader.info.number, self._epoch
        slot.enter(Phase.LOOP)

    def start(self, iterate: Callable[[], Any]) -> Any:
        if not self._pacer.shm.has_base:
            # The reading is the whole mount's, so no rank may have begun to load.
            self._wait_for_ranks()
            self._pacer.shm.note_use_before_loading()
            self._wait_for_ranks()
        if not self._epoch:
            self._reporter.note_holdings(self._roots())
        self._become_current()
        self.cell_loader.begin_epoch(self._epoch)
        info = self.cell_loader.info
        if self._reporter.plan.record and info.start == "fork":
            self._offsets = open_files.offsets(self.cell_loader.roots)
        self._reporter.emit(info)
        self._pacer.open_passes.append(self)
        iterator = iterate()
        self._reporter.slot.enter(Phase.CALLBACK)
        return iterator

    def next(self, iterator: Any) -> Any:
        return self.take(lambda: next(iterator))

    def take(self, next_batch: Callable[[], Any]) -> Any:
        reporter, info = self._reporter, self.cell_loader.info
        if self._pacer.current is not self:
            reporter.emit(Turned(info.number))
        self._become_current()
        batch = next_batch()
        self._last_at = time.monotonic()
        if not self.batches:
            self._first_at = self._last_at
            self._check_workers()
            self.cell_loader.note_first_batch(self._epoch)
        self.batches += 1
        reporter.emit(Received(info.number))
        self._pacer.memory.note_batch(info, batch)
        reporter.slot.warmed = True
        reporter.slot.enter(Phase.CALLBACK)
        return batch

    def _check_workers(self) -> None:
        own, info = self.cell_loader.group, self.cell_loader.info
        if not own or own.started >= info.workers:
            return
        shortfall = f"{info.name} started {own.started} of the {info.workers} workers asked for"
        if not self._reporter.setup.in_script:
            raise UsageError(
                f"{shortfall}, so it cannot be varied: check its dataset, or a plain DataLoader "
                "over it"
            )
        self._reporter.caveat(shortfall)

    def _should_wait(self) -> bool:
        """With no limit to check, only the first batches wait, so that workers run side by side."""
        plan = self._reporter.plan
        if plan.paced:
            return True
        if plan.backend is None or not plan.program.fills_prefetch:
            return False
        return self.batches <= max(2, plan.settings.held)

    def hold(self) -> None:
        """The slow step: lets every worker fill its prefetch, then reads the meters."""
        waits = self._should_wait()
        if waits:
            self._pacer.wait_for_prefetch()
            if self.cell_loader.info.foreign and self.cell_loader.info.start:
                self._quiet_step.hold(self.batches)
            self._wait_for_ranks()
        if self.batches == 1:
            self._pacer.shm.report_base(self.cell_loader)
        shared = self._pacer.shm.report_use(prefetch_is_full=waits)
        self._pacer.memory.report_total(self.cell_loader.info, self.batches, shared)

    def leave(self, cut_short: bool) -> None:
        """Is called just before the loop lets go of its iterator."""
        self._end_epoch()
        number = self.cell_loader.info.number
        for other in list(self._pacer.open_passes) if cut_short else ():
            if host_of(other.cell_loader.info.number) == number:
                other.end(cut_short=True)
                self._reporter.emit(Turned(number))

    def _end_epoch(self) -> None:
        if self.cell_loader.group:
            self.cell_loader.group.end_epoch()

    def end(self, cut_short: bool) -> None:
        self._end_epoch()
        self._become_current()
        self.report_moved_files()
        self._report_done(cut_short)
        workers.report_bad_exits()
        leftovers.report()
        self._let_go()
        self._reporter.slot.enter(Phase.CALLBACK)

    def _report_done(self, cut_short: bool, dropped: bool = False) -> None:
        number, seconds = self.cell_loader.info.number, self._last_at - self._first_at
        done = PassDone(number, self._epoch, self.batches, cut_short, seconds, dropped)
        self._reporter.emit(done)

    def report_moved_files(self) -> None:
        """Only the workers read, so a position that moved here is one that they share."""
        if self._offsets:
            now = open_files.offsets(self.cell_loader.roots)
            moved = [path for path, at in self._offsets.items() if now.get(path, at) != at]
            if moved:
                self._reporter.emit(SharedOffsets(tuple(moved)))

    def drop(self) -> None:
        """For a pass that its caller has left before the end."""
        if self._reporter.is_of_this_process:
            self._end_epoch()
        if self.batches and self._reporter is current_reporter():
            self._report_done(cut_short=False, dropped=True)
        self._let_go()

    def _let_go(self) -> None:
        """The loader must live no longer than in training."""
        self.is_open = False
        if self in self._pacer.open_passes:
            self._pacer.open_passes.remove(self)
        if self._pacer.current is self:
            self._reporter.roots.pop("loader", None)
        self.loader = None
