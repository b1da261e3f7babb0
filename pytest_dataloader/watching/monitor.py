"""Notices when a watched command's loading fails or stands still. It never ends a process.

`run.py` calls `look` a few times a second. A failure is concluded a moment after it is seen, so
its report comes after the command's own traceback. A group that is started again is watched anew.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks.ranks.scripts import uneven
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner import seats
from pytest_dataloader.runner.seat_watch import SeatWatch
from pytest_dataloader.watching.seat import WatchedSeat

#: A failure is reported when the command has ended, or after this long if it goes on.
_AFTER_FAILURE = 5.0
#: After a fault that leaves the loop waiting, this long with no progress is a hang.
_AFTER_FAULT = 10.0
#: A longer gap between two looks means that the whole job was suspended, which is no stall.
_SUSPENDED = 5.0
#: This many processes are remembered after their end.
_MOST_ENDED = 16
_OWN_CODE = (Phase.SOURCE, Phase.CALLBACK, Phase.DONE)


class WatchMonitor:
    def __init__(self, folder: str, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._seats: dict[int, WatchedSeat] = {}
        #: For each running group, by its first seat: its ticks, and since when they have stood.
        self._progress: dict[int, tuple[object, float]] = {}
        self._failed_at: float | None = None
        self._looked_at = time.monotonic()
        #: Of the processes that are no longer remembered.
        self._earlier_batches = self._earlier_trainers = 0

    @property
    def batches(self) -> int:
        return self._earlier_batches + sum(seat.batches for seat in self._seats.values())

    @property
    def trainers(self) -> int:
        """The processes that have begun to iterate a loader."""
        return self._earlier_trainers + sum(bool(s.trace.loaders) for s in self._seats.values())

    def close(self) -> None:
        for seat in self._seats.values():
            seat.channel.close()

    def look(self, has_ended: bool) -> Iterator[Trace]:
        """The trace of each failure or stall that is ready to be judged."""
        self._read()
        now = time.monotonic()
        before, self._looked_at = self._looked_at, now
        if now - before > _SUSPENDED:
            self._progress = {
                key: (ticks, since + now - before) for key, (ticks, since) in self._progress.items()
            }
        if has_ended:
            for seat in self._seats.values():
                seat.wait_for_code()
        if any(seat.has_failed for seat in self._unreported()):
            self._failed_at = self._failed_at or now
            if has_ended or now > self._failed_at + _AFTER_FAILURE:
                self._failed_at = None
                yield from self._failures()
        elif not has_ended:
            yield from self._stalls(now)
            self._forget_the_oldest()

    def busiest(self) -> Trace | None:
        """For the report of a run in which nothing failed."""
        trainers = [seat for seat in self._seats.values() if seat.member.trains]
        if not trainers:
            return None
        chosen = seats.busiest(trainers)
        return seats.trace_of(chosen, self._group_of(chosen))

    def _read(self) -> None:
        for number in descendants.seats_in(self._folder)[1:]:
            if number not in self._seats:
                with contextlib.suppress(OSError):
                    trace = Trace(self._plan, trainer="fresh")
                    self._seats[number] = WatchedSeat(Channel(self._folder, number), trace)
        for seat in self._seats.values():
            if not seat.is_settled:
                seat.read()

    def _unreported(self) -> list[WatchedSeat]:
        return [s for s in self._seats.values() if s.member.trains and not s.is_reported]

    def _group_of(self, chosen: SeatWatch) -> list[WatchedSeat]:
        """The ranks that have lived at the same time as this one."""

        def overlaps(seat: WatchedSeat) -> bool:
            ends = [each.died_at for each in (seat, chosen) if each.died_at]
            return all(max(seat.member.since, chosen.member.since) < end for end in ends)

        alike = [
            s for s in self._seats.values() if s.is_rank and s.member.size == chosen.member.size
        ]
        group = [seat for seat in alike if chosen.is_rank and overlaps(seat)]
        return group or [seat for seat in self._seats.values() if seat is chosen]

    def _failures(self) -> Iterator[Trace]:
        while failed := [seat for seat in self._unreported() if seat.has_failed]:
            group = self._group_of(failed[0])
            for seat in group:
                seat.is_reported = True
                seat.conclude()
            yield seats.trace_of(seats.culprit(group) or failed[0], group)

    def _stalls(self, now: float) -> Iterator[Trace]:
        running = [seat for seat in self._unreported() if not seat.has_ended]
        groups = {g[0].channel.rank: g for g in map(self._group_of, running)}
        self._progress = {key: self._progress.get(key, (None, now)) for key in groups}
        for key, group in groups.items():
            slots = [slot for seat in group for slot in seat.channel.active().values()]
            ticks = [(slot.pid, slot.ticks) for slot in slots]
            before, since = self._progress[key]
            if ticks != before:
                self._progress[key] = ticks, now
            elif now - since > self._patience(group):
                # One stall is reported once.
                self._progress[key] = ticks, float("inf")
                yield from self._stall_of(group, now - since)

    def _patience(self, group: list[WatchedSeat]) -> float:
        stall = self._plan.settings.stall
        is_doomed = any(seat.has_fault and _is_loading(seat) for seat in group)
        return min(stall, _AFTER_FAULT) if is_doomed else stall

    def _stall_of(self, group: list[WatchedSeat], seconds: float) -> Iterator[Trace]:
        running = [seat for seat in group if not seat.has_ended]
        if not any(map(_is_loading, running)):
            # The command's own code may take as long as it likes, unless a rank has run out.
            trace = replace(seats.trace_of(running[0], group), stalled_for=seconds)
            if uneven.ran_out(trace):
                yield trace
            return
        for seat in running:
            seat.note_dead_workers()
            seat.trace.stalled_for = seconds
            seat.conclude()
        yield seats.trace_of(seats.culprit(running) or running[0], group)
        for seat in running:
            seat.go_on()

    def _forget_the_oldest(self) -> None:
        ended = sorted((s.died_at or 0, n) for n, s in self._seats.items() if s.is_settled)
        for _, number in ended[:-_MOST_ENDED]:
            seat = self._seats.pop(number)
            self._earlier_batches += seat.batches
            self._earlier_trainers += bool(seat.trace.loaders)
            seat.channel.close()
            descendants.remove_seat(self._folder, number)


def _is_loading(seat: WatchedSeat) -> bool:
    return seat.channel.slot(TRAINER).phase not in _OWN_CODE
