"""Decides when a run is over, and which rank's trace tells of it. Runs in the controller.

The supervisor calls `is_over` until it is true, and then `conclude`, before the reaper ends the
run's processes. A run is over when all its trainers have ended or one has failed, when it is stuck
or too large, or shortly after a fault that the training loop might wait for ever to see.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

import psutil

from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import GIB
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.faults import OpenAtKill
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.stalls import LOOK_SECONDS, StallClock
from pytest_dataloader.protocol.usage import SamplerCost
from pytest_dataloader.runner.trainers import TrainerWatch

#: After a fault that the loop may never see: time for the loop to show what it does see.
_GRACE = 0.3
#: Memory is added up at most this often, and for at most one part in this many of the time.
_MEMORY_SECONDS, _MEMORY_SHARE = 0.05, 4
#: A source that is over the memory limit may go on building for this long.
_SOURCE_SECONDS = 5.0


class StopPolicy:
    """Which of a run's trainers count, when they are done, and whose trace tells of the run.

    This one is for the ranks that the reaper starts. A script's come and go, and have their own.
    """

    #: A trainer may only wait while processes that it has started import their libraries.
    starts_processes = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def counted(self, trainers: list[TrainerWatch]) -> list[TrainerWatch]:
        """Those whose progress and memory count."""
        return trainers

    def judged(self, counted: list[TrainerWatch]) -> list[TrainerWatch]:
        """Those whose faults count."""
        return [each for each in counted if self.plan.focus in (None, each.trace.rank)]

    def at_work(self, counted: list[TrainerWatch]) -> list[TrainerWatch]:
        """Those whose processes the stall clock watches."""
        return counted

    def have_ended(self, monitor: Monitor) -> bool:
        return all(trainer.has_ended for trainer in monitor.judged)

    def must_stop(self) -> bool:
        """For a reason that the run's processes know nothing of."""
        return False

    def trace_of(self, monitor: Monitor) -> Trace:
        """The trace of the rank that is at fault, or else of the first, with the others' in it."""
        chosen = blame.culprit([each.trace for each in [*monitor.faulty, *monitor.judged]])
        others = [each.trace for each in monitor.trainers if each.trace is not chosen]
        return replace(chosen, others=others)


class Monitor:
    def __init__(
        self,
        channel: Channel,
        policy: StopPolicy,
        kind: str,
        container: Container,
        deadline: float | None,
    ) -> None:
        """`kind` is that of the run's trainers: "fork" or "fresh"."""
        self.channel, self._policy, self._plan = channel, policy, policy.plan
        self._kind, self._container = kind, container
        self.clock = StallClock(
            self._plan.settings.stall,
            [channel.folder],
            deadline,
            of_script=policy.starts_processes,
            is_untapped=isinstance(self._plan.program, Untapped),
        )
        #: Every process that has a channel, in the order in which they came.
        self.trainers: list[TrainerWatch] = []
        #: Those that have met a fault, from the first, and when that was.
        self.faulty: list[TrainerWatch] = []
        self.fault_at: float | None = None
        self._looked_at = self._measure_at = time.monotonic()
        self._over_since = 0.0
        self.read()

    def read(self) -> None:
        for channel in self.channel.group[len(self.trainers) :]:
            rank = channel.rank if channel.rank < self._plan.settings.world_size else 0
            trace = Trace(self._plan, trainer=self._kind, rank=rank)
            self.trainers.append(TrainerWatch(channel, trace))
        for trainer in self.trainers:
            trainer.read()
        self.counted = self._policy.counted(self.trainers)
        self.judged = self._policy.judged(self.counted)
        for trainer in self.judged:
            if (trainer.has_failed or trainer.has_fault) and trainer not in self.faulty:
                self.faulty.append(trainer)

    def slots(self) -> list[Slot]:
        at_work = self._policy.at_work(self.counted)
        return [slot for trainer in at_work for slot in trainer.channel.active().values()]

    def is_over(self) -> bool:
        self.read()
        now = time.monotonic()
        if self._policy.have_ended(self) or self._policy.must_stop():
            return True
        # If a rank failed because a peer died, wait briefly for the peer's exit code, and blame it.
        if any(rank.has_failed and not blame.lost_a_peer(rank.trace) for rank in self.faulty):
            return True
        if self._over_memory(now):
            return True
        if self.fault_at is None and self.faulty:
            self.fault_at = now
        if self.fault_at is not None:
            return now > self.fault_at + _GRACE
        return self._has_stalled(now)

    def _has_stalled(self, now: float) -> bool:
        """A rank may wait for as long as any other makes progress."""
        slots, judged = self.slots(), self.judged[0].trace
        idle = self.clock.idle_seconds(slots, now, has_begun=judged.delivered > 0)
        judged.longest_wait = self.clock.longest_wait
        if min(idle, now - self._looked_at) > LOOK_SECONDS:
            self._looked_at = now
            for rank in self.counted:
                rank.note_dead_workers()
        if not self.clock.has_stalled(slots, now):
            return False
        for rank in self.counted:
            if not rank.has_ended:
                rank.trace.stalled_for = idle
                rank.trace.was_transferring = self.clock.is_transferring(now)
        return True

    def _over_memory(self, now: float) -> bool:
        if not self._plan.memory_limit:
            return False
        first = self.counted[0].trace
        if now > self._measure_at and self.channel.pids():
            # Between steps the trainer adds shared memory too. This catches a runaway.
            first.add(self._container.total(self.channel, first.loader.inherited_bytes, 0, 0))
            self._measure_at = now + max(_MEMORY_SECONDS, _MEMORY_SHARE * (time.monotonic() - now))
        over = next((rank for rank in self.counted if rank.trace.over_memory), None)
        if not over:
            return False
        self._over_since = self._over_since or now
        return not (self._may_finish_first(over, now) and psutil.virtual_memory().available > GIB)

    def _may_finish_first(self, rank: TrainerWatch, now: float) -> bool:
        """What takes the memory can be named only when it has been built."""
        phase = rank.channel.slot(TRAINER).phase
        if phase == Phase.SOURCE:
            return now < self._over_since + _SOURCE_SECONDS
        return bool(phase == Phase.SAMPLER and not rank.trace.has(SamplerCost))

    def name_open_files(self, name_file: Callable[[str], None]) -> None:
        """After the reaper has ended the run, which is when it tells of its own kills."""
        for rank in self.trainers:
            rank.read()
            for sentence in (each.sentence for each in rank.trace.all(OpenAtKill)):
                name_file(sentence)

    def conclude(self) -> Trace:
        self.read()
        for trainer in self.trainers:
            trainer.wait_for_code()
        for trainer in self.trainers:
            trainer.conclude(self.clock.deadline)
        return self._policy.trace_of(self)
