"""Runs a failed cell again with one thing changed, and says whether the fault stayed.

`causes` chooses the experiments. Each gets a row in the finding's table, and all share one budget.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.checks import evidence, ledger, registry
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model import changes
from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.model.result import Finding, Tried
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Inherited
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Experiment, Pass, Replay, Request, Train
from pytest_dataloader.runner.attempt import short_stall
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.extra_runs import for_current_loader
from pytest_dataloader.runner.launchers.kinds import LAUNCHERS
from pytest_dataloader.runner.supervisor import supervise

#: The budget is this many seconds, or this many times the failed run's own time if that is more.
BUDGET_SECONDS, _BUDGET_RUNS = 10.0, 2
#: A hang gets this many short stalls on top.
_STALLS = 2
#: A setting is run to the end of the cell if that takes at most this fraction of the budget.
_WHOLE_RUN = 0.25
#: An experiment with workers reads at least this many batches, so that a race has time to show.
_LEAST_BATCHES = 100
#: Of the batches that held a wrong sample, this many are read again.
_COMPARED_BATCHES = 8
#: Compares a run's samples as a cell does. It adds what it could not compare to the list.
Comparison = Callable[[Job, Trace, Caller, list[str]], Iterable[Finding]]
#: Arguments of `DataLoader`, and `sharing_strategy`.
Arguments = Mapping[str, Any]


class OverBudget(Exception):
    """No more experiments may run."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    trace: Trace
    #: None where the run failed in another way.
    stayed: bool | None

    @property
    def passes(self) -> bool:
        return self.stayed is False


def spelled(arguments: Arguments) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


@changes.experiment(
    "After a failure, one thing at a time is changed to find its cause, and a setting is run "
    "before it is offered.",
    test="test_the_experiments_stop_at_their_budget",
)
class Trials:
    def __init__(
        self, found: Finding, job: Job, real: Trace, caller: Caller, compare: Comparison
    ) -> None:
        self._found, self._real, self._compare = found, real, compare
        self._whole_job = replace(job, step=None, keep=0)
        self._job = for_current_loader(self._whole_job, real)
        self._settings = replace(real.plan.settings, stall=short_stall(real), unset=(), resume=())
        seconds = real.working_seconds + (real.with_room.seconds if real.with_room else 0)
        self.budget = max(BUDGET_SECONDS, _BUDGET_RUNS * seconds)
        if found.code == "hang":
            self.budget += _STALLS * self._settings.stall
        self._caller = replace(caller.quietly(), looks=[], stop_at=time.monotonic() + self.budget)
        self._stalls = 0
        self._outcomes: dict[str, Outcome] = {}
        self._verdicts: dict[str, bool] = {}
        #: For a mismatch: the run with no workers, whose samples are the right ones.
        self._reference: Trace | None = None

    @property
    def has_recurred(self) -> bool:
        return any(each.stayed for each in self._outcomes.values())

    @property
    def _batches_to_fault(self) -> int:
        real = self._real
        batches = real.batches_from[real.current] + real.loader.in_flight
        # One process starts with fewer descriptors than a worker, so it lasts longer.
        return 2 * batches if self._found.code == "open-files-exhausted" else batches

    def alone(
        self,
        change: str,
        order: Iterable[Request] | None = None,
        *,
        is_listed: bool = True,
        **experiment: Any,
    ) -> Outcome:
        """In one process: these requests, or else the cell's own up to the fault."""
        program, batches = self._replay(experiment), self._batches_to_fault
        if order is not None:
            epoch = self._found._place.epoch if self._found._place else 0
            program = replace(program, passes=(Pass(epoch, tuple(order)),))
        return self._try(change, self._in_process(program, batches), is_listed)

    def _in_process(self, program: Replay, batches: int) -> Plan:
        settings = replace(self._settings, shm=None, memory=None, worker_memory=None)
        limit = None if program.passes else min(batches, settings.batches or batches)
        if self._found.code == "open-files-exhausted" and not program.passes:
            limit = batches
        threads = max((fetch.threads for fetch in self._real.samples), default=None)
        settings = replace(settings, batches=limit)
        return Plan(MAIN, settings, program=program, focus=self._real.rank, threads=threads)

    def _replay(self, experiment: Mapping[str, Any]) -> Replay:
        real = self._real
        program = Replay(real.plan.replay.passes, experiment=Experiment(**experiment))
        if self._found.code != "data-mismatch":
            return program
        draws = replace(program.experiment, generators=real.loader.generators)
        if real.loader.stream:
            return replace(program, record=real.plan.record, experiment=draws)
        passes = tuple(Pass(epoch, self._wrong_batches()) for epoch in evidence.epochs_of(real))
        return Replay(passes, evidence.RECORD_ALL, replace(draws, pin_draws=True))

    def _wrong_batches(self) -> tuple[Request, ...]:
        wrong = set(map(repr, self._found.indices))
        requests = [
            batch.request
            for batch in sorted(self._real.batches, key=lambda each: each.place)
            if batch.place.loader == self._real.current and wrong & set(map(repr, batch.indices))
        ]
        return tuple(requests[:_COMPARED_BATCHES]) or (self._found._request,)

    def again(self, change: str, **experiment: Any) -> Outcome:
        """The cell itself, up to a little past the fault."""
        plan = replace(self._plan_with({}), program=self._replay(experiment))
        if "variables" in experiment:
            plan = self._warmed(plan)
        return self._try(change, self._shortened(plan))

    def setting(self, arguments: Arguments) -> Outcome:
        """The cell with these arguments, up to a little past the fault."""
        plan = self._plan_with(arguments)
        if self._found.code == "data-mismatch" or self._real.plan.replay.passes:
            plan = replace(plan, program=self._replay({}))
        return self._try(spelled(arguments), self._shortened(plan))

    def _warmed(self, plan: Plan) -> Plan:
        """For a question that does not turn on how an interpreter starts."""
        return replace(plan, settings=replace(plan.settings, spawn="warm"))

    def _shortened(self, plan: Plan) -> Plan:
        enough = max(2 * self._batches_to_fault, _LEAST_BATCHES)
        batches = min(enough, plan.settings.batches or enough)
        return replace(plan, settings=replace(plan.settings, batches=batches))

    def _plan_with(self, arguments: Arguments) -> Plan:
        plan, settings = self._real.plan, self._settings
        cell = replace(
            plan.cell,
            workers=arguments.get("num_workers", plan.cell.workers),
            prefetch=arguments.get("prefetch_factor", plan.cell.prefetch),
            persistent=arguments.get("persistent_workers", plan.cell.persistent),
        )
        if start := arguments.get("multiprocessing_context"):
            cell = Cell(start, start, cell.workers, cell.prefetch, cell.persistent)
            settings = replace(settings, start_is_given=True)
        program = plan.program if isinstance(plan.program, Train) else Train()
        experiment = Experiment(
            batch_size=arguments.get("batch_size"),
            sharing_strategy=arguments.get("sharing_strategy"),
        )
        return Plan(
            MAIN if cell.workers == 0 else cell,
            settings,
            plan.backend,
            program if experiment == Experiment() else Replay((), program.record, experiment),
        )

    @functools.cached_property
    def inherited(self) -> Inherited:
        """What the loader's objects hold before any worker starts. No sample is read."""
        plan = self._in_process(Replay((Pass(0),), experiment=Experiment(surveys=True)), 0)
        return self._run(self._job, plan).last(Inherited) or Inherited()

    def holds(self, arguments: Arguments) -> bool:
        """Whether the cell passes with these arguments, also when its samples are compared."""
        change = spelled(arguments)
        if change not in self._verdicts:
            # A fault in the epoch's last batch is beyond the reach of a run of the cell.
            self._verdicts[change] = not self._real.plan.replay.passes and self._verify(arguments)
        return self._verdicts[change]

    def _verify(self, arguments: Arguments) -> bool:
        change, plan, job = spelled(arguments), self._plan_with(arguments), self._job
        if self._found.code == "shm-exhausted":
            plan = self._warmed(plan)
            # The room is shared by all of the source's loaders, but a batch size is one loader's.
            job = self._job if "batch_size" in arguments else self._whole_job
        # Only a stream that is read to its end shows whether samples are lost.
        first = plan if self._real.loader.stream else self._shortened(plan)
        outcome = self._try(change, first, job=job)
        if outcome.passes and first != plan and self._can_finish(outcome.trace, plan):
            outcome = self._try(change, plan, job=job)
        if not outcome.passes:
            return False
        repairs = set(outcome.trace.caveats) - set(self._real.caveats)
        if repairs and "multiprocessing_context" in arguments:
            # The plugin mends what a start method that it forces would break, and torch does not.
            self._list(Tried(change, f"passes, but {min(repairs)}", stayed=False))
            return False
        return self._compared(arguments, job, outcome.trace)

    def _can_finish(self, short: Trace, whole: Plan) -> bool:
        """Whether a run was cut short, and all of it would take a small part of the budget."""
        limits = list(filter(None, [whole.settings.batches, short.loader.length]))
        if not (short.cut_short and limits):
            return False
        loading = sum(each.seconds for each in short.passes)
        seconds = short.seconds + loading * min(limits) / (short.plan.settings.batches or 1)
        return seconds < _WHOLE_RUN * self.budget

    def _compared(self, arguments: Arguments, job: Job, trace: Trace) -> bool:
        change, caveats = spelled(arguments), list[str]()
        # The sampler decides what a map-style dataset gives, whatever is in flight.
        keeps_data = not trace.loader.workers or "batch_size" in arguments
        keeps_data |= self._found.code == "shm-exhausted" and not trace.loader.stream
        wrong = None
        if not keeps_data:
            faults = self._compare(job, trace, replace(self._caller, explains=False), caveats)
            wrong = next((each for each in faults if each.code not in self._settings.ignore), None)
            self._check_time(change)
        if wrong:
            stayed = wrong.code == self._found.code or None
            self._list(Tried(change, f"gives {wrong.code}: {wrong.headline}", stayed))
            return False
        outcome = "passes"
        if trace.cut_short:
            outcome += f" its first {count(trace.plan.settings.batches or 0, 'batch', 'batches')}"
        if caveats:
            outcome += ", but its samples could not all be compared"
        elif trace.plan.record and not keeps_data:
            outcome += ", and loses or repeats no sample"
        self._list(Tried(change, outcome, stayed=False, offered=dict(arguments)))
        return True

    def _try(
        self,
        change: str,
        plan: Plan,
        is_listed: bool = True,
        job: Job | None = None,
    ) -> Outcome:
        known = self._outcomes.get(change)
        is_known = known and known.plan == plan
        trace = known.trace if known and is_known else self._run(job or self._job, plan, change)
        other = None if trace.refusal else registry.cause(trace)
        is_replay = isinstance(plan.program, Replay)
        if other and self._is_same_fault(other):
            is_by_chance = plan.experiment.repeats and trace.delivered
            tried = Tried(change, "fails at times" if is_by_chance else "fails too", stayed=True)
        elif other or not (trace.finished and trace.loaders):
            why = other.headline if other else trace.refusal or "it did not reach the samples"
            tried = Tried(change, f"fails in another way: {why}", stayed=None)
        elif self._found.code == "data-mismatch" and is_replay and self._differs(trace):
            tried = Tried(change, "differs too", stayed=True)
        else:
            tried = Tried(change, "passes", stayed=False)
        if is_listed:
            self._list(tried)
        self._outcomes[change] = Outcome(plan, trace, tried.stayed)
        return self._outcomes[change]

    def _run(self, job: Job, plan: Plan, change: str | None = None) -> Trace:
        if self._stalls >= _STALLS or not self._caller.has_time():
            raise OverBudget
        trace = supervise(job, plan, LAUNCHERS[self._real.trainer], self._caller)
        self._stalls += bool(trace.stalled_for)
        if not (trace.finished or trace.surfaced or trace.crashed or trace.stalled_for):
            self._check_time(change)
        return trace

    def _check_time(self, change: str | None) -> None:
        if self._caller.must_stop():
            if change:
                self._list(Tried(change, "was not finished", stayed=None))
            raise OverBudget

    def _list(self, tried: Tried) -> None:
        """A later word on one change replaces the earlier one."""
        rows = {each.change: each for each in [*self._found.tried, tried]}
        self._found.tried = list(rows.values())

    def _is_same_fault(self, again: Finding) -> bool:
        found = self._found
        # The code that hid an error may be a script's, which an extra run leaves out.
        if again.code != found.code and found.code != "traceback-lost":
            return False
        # These show as different errors in a worker and in the training process.
        if found.code in ("collate-error", "open-files-exhausted", "shm-exhausted"):
            return True
        return _error_type(found) == _error_type(again)

    def _differs(self, trace: Trace) -> bool:
        if self._reference is None:
            plan = self._in_process(self._replay({}), self._batches_to_fault)
            if self._real.loader.stream:
                plan = replace(
                    plan, settings=replace(plan.settings, batches=self._settings.batches)
                )
            self._reference = self._run(self._job, plan)
        field, reference = self._found._field or "", self._reference
        if trace.loader.stream:
            given, right = ledger.Ledger.of(trace).rows, ledger.Ledger.of(reference).rows
            return bool(ledger.compare(given, right, ledger.Identity([field])).strays)
        for epoch in evidence.epochs_of(trace):
            got, expected = evidence.by_index(trace, epoch), evidence.by_index(reference, epoch)
            for index in got.keys() & expected.keys():
                pair = got[index], expected[index]
                is_equal = evidence.digest(pair[0], field) == evidence.digest(pair[1], field)
                if not (is_equal or evidence.differ_by_rounding(*pair, field)):
                    return True
        return False


def _error_type(found: Finding) -> str | None:
    return found._error.type if found._error else None
