"""Decides when a run is over, and which rank's trace tells of it. Runs in the controller.

The supervisor calls `is_over` until it is true, and then `conclude`, before the reaper ends the
run's processes. A run is over when all its trainers have ended or one has failed, when it is stuck
or too large, or shortly after a fault that the training loop might wait for ever to see.
"""

from __future__ import annotations

import time
from dataclasses import replace

import psutil

from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import GIB
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner.rank_watch import RankWatch
from pytest_dataloader.runner.stalls import LOOK_SECONDS, StallClock

#: After a fault that the loop may never see: time for the loop to show what it does see.
_GRACE = 0.3
#: Memory is added up at most this often, and for at most one part in this many of the time.
_MEMORY_SECONDS, _MEMORY_SHARE = 0.05, 4
#: A source that is over the memory limit may go on building for this long.
_SOURCE_SECONDS = 5.0


class Monitor:
    def __init__(
        self, channel: Channel, traces: list[Trace], container: Container, deadline: float | None
    ) -> None:
        """`traces` has an empty one for each rank."""
        self._channel, self._container = channel, container
        self._plan = traces[0].plan
        ranks = [RankWatch(*each) for each in zip(channel.group, traces, strict=True)]
        judged = [each for each in ranks if self._plan.focus in (None, each.trace.rank)]
        self._begin(ranks, judged, StallClock(judged[0].trace, deadline))

    def _begin(self, ranks: list[RankWatch], judged: list[RankWatch], clock: StallClock) -> None:
        self._ranks, self._clock = ranks, clock
        #: The ranks whose faults count.
        self._judged = judged
        #: Those that have met a fault, from the first.
        self._faulty: list[RankWatch] = []
        self._looked_at = self._measure_at = time.monotonic()
        self._fault_at: float | None = None
        self._over_since = 0.0

    def read(self) -> None:
        for rank in self._ranks:
            rank.read()
        self._note_faults()

    @property
    def delivered(self) -> int:
        return self._ranks[0].trace.delivered

    def _have_ended(self) -> bool:
        return all(rank.has_ended for rank in self._judged)

    def _slots(self) -> list[Slot]:
        return [slot for rank in self._ranks for slot in rank.channel.active().values()]

    def _note_faults(self) -> None:
        for rank in self._judged:
            if (rank.has_failed or rank.has_fault) and rank not in self._faulty:
                self._faulty.append(rank)

    def is_over(self) -> bool:
        self.read()
        now = time.monotonic()
        if self._have_ended():
            return True
        # A rank that lost a peer waits for the grace, in which the reaper tells of that one's end.
        if any(rank.has_failed and not blame.lost_a_peer(rank.trace) for rank in self._faulty):
            return True
        if self._over_memory(now):
            return True
        if self._fault_at is None and self._faulty:
            self._fault_at = now
        if self._fault_at is not None:
            return now > self._fault_at + _GRACE
        return self._has_stalled(now)

    def _has_stalled(self, now: float) -> bool:
        """A rank may wait for as long as any other makes progress."""
        slots = self._slots()
        idle = self._clock.idle_seconds(slots, now)
        if min(idle, now - self._looked_at) > LOOK_SECONDS:
            self._looked_at = now
            self._clock.note_processor_use(slots, now)
            for rank in self._ranks:
                rank.note_dead_workers()
        if not self._clock.has_stalled(slots, now):
            return False
        for rank in self._ranks:
            if not rank.has_ended:
                rank.trace.stalled_for = idle
        return True

    def _over_memory(self, now: float) -> bool:
        if not self._plan.memory_limit:
            return False
        first = self._ranks[0].trace
        if now > self._measure_at and self._channel.pids():
            # Between steps the trainer adds shared memory too. This catches a runaway.
            first.add(self._container.total(self._channel, first.loader.inherited_bytes, 0, 0))
            self._measure_at = now + max(_MEMORY_SECONDS, _MEMORY_SHARE * (time.monotonic() - now))
        over = next((rank for rank in self._ranks if rank.trace.over_memory), None)
        if not over:
            return False
        self._over_since = self._over_since or now
        return not (self._may_finish_first(over, now) and psutil.virtual_memory().available > GIB)

    def _may_finish_first(self, rank: RankWatch, now: float) -> bool:
        """What takes the memory can be named only when it has been built."""
        phase = rank.channel.slot(TRAINER).phase
        if phase == Phase.SOURCE:
            return now < self._over_since + _SOURCE_SECONDS
        return bool(phase == Phase.SAMPLER and not rank.trace.sampler_cost)

    def conclude(self) -> Trace:
        """The trace of the rank that is at fault, or else of the first, with the others' in it."""
        self.read()
        for rank in self._ranks:
            rank.conclude(self._clock.deadline)
        chosen = blame.culprit([rank.trace for rank in [*self._faulty, *self._judged]])
        others = [rank.trace for rank in self._ranks if rank.trace is not chosen]
        return replace(chosen, others=others)
