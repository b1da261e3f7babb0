"""The monitor of a script's run, whose trainers are not known until they come.

While only the script's first process trains, this does just what `Monitor` does. With others, the
run is also over when we have stopped a trainer and its peers can only be waiting for it.
"""

from __future__ import annotations

import time
from dataclasses import replace

from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner import seats
from pytest_dataloader.runner.monitor import Monitor
from pytest_dataloader.runner.seat_watch import SeatWatch
from pytest_dataloader.runner.stalls import StallClock

#: The peer of a stopped rank is taken to wait for it after this long in the script's own code, or
#: after this long before its first loader.
_STEP_SECONDS, _START_SECONDS = 3.0, 15.0


class ScriptMonitor(Monitor):
    def __init__(
        self, channel: Channel, trace: Trace, container: Container, deadline: float | None
    ) -> None:
        self._channel, self._container, self._plan = channel, container, trace.plan
        self._first = SeatWatch(channel, trace)
        self._seats = [self._first]
        #: The first process, and those that train. A launcher comes last.
        self._trainers = [self._first]
        self._begin([self._first], [self._first], StallClock(trace, deadline, of_script=True))
        self._stayed_at: float | None = None

    def read(self) -> None:
        known = {seat.channel.rank for seat in self._seats}
        for channel in self._channel.others:
            if channel.rank not in known:
                trace = Trace(self._plan, trainer=self._first.trace.trainer)
                self._seats.append(SeatWatch(channel, trace))
        for seat in self._seats:
            seat.read()
        trainers = [seat for seat in self._seats if seat.member.trains or seat.is_first]
        self._trainers = sorted(trainers, key=lambda seat: not seat.member.trains)
        self._ranks, self._judged = [*self._trainers], [*filter(self._is_judged, self._trainers)]
        self._clock.trace = self._judged[0].trace
        self._note_faults()

    def _is_judged(self, seat: SeatWatch) -> bool:
        focus = self._plan.focus
        if focus in (None, seat.member.rank) or not seat.is_rank:
            return True
        # The first process stands in until the rank in focus is there.
        return seat.is_first and all(each.member.rank != focus for each in self._trainers)

    def _have_ended(self) -> bool:
        judged = [seat for seat in self._trainers if seat in self._judged]
        if stopped := next((seat for seat in judged if self._was_stopped(seat)), None):
            return self._only_wait_for(stopped)
        return all(seat.has_ended for seat in judged if seat.is_first or seat.is_rank)

    def _was_stopped(self, seat: SeatWatch) -> bool:
        is_in_focus = self._plan.focus in (None, seat.member.rank)
        return seat.trace.stays and seat.trace.finished and is_in_focus

    def _only_wait_for(self, stopped: SeatWatch) -> bool:
        if self._plan.focus is not None:
            return True
        now = time.monotonic()
        self._stayed_at = self._stayed_at or now
        group = seats.group_of(stopped, self._seats)
        phases = {seat.channel.slot(TRAINER).phase for seat in group if not seat.has_ended}
        if len(group) < (stopped.member.local_size or stopped.member.size):
            phases.add(Phase.SOURCE)
        if not phases <= {Phase.SOURCE, Phase.CALLBACK}:
            return False
        quiet = min(now - self._stayed_at, self._clock.idle_seconds(self._slots(), now))
        return not phases or quiet > (_START_SECONDS if Phase.SOURCE in phases else _STEP_SECONDS)

    def _slots(self) -> list[Slot]:
        running = [seat for seat in self._trainers if not seat.has_ended]
        # A launcher never leaves the phase of start-up, in which a stall takes longer.
        working = [seat for seat in running if seat.member.trains] or running
        return [slot for seat in working for slot in seat.channel.active().values()]

    def conclude(self) -> Trace:
        self.read()
        for seat in self._seats:
            seat.wait_for_code()
        for seat in self._seats:
            seat.conclude(self._clock.deadline)
        if why := descendants.why_unfollowed(self._channel.folder):
            self._first.trace.caveats.append(f"a process of the script was not followed: {why}")
        helper = seats.failed_helper(self._seats)
        if not (helper or self._trainers[1:] or self._first.is_rank):
            return replace(self._first.trace, member=None)
        self._excuse_waiting()
        judged = [seat for seat in self._trainers if seat in self._judged]
        faulty = [seat for each in self._faulty for seat in judged if seat is each]
        culprit = seats.culprit([*faulty, *judged])
        if helper and culprit is self._first:
            culprit = helper
        trace = seats.trace_of(culprit or seats.busiest(judged), self._seats)
        trace.caveats += [each for each in self._first.trace.caveats if each not in trace.caveats]
        if trace.plan.settings.ranks > 1 and trace.others:
            trace.refusal = (
                "`ranks` gives one trainer a share of the limits, and this script starts its own "
                "ranks, which share all of them: leave it out"
            )
        return trace

    def _excuse_waiting(self) -> None:
        """A process that is still running when the run ends well has done nothing wrong."""
        if any(seat.has_failed or seat.trace.over_memory for seat in self._judged):
            return
        was_stopped = any(seat.trace.stays for seat in self._seats)
        if self._fault_at is not None or not (was_stopped or self._first.has_ended):
            return
        for seat in self._trainers:
            trace = seat.trace
            may_wait = was_stopped and not blame.is_stuck_loading(trace)
            if not seat.has_ended and (may_wait or not trace.stalled_for):
                trace.stalled_for, trace.stuck, trace.finished = None, [], True
