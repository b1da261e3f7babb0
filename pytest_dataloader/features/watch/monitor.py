"""Notices when a watched command's loading fails or stands still. It never ends a process.

`run.py` calls `look` a few times a second. A failure is concluded a moment after it is seen, so
its report comes after the command's own traceback. A group that is started again is watched anew.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.script import ranks
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.faults import DiedLeaving, Failure, Reraised
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Exited, LoaderInfo, PassDone, Phase, Received
from pytest_dataloader.protocol.stalls import Progress
from pytest_dataloader.protocol.usage import ShmFull
from pytest_dataloader.runner import groups
from pytest_dataloader.runner.trainers import TrainerWatch

#: A failure is reported when the command has ended, or after this long if it goes on.
_AFTER_FAILURE = 5.0
#: After a fault that leaves the loop waiting, this long with no progress is a hang.
_AFTER_FAULT = 10.0
#: A longer gap between two looks means that the whole job was suspended, which is no stall.
_SUSPENDED = 5.0
#: This many processes are remembered after their end.
_MOST_ENDED = 16
_OWN_CODE = (Phase.SOURCE, Phase.CALLBACK, Phase.DONE)
#: Of the passes, the loaders and the faults, only this many of the last are kept.
_KEPT = 32


class WatchMonitor:
    def __init__(self, folder: str, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._processes: dict[int, WatchedProcess] = {}
        #: For each running group, by its first process.
        self._progress: dict[int, Progress] = {}
        self._failed_at: float | None = None
        self._looked_at = time.monotonic()
        #: Of the processes that are no longer remembered.
        self._earlier_batches = self._earlier_trainers = 0

    @property
    def batches(self) -> int:
        return self._earlier_batches + sum(process.batches for process in self._processes.values())

    @property
    def trainers(self) -> int:
        """The processes that have begun to iterate a loader."""
        return self._earlier_trainers + sum(bool(s.trace.loaders) for s in self._processes.values())

    def close(self) -> None:
        for process in self._processes.values():
            process.channel.close()

    def look(self, has_ended: bool) -> Iterator[Trace]:
        """The trace of each failure or stall that is ready to be judged."""
        self._read()
        now = time.monotonic()
        before, self._looked_at = self._looked_at, now
        if now - before > _SUSPENDED:
            for progress in self._progress.values():
                progress.restart(progress.progressed_at + now - before)
        if has_ended:
            for process in self._processes.values():
                process.wait_for_code()
        if any(process.has_failed for process in self._unreported()):
            self._failed_at = self._failed_at or now
            if has_ended or now > self._failed_at + _AFTER_FAILURE:
                self._failed_at = None
                yield from self._failures()
        elif not has_ended:
            yield from self._stalls(now)
            self._forget_the_oldest()

    def busiest(self) -> Trace | None:
        """For the report of a run in which nothing failed."""
        trainers = [process for process in self._processes.values() if process.member.trains]
        if not trainers:
            return None
        chosen = groups.busiest(trainers)
        return groups.trace_of(chosen, self._group_of(chosen))

    def _read(self) -> None:
        for number in descendants.registered_in(self._folder)[1:]:
            if number not in self._processes:
                channel = descendants.WatchedChannel(self._folder, number)
                self._processes[number] = WatchedProcess(
                    channel, Trace(self._plan, trainer="fresh")
                )
        for process in self._processes.values():
            if not process.is_settled:
                process.read()

    def _unreported(self) -> list[WatchedProcess]:
        return [s for s in self._processes.values() if s.member.trains and not s.is_reported]

    def _group_of(self, chosen: TrainerWatch) -> list[WatchedProcess]:
        """The ranks that have lived at the same time as this one."""

        def overlaps(process: WatchedProcess) -> bool:
            ends = [each.died_at for each in (process, chosen) if each.died_at]
            return all(max(process.member.since, chosen.member.since) < end for end in ends)

        alike = [
            s for s in self._processes.values() if s.is_rank and s.member.size == chosen.member.size
        ]
        group = [process for process in alike if chosen.is_rank and overlaps(process)]
        return group or [process for process in self._processes.values() if process is chosen]

    def _failures(self) -> Iterator[Trace]:
        while failed := [process for process in self._unreported() if process.has_failed]:
            group = self._group_of(failed[0])
            for process in group:
                process.is_reported = True
                process.conclude()
            yield groups.trace_of(groups.culprit(group) or failed[0], group)

    def _stalls(self, now: float) -> Iterator[Trace]:
        running = [process for process in self._unreported() if not process.has_ended]
        by_first = {g[0].channel.rank: g for g in map(self._group_of, running)}
        self._progress = {key: self._progress.get(key) or Progress() for key in by_first}
        for key, group in by_first.items():
            slots = [slot for process in group for slot in process.channel.active().values()]
            idle = self._progress[key].idle_seconds(slots, now)
            if idle > self._patience(group):
                # One stall is reported once, so the clock stands until there is progress.
                self._progress[key].restart(math.inf)
                yield from self._stall_of(group, idle)

    def _patience(self, group: list[WatchedProcess]) -> float:
        stall = self._plan.settings.stall
        is_doomed = any(process.has_fault and _is_loading(process) for process in group)
        return min(stall, _AFTER_FAULT) if is_doomed else stall

    def _stall_of(self, group: list[WatchedProcess], seconds: float) -> Iterator[Trace]:
        running = [process for process in group if not process.has_ended]
        if not any(map(_is_loading, running)):
            # The command's own code may take as long as it likes, unless a rank has run out.
            trace = replace(groups.trace_of(running[0], group), stalled_for=seconds)
            if ranks.ran_out(trace):
                yield trace
            return
        for process in running:
            process.note_dead_workers()
            process.trace.stalled_for = seconds
            process.conclude()
        yield groups.trace_of(groups.culprit(running) or running[0], group)
        for process in running:
            process.go_on()

    def _forget_the_oldest(self) -> None:
        ended = sorted((s.died_at or 0, n) for n, s in self._processes.items() if s.is_settled)
        for _, number in ended[:-_MOST_ENDED]:
            process = self._processes.pop(number)
            self._earlier_batches += process.batches
            self._earlier_trainers += bool(process.trace.loaders)
            process.channel.close()
            descendants.unregister(self._folder, number)


def _is_loading(process: WatchedProcess) -> bool:
    return process.channel.slot(TRAINER).phase not in _OWN_CODE


# Reads one trainer of a command that may run for days, in space that does not grow.
#
# A command may also catch an error and go on. So a fault is forgotten once the loop is past it, and
# cannot be taken for the cause of a later failure.


class WatchedProcess(TrainerWatch):
    def __init__(self, channel: Channel, trace: Trace) -> None:
        super().__init__(channel, trace)
        #: Since its start. The trace counts only the passes that it still has.
        self.batches = 0
        #: It has been part of a failure that was reported.
        self.is_reported = False
        self._given: Counter[int] = Counter()
        #: The loaders whose pass has ended or has raised, since the last batch.
        self._left: set[int] = set()
        #: Each fault, with its loader and the batches that this had given.
        self._faults: list[tuple[Failure | ShmFull | Exited, int, int]] = []

    def read(self) -> None:
        super().read()
        self.channel.forget_received()
        self._trim()

    def _take(self, event: object) -> None:
        trace = self.trace
        match event:
            case Failure() | ShmFull() | Exited():
                self._note_fault(event)
            case LoaderInfo():
                # A new pass has new workers, or has dropped what the old ones had prefetched.
                self._forget(lambda loader, given: loader == event.number)
            case Received():
                self.batches += 1
                self._given[event.loader] += 1
                trace.reraised = 0
                trace.events.pop(DiedLeaving, None)
                left, self._left = self._left - {event.loader}, set()
                self._forget(lambda loader, given: loader in left or self._is_past(loader, given))
            case PassDone():
                self._left.add(event.loader)
            case Reraised():
                self._left.add(trace.current)
        super()._take(event)

    def _note_fault(self, event: Failure | ShmFull | Exited) -> None:
        loader = event.place.loader if isinstance(event, Failure) else self.trace.current
        if isinstance(event, Failure) and event.place.worker < 0:
            self._left.add(loader)
        if isinstance(event, Failure) and event.phase == Phase.START:
            # What could not be pickled is told later, and only if the job has ended of it.
            for earlier in [each for each in self.trace.failures if each.phase == Phase.START]:
                self._drop(earlier)
        self._faults.append((event, loader, self._given[loader]))
        if len(self._faults) > _KEPT:
            self._drop(self._faults.pop(0)[0])

    def _is_past(self, loader: int, given: int) -> bool:
        """A worker may meet a fault as many batches before the loop does as are prefetched."""
        info = self.trace.loaders.get(loader)
        return not info or self._given[loader] > given + info.prefetched

    def _forget(self, is_over: Callable[[int, int], bool]) -> None:
        for fault in [each for each in self._faults if is_over(*each[1:])]:
            self._faults.remove(fault)
            self._drop(fault[0])

    def _drop(self, event: Failure | ShmFull | Exited) -> None:
        trace = self.trace
        trace.failures = [each for each in trace.failures if each is not event]
        trace.shm_full = [each for each in trace.shm_full if each is not event]
        if isinstance(event, Exited) and event.slot != TRAINER:
            self._codes.pop(event.slot, None)
            if (slot := self.channel.slot(event.slot)).pid == event.pid:
                slot.dismissed = True

    def _trim(self) -> None:
        trace = self.trace
        for done in trace.passes[:-_KEPT]:
            trace.batches_from[done.loader] -= done.batches
        growing: list[list[Any]] = [trace.passes, trace.caveats, *trace.events.values()]
        for events in growing:
            del events[:-_KEPT]
        if len(trace.loaders) > _KEPT:
            # The first loaders may be the ones that last, as when only validation is built anew.
            in_use = {
                trace.current,
                *(batch.place.loader for batch in list(trace.batches)[-_KEPT:]),
            }
            for number in sorted(trace.loaders)[_KEPT // 2 : -_KEPT // 2]:
                if number not in in_use:
                    del trace.loaders[number], trace.batches_from[number], self._given[number]

    def go_on(self) -> None:
        """After a stall has been reported. It may yet end."""
        self.trace.stalled_for, self.trace.stuck, self.trace.crashed = None, [], []

    def _signal(self, slots: dict[int, Slot], number: int) -> None:
        """A worker that is still starting may have no handler yet, and the signal would kill it."""
        ready = {n: s for n, s in slots.items() if s.phase != Phase.BOOT and n not in self._codes}
        super()._signal(ready, number)

    def _ask_for_hidden_errors(self, slots: object, deadline: object) -> None:
        """That would trace the user's code, in a run that may go on."""
