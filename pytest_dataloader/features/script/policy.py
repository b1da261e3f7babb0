"""The stop policy of a script's run, whose trainers are not known until they come.

While only the script's first process trains, the run ends as any other does. With more, it is also
over when we have stopped a trainer and its peers can only be waiting for it.
"""

from __future__ import annotations

import time
from dataclasses import replace

from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.scripts import Stays
from pytest_dataloader.runner import groups
from pytest_dataloader.runner.monitor import Monitor, StopPolicy
from pytest_dataloader.runner.trainers import TrainerWatch

#: The peer of a stopped rank is taken to wait for it after this long in the script's own code, or
#: after this long before its first loader.
_STEP_SECONDS, _START_SECONDS = 3.0, 15.0


class ScriptPolicy(StopPolicy):
    starts_processes = True
    _stayed_at: float | None = None

    def counted(self, trainers: list[TrainerWatch]) -> list[TrainerWatch]:
        """The first process, and those that train. A launcher comes last."""
        chosen = [each for each in trainers if each.member.trains or each.is_first]
        return sorted(chosen, key=lambda each: not each.member.trains)

    def judged(self, counted: list[TrainerWatch]) -> list[TrainerWatch]:
        focus = self.plan.focus
        # The first process stands in until the rank in focus is there.
        is_missing = all(each.member.rank != focus for each in counted)
        return [
            each
            for each in counted
            if focus in (None, each.member.rank)
            or not each.is_rank
            or (each.is_first and is_missing)
        ]

    def at_work(self, counted: list[TrainerWatch]) -> list[TrainerWatch]:
        running = [each for each in counted if not each.has_ended]
        # A launcher never leaves the phase of start-up, in which a stall takes longer.
        return [each for each in running if each.member.trains] or running

    def have_ended(self, monitor: Monitor) -> bool:
        if stopped := next(filter(self._was_stopped, monitor.judged), None):
            return self._only_wait_for(stopped, monitor)
        return all(each.has_ended for each in monitor.judged if each.is_first or each.is_rank)

    def _was_stopped(self, trainer: TrainerWatch) -> bool:
        is_in_focus = self.plan.focus in (None, trainer.member.rank)
        return trainer.trace.has(Stays) and trainer.trace.finished and is_in_focus

    def _only_wait_for(self, stopped: TrainerWatch, monitor: Monitor) -> bool:
        if self.plan.focus is not None:
            return True
        now = time.monotonic()
        self._stayed_at = self._stayed_at or now
        group = groups.group_of(stopped, monitor.trainers)
        phases = {each.channel.slot(TRAINER).phase for each in group if not each.has_ended}
        if len(group) < (stopped.member.local_size or stopped.member.size):
            phases.add(Phase.SOURCE)
        if not phases <= {Phase.SOURCE, Phase.CALLBACK}:
            return False
        quiet = min(now - self._stayed_at, monitor.clock.idle_seconds(monitor.slots(), now))
        return not phases or quiet > (_START_SECONDS if Phase.SOURCE in phases else _STEP_SECONDS)

    def trace_of(self, monitor: Monitor) -> Trace:
        first, judged = monitor.trainers[0], monitor.judged
        if why := descendants.why_unfollowed(monitor.channel.folder):
            first.trace.caveats.append(f"a process of the script was not followed: {why}")
        helper = groups.failed_helper(monitor.trainers)
        if not (helper or monitor.counted[1:] or first.is_rank):
            return replace(first.trace, member=None)
        _excuse_waiting(monitor)
        culprit = groups.culprit([*(each for each in monitor.faulty if each in judged), *judged])
        if helper and culprit is first:
            culprit = helper
        trace = groups.trace_of(culprit or groups.busiest(judged), monitor.trainers)
        trace.caveats += [each for each in first.trace.caveats if each not in trace.caveats]
        if trace.plan.settings.ranks > 1 and trace.others:
            trace.refusal = (
                "`ranks` gives one trainer a share of the limits, and this script starts its own "
                "ranks, which share all of them: leave it out"
            )
        return trace


def _excuse_waiting(monitor: Monitor) -> None:
    """A process that is still running when the run ends well has done nothing wrong."""
    if any(each.has_failed or each.trace.over_memory for each in monitor.judged):
        return
    was_stopped = any(each.trace.has(Stays) for each in monitor.trainers)
    if monitor.fault_at is not None or not (was_stopped or monitor.trainers[0].has_ended):
        return
    for trainer in monitor.counted:
        trace = trainer.trace
        may_wait = was_stopped and not blame.is_stuck_loading(trace)
        if not trainer.has_ended and (may_wait or not trace.stalled_for):
            trace.stalled_for, trace.stuck, trace.finished = None, [], True
