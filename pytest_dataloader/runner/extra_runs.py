"""The extra runs of a cell: references for silent faults, and closer looks at loud ones.

They run in the same kind of trainer as the cell's own run, on one of its loaders, with no limits
and without the test's `step`. Checks ask for them through `checks.evidence.ExtraRuns`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytest_dataloader.checks import registry, text
from pytest_dataloader.checks.evidence import Inconclusive
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model import changes
from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.model.result import Finding
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.faults import CudaUse, Hidden
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay, Request
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner.attempt import FRESH_START, limited_as, run_fresh, short_stall
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.launchers.fresh import CannotStart
from pytest_dataloader.runner.launchers.kinds import LAUNCHERS
from pytest_dataloader.runner.supervisor import supervise

#: A larger batch is not read again one index at a time.
_MOST_NARROWED = 64
#: About this many samples are read again, to learn whether their reads hide errors.
_TRACED_SAMPLES = 256


def for_current_loader(job: Job, trace: Trace) -> Job:
    """The job cut down to the loader that the trace is at, if it has several."""
    has_several = job.script or trace.loader.label
    if has_several and job.only_loader is None:
        job = replace(limited_as(job, trace), only_loader=trace.current)
        if trace.member:
            job = replace(job, source=replace(job.source, only_key=trace.loader.key))
    return job


@changes.experiment(
    "Runs with no workers, replayed indices and moved generators explain a fault or show a silent "
    "one.",
    test="test_extra_runs_are_bounded_and_can_be_turned_off",
)
class ExtraRuns:
    def __init__(self, job: Job, real: Trace, caller: Caller) -> None:
        self._job = replace(for_current_loader(job, real), step=None, keep=0)
        self._real, self._caller = real, caller.quietly()
        self.known = caller.known if len(real.loaders) == 1 else {}
        self.looks = caller.looks
        self.has_before_epoch = job.before_epoch is not None
        self.is_built = sources.is_built(job.source)
        self._settings = replace(
            real.plan.settings,
            shm=None,
            memory=None,
            worker_memory=None,
            open_files=None,
            stall=short_stall(real),
            unset=(),
        )

    def _supervise(self, plan: Plan) -> Trace:
        plan = replace(plan, focus=self._real.rank)
        return supervise(self._job, plan, LAUNCHERS[self._real.trainer], self._caller)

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
        replay = Replay(tuple(passes), record, experiment)
        return _successful(self._supervise(self._plan(replay, start, workers, batches)))

    @changes.experiment(
        "A group of one says what the ranks should read together. Ranks that are seeded apart, or "
        "are new interpreters, show what only our seed or our fork made alike.",
        test="test_a_healthy_split_passes",
    )
    def run_group(
        self,
        replay: Replay,
        *,
        start: str = "main",
        batches: int | None = None,
        alone: bool = False,
        fresh: bool = False,
    ) -> Trace:
        plan = self._plan(replay, start, None, batches)
        if alone:
            plan = replace(plan, settings=replace(plan.settings, world_size=1, group_of_one=True))
        if not fresh:
            launcher = LAUNCHERS[self._real.trainer]
            return _successful(supervise(self._job, plan, launcher, self._caller))
        if not self._caller.has_time(FRESH_START):
            raise Inconclusive("the test's timeout was near")
        try:
            return _successful(run_fresh(self._job, plan, self._caller))
        except CannotStart as obstacle:
            raise Inconclusive(f"the source cannot go to a new interpreter: {obstacle}") from None

    def _plan(self, replay: Replay, start: str, workers: int | None, batches: int | None) -> Plan:
        if not self._caller.has_time():
            raise Inconclusive("the test's timeout was near")
        # The method is asked for on purpose, so it overrules the code's own choice.
        settings = replace(self._settings, batches=batches, start_is_given=True)
        threads = max((fetch.threads for fetch in self._real.samples), default=None)
        plan = Plan(MAIN, settings, program=replay, threads=threads)
        if start != "main":
            info = self._real.loader
            cell = Cell(start, start, workers or info.any_workers, info.prefetch, info.persistent)
            # With the real run's backend, a small /dev/shm on the host stops neither run.
            plan = replace(plan, cell=cell, backend=self._real.plan.backend)
        return plan

    def run_cell(
        self,
        program: Replay,
        *,
        seed: int,
        batches: int,
        workers: int | None = None,
        world_size: int | None = None,
    ) -> Trace:
        if not self._caller.has_time():
            raise Inconclusive("the test's timeout was near")
        real = self._real.plan
        # A hang here is a finding, so it takes the whole `stall`.
        settings = replace(self._settings, seed=seed, batches=batches, stall=real.settings.stall)
        if world_size:
            settings = replace(settings, world_size=world_size, group_of_one=world_size == 1)
        plan = replace(real, settings=settings, program=program)
        if workers:
            plan = replace(plan, cell=replace(real.cell, workers=workers))
        elif workers == 0:
            plan = Plan(MAIN, settings, program=program)
        return supervise(self._job, plan, LAUNCHERS[self._real.trainer], self._caller)

    def read_alone(self, request: Request) -> Trace:
        """Has the cell read just this batch. The run may end badly."""
        real = self._real.plan
        settings = replace(self._settings, stall=real.settings.stall)
        program = Replay((Pass(0, (request,)),))
        return self._supervise(replace(real, settings=settings, program=program))

    def hidden_errors(self, found: Finding | None) -> list[Hidden]:
        """Reads the batch at fault again, or else the first ones, with the user's code traced."""
        real = self._real
        if not self._caller.has_time():
            return []
        passes, cell = (Pass(0),), real.plan.cell
        samples = max((batch.samples for batch in real.batches), default=0)
        batches = max(_TRACED_SAMPLES // max(samples, 1), real.loader.workers, 1)
        if found and found._place:
            # This run fails again, and that ends it.
            batches = real.batches_from[real.current] + real.loader.in_flight
            if found._request is not None:
                passes = (Pass(found._place.epoch, (found._request,)),)
        else:
            batches = min(batches, real.plan.settings.batches or batches)
        program = Replay(passes, experiment=Experiment(trace_errors=True))
        settings = replace(self._settings, batches=batches)
        return self._supervise(Plan(cell, settings, real.plan.backend, program)).all(Hidden)

    def narrow(self, trace: Trace) -> Trace | None:
        """`__getitems__` crashed or hung on a whole batch, so ask it for each index alone."""
        state = min([*trace.crashed, *trace.stuck], key=lambda each: each.place, default=None)
        if not state or state.phase != Phase.FETCH or state.request is None:
            return None
        if not 1 < len(state.indices) <= _MOST_NARROWED or not self._caller.has_time():
            return None
        one_by_one = Pass(state.place.epoch, tuple([index] for index in state.request))
        cell = replace(trace.plan.cell, workers=min(1, trace.loader.workers))
        again = self._supervise(Plan(cell, self._settings, program=Replay((one_by_one,))))
        singles = [each for each in [*again.crashed, *again.stuck] if len(each.indices) == 1]
        if not singles or singles[0].code != state.code:
            return None
        narrowed = [replace(state, indices=singles[0].indices, sample=singles[0].sample)]
        if trace.crashed:
            return replace(trace, crashed=narrowed)
        return replace(trace, stuck=narrowed)


def _successful(trace: Trace) -> Trace:
    if trace.finished and not trace.loaders:
        raise Inconclusive("a reference run did not reach the loader")
    if trace.finished and not (trace.failures or trace.has(CudaUse)):
        return trace
    why = trace.refusal or "a callback failed"
    if found := registry.cause(trace):
        why = text.reason(found)
    raise Inconclusive(f"a reference run ended with {why}")
