"""The extra runs of a cell: references for silent faults, and second opinions on loud ones."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace

from pytest_dataloader.checks import loud
from pytest_dataloader.checks.evidence import Inconclusive
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Experiment, Pass, Plan, Record
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner.attempt import short_stall
from pytest_dataloader.runner.supervisor import Caller, supervise

_MOST_NARROWED = 64


class ExtraRuns:
    def __init__(self, job: Job, real: Trace, caller: Caller) -> None:
        is_one_of_several = isinstance(job.source, Script) or real.loader.label
        focus = real.current if is_one_of_several and job.focus is None else job.focus
        self._job = replace(job, step=None, keep=0, focus=focus)
        self._real, self._caller = real, replace(caller, relay_output=False)
        self.known = caller.known if len(real.loaders) == 1 else {}
        self.has_before_epoch = job.before_epoch is not None
        settings = real.plan.settings
        stall = short_stall(real)
        self._settings = replace(
            settings, shm=None, memory=None, worker_memory=None, stall=stall, open_files=None
        )

    def has_time(self) -> bool:
        return not self._caller.deadline or time.monotonic() < self._caller.deadline

    def _supervise(self, plan: Plan) -> Trace:
        return supervise(self._job, replace(plan, fresh=self._real.plan.fresh), self._caller)

    def run(
        self,
        passes: Iterable[Pass],
        record: Record,
        experiment: Experiment,
        *,
        start: str = "main",
        workers: int | None = None,
        batches: int | None = None,
    ) -> Trace:
        if not self.has_time():
            raise Inconclusive("the test's timeout was near")
        info = self._real.loader
        cell = Cell(start, start, workers or info.workers, info.prefetch, info.persistent)
        plan = Plan(
            MAIN if start == "main" else cell,
            # Any other method than the real run's is asked for on purpose.
            replace(self._settings, batches=batches, start_is_given=True),
            # The same as the real run's, so that a small /dev/shm on the caller stops neither.
            None if start == "main" else self._real.plan.backend,
            tuple(passes),
            record,
            experiment,
        )
        trace = self._supervise(plan)
        if trace.finished and not trace.loaders:
            raise Inconclusive("a reference run did not reach the loader")
        if trace.failures or trace.cuda or not trace.finished:
            found = loud.diagnose(trace)
            why = found.text.partition("\n")[0] if found else trace.refusal or "a callback failed"
            raise Inconclusive(f"a reference run ended with {why}")
        return trace

    def occurs_without_workers(self, found: Finding) -> bool | None:
        """Tries the one batch first, and then the run up to there."""
        real = self._real
        plans = []
        settings = replace(self._settings, open_files=real.plan.settings.open_files)
        if found._request is not None and found._place:
            plans.append(
                Plan(MAIN, settings, passes=(Pass(found._place.epoch, (found._request,)),))
            )
        batches = real.batches_from[real.current] + real.loader.in_flight
        if found.code == "open-files-exhausted":
            batches *= 2
        plans.append(Plan(MAIN, replace(settings, batches=batches)))
        for plan in plans:
            if not self.has_time():
                return None
            again = loud.diagnose(self._supervise(plan))
            if again and again.code == found.code and _kind(again) == _kind(found):
                return True
            if again and found.code == again.code == "collate-error":
                return True  # ragged shapes are reported differently in a worker
        return False

    def narrow(self, trace: Trace) -> Trace | None:
        """`__getitems__` crashed or hung on a whole batch, so ask it for each index alone."""
        states = [*trace.crashed, *trace.stuck]
        state = min(states, key=lambda each: each.place, default=None)
        if not state or state.phase != Phase.FETCH or not 1 < len(state.indices) <= _MOST_NARROWED:
            return None
        if state.request is None or not self.has_time():
            return None
        order = tuple([index] for index in state.request)
        cell = replace(trace.plan.cell, workers=min(1, trace.loader.workers))
        again = self._supervise(
            Plan(cell, self._settings, passes=(Pass(state.place.epoch, order),))
        )
        single = next(
            (each for each in [*again.crashed, *again.stuck] if len(each.indices) == 1), None
        )
        if not single or single.code != state.code:
            return None
        narrowed = [replace(state, indices=single.indices)]
        return replace(trace, crashed=narrowed) if trace.crashed else replace(trace, stuck=narrowed)


def _kind(found: Finding) -> object:
    return found._error.type if found._error and found.code != "open-files-exhausted" else None
