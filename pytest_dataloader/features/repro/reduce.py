"""Takes away from a failing loader all that the same fault can do without.

`candidates.py` drives it, in the controller. Each trial is a run in a forked trainer, which applies
a `Case` to its own copy of the loader. `Reducer.case` only ever moves to a case that has shown the
same fault, so the search may stop at any moment, as it does when its time is spent.
"""

from __future__ import annotations

import linecache
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pytest_dataloader.checks import registry
from pytest_dataloader.checks.text import own_frames
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro.messages import Case, Extract, Parts, Survey
from pytest_dataloader.features.repro.proofs.loud import opening_words
from pytest_dataloader.features.repro.script import USUAL_PREFETCH
from pytest_dataloader.features.repro.shrink import minimal
from pytest_dataloader.model.cell import MAIN
from pytest_dataloader.model.codes import COMPARED, MEMORY
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import CALLBACKS, Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Program, Replay, Request, keys_in
from pytest_dataloader.protocol.progress import Answer
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import Examined, examine
from pytest_dataloader.runner.extra_runs import for_current_loader
from pytest_dataloader.runner.launchers.fresh import CannotStart
from pytest_dataloader.runner.launchers.kinds import QUICKEST
from pytest_dataloader.runner.supervisor import supervise

#: A fault counts as steady if this many runs all fail.
_STEADY_RUNS = 3
#: This many runs measure how often a flaky one occurs.
_FLAKY_RUNS = 10
#: Each trial of a hang waits out the stall. It is cut to this many seconds, or to this many times
#: the longest wait for a batch that did come.
_SHORT_STALL = 2.0
_STALL_FACTOR = 4
#: This many batches show that a case is sound with no workers.
_BATCHES_ALONE = 8
#: Thinning an attribute is worth a trial if it takes away more rows than this.
_FEW_ROWS = 4
#: A longer list cannot be written as source, so it is worth a search for the rows that matter.
_MANY_ROWS = 48
#: That search takes no more trials than this for one attribute.
_MOST_ROW_TRIALS = 64
#: These faults may lie in a row, and show at once, so a trial is cheap.
_FAULTS_OF_ROWS = ("dataset-error", "collate-error", "worker-crash", "traceback-lost")
#: A silent fault is shown on this many batches.
_COMPARED_BATCHES = 8


def identity(found: Finding) -> tuple[object, ...]:
    """Equal for one fault in any cell: its code, exception type and origin."""
    error = found._error
    if not error or found.code.startswith(("unpicklable", "open-files", "shm")):
        return found.code, found._status, sorted(found.culprits)[:1]
    origin = []
    frames = own_frames(error.frames)
    # Within torch's collate, a worker and the main process fail at different lines.
    if frames and found.code != "collate-error":
        last = frames[-1]
        origin.append((last.function, linecache.getline(last.file, last.line).strip()))
    # Deleting an attribute makes another `AttributeError`, perhaps on the same line.
    message = error.message if error.type == "AttributeError" else None
    return found.code, error.type, origin, message


def _trial_settings(trace: Trace, found: Finding) -> Settings:
    settings = trace.plan.settings
    stall = settings.stall
    if found.code == "hang":
        stall = min(stall, max(_SHORT_STALL, _STALL_FACTOR * trace.longest_wait))
    # A trial may name another method, unless the fault rests on the code's own choice of one.
    overrules = trace.start == trace.plan.cell.start
    return replace(
        settings,
        spawn="warm",
        stall=stall,
        shm=None,
        ignore=(),
        start_is_given=overrules,
        confirm=False,
        resume=(settings.resume or (found._stop[1],)) if found._stop else (),
        resume_workers=None,
        resume_world_size=None,
        unset=(),
    )


def _whole_case(trace: Trace) -> Case:
    start, settings = trace.plan.cell.start, trace.plan.settings
    read_to_the_end = trace.finished and not trace.cut_short
    return Case(
        start=QUICKEST_START if start == "main" else start,
        workers=trace.loader.workers,
        prefetch=trace.loader.prefetch or USUAL_PREFETCH,
        persistent=trace.loader.persistent,
        epochs=settings.epochs,
        batches=None if read_to_the_end else settings.batches,
        world_size=settings.world_size,
    )


def _key(case: Case) -> str:
    """A script leaves out a limit on batches that it does not need."""
    return repr(replace(case, batches=None))


def _regrouped(pairs: list[tuple[int, Request]]) -> tuple[Request, ...]:
    """Makes requests again from pairs of a batch's number and an index."""
    batches: dict[int, list[Request]] = {}
    for batch, index in pairs:
        batches.setdefault(batch, []).append(index)
    return tuple(batches.values())


class Reducer:
    def __init__(self, examined: Examined, found: Finding, caller: Caller) -> None:
        self._trace, self._found, self._caller = examined.trace, found, caller
        if found._loader is not None and not examined.job.script:
            self._trace = replace(self._trace, current=found._loader)
        self._settings = _trial_settings(self._trace, found)
        self._deadline = time.monotonic() + self._settings.repro_budget
        #: Whether each case that was tried has the fault, by the case's repr.
        self._known: dict[str, bool] = {}
        #: How the fault looked in each case that had it, by the case's `_key`.
        self._met: dict[str, Finding] = {}
        self.job = replace(for_current_loader(examined.job, self._trace), keep=0)
        # A script holds a hook only if the fault rests on it.
        if not found._in_hooks:
            self.job = replace(self.job, each_sample=None)
        if not (found._in_hooks or "sample_id" in (found._field or "")):
            self.job = replace(self.job, sample_id=None)
        needs_comparison = found.code in COMPARED and not found.without_workers
        self.is_silent = (
            bool(found._claim or found._stop or found._between_ranks) or needs_comparison
        )
        self.original = _whole_case(self._trace)
        #: The simplest case so far.
        self.case = self.original
        #: Failures and runs, if the fault does not always occur.
        self.flaky: tuple[int, int] | None = None

    def job_for(self, case: Case) -> Job:
        left_out: dict[str, Any] = {name: None for name in CALLBACKS if name in case.without}
        return replace(self.job, reduced_to=case, **left_out)

    def _settings_for(self, case: Case) -> Settings:
        return replace(
            self._settings, epochs=case.epochs, batches=case.batches, world_size=case.world_size
        )

    def run(self, case: Case, program: Program | None = None) -> Trace:
        backend = self._trace.plan.backend if case.workers else None
        plan = Plan(case.cell, self._settings_for(case), backend, program or Replay())
        return self._supervise(self.job_for(case), plan)

    def ask(self, program: Survey | Extract) -> Any:
        """What the program finds in the whole loader. None if that cannot be built again."""
        case = program.case if isinstance(program, Extract) else self.case
        settings = replace(self._settings, open_files=None, world_size=case.world_size)
        answer = self._supervise(self.job, Plan(MAIN, settings, program=program)).last(Answer)
        return answer and answer.value

    def _supervise(self, job: Job, plan: Plan) -> Trace:
        try:
            return supervise(job, plan, QUICKEST, self._quiet())
        except CannotStart:
            # A system that cannot fork has no way to run this source, so the trial shows nothing.
            return Trace(plan)

    def _quiet(self) -> Caller:
        def show_trial(_: str) -> None:
            if self._caller.progress:
                self._caller.progress(f"reducing, trial {len(self._known)}")

        return Caller(None, show_trial, relay_output=False, sizes_overflows=False, explains=False)

    def _occurs(self, case: Case) -> bool:
        found = self._fault_of(case)
        if found is None or identity(found) != identity(self._found):
            return False
        if found._between_ranks != self._found._between_ranks:
            return False
        if opening_words(found) != opening_words(self._found):
            return False
        self._met[_key(case)] = found
        return True

    def as_met_in(self, case: Case) -> Finding:
        """With fewer samples or no workers, torch may word the same error in another way."""
        met = self._met.get(_key(case))
        if not (met and met._error):
            return self._found
        return replace(met, without_workers=self._found.without_workers)

    def _fault_of(self, case: Case) -> Finding | None:
        if not self.is_silent:
            return registry.cause(self.run(case))
        job, settings = self.job_for(case), self._settings_for(case)
        try:
            examined = examine(job, case.cell, settings, self._quiet())
        except Exception:
            # A callback may need what was taken away.
            return None
        return next(iter(examined.result.findings), None)

    def _is_clean_alone(self, case: Case) -> bool:
        """What was taken away must not break the run with no workers, if that was sound."""
        if self._found.without_workers is not False or self.is_silent:
            return True
        alone = replace(
            case, workers=0, batches=min(case.batches or _BATCHES_ALONE, _BATCHES_ALONE)
        )
        trace = self.run(alone)
        return trace.finished and not trace.failures

    def _try(self, **changes: Any) -> bool:
        """Moves to the case with these changes, if that has the same fault."""
        case = replace(self.case, **changes)
        if any(map(keys_in, case.order or ())):
            # A script cannot spell out a sampler's objects, so it keeps the sampler.
            return False
        key = repr(case)
        if key not in self._known:
            if not self._has_time():
                return False
            is_same = case == self.case
            self._known[key] = is_same or (self._occurs(case) and self._is_clean_alone(case))
        if self._known[key]:
            self.case = case
        return self._known[key]

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def reduce(self) -> None:
        if not self._trace.loaders:
            return
        # The failing batch alone comes first, so that the repeats below are short.
        if self._found._request is not None and not self.is_silent:
            self._try(order=(self._found._request,), batches=None)
        self.flaky = self._measure_flakiness()
        if self.flaky:
            # A trial that passes would prove nothing.
            self.case = self.original
            return
        self._simplify_cell()
        if self._found._stop or self._found._between_ranks:
            # A saved state, or a rank's share, is made of the loader's class, its sampler and its
            # dataset's attributes.
            return
        self._try(without=frozenset({"class"}))
        if self._found.code not in MEMORY and not self._trace.loader.stream:
            self._drop_indices()
        if parts := self.ask(Survey()):
            self._drop_options(parts)
            self._drop_attributes(parts)
            self._drop_rows(parts)
        # With less left, a simpler cell may do that did not before.
        self._simplify_cell()

    def _measure_flakiness(self) -> tuple[int, int] | None:
        # The cell's own run was the first failure.
        failures, runs, wanted = 1, 1, _STEADY_RUNS
        while runs < wanted and self._has_time():
            runs += 1
            if self._occurs(self.case):
                failures += 1
            else:
                wanted = _FLAKY_RUNS
        return None if failures == runs else (failures, runs)

    def _simplify_cell(self) -> None:
        if self._found.code == "memory-limit":
            return
        for fewer in (1, 2):
            if fewer < self.case.world_size and self._try(world_size=fewer):
                break
        if self._found.without_workers or self._found._between_ranks:
            self._try(workers=0, start=QUICKEST_START, prefetch=USUAL_PREFETCH, persistent=False)
        # Under fork, CUDA fails in another way than under the cell's own method.
        if self.case.workers and self._found.code != "cuda-in-worker":
            self._try(start=QUICKEST_START)
        for workers in (1, 2):
            if workers < self.case.workers and self._try(workers=workers):
                break
        self._try(epochs=1)
        self._try(persistent=False)
        self._try(prefetch=USUAL_PREFETCH)

    def _history(self) -> tuple[Request, ...]:
        """The requests of the last epoch, up to the one at fault."""
        place = self._found._place
        epoch = place.epoch if place else 0
        batches = [batch for batch in self._trace.batches if batch.place.epoch == epoch]
        if place:
            batches = [batch for batch in batches if batch.place < place]
        batches.sort(key=lambda batch: batch.place)
        requests = [batch.request for batch in batches if batch.request is not None]
        if self.is_silent:
            return tuple(requests[:_COMPARED_BATCHES])
        if self._found._request is not None:
            requests.append(self._found._request)
        if not requests:
            requests.append([0] if self._trace.loader.batched else 0)
        return tuple(requests)

    def _drop_indices(self) -> None:
        found = self._found
        if self.case.order is None:
            self._try(order=self._history(), batches=None)
        # A race, or the running out of something, shows only by chance on the fewest indices.
        is_race = found.culprits and found.code == "data-mismatch"
        if self.case.order is None or is_race or found.code == "open-files-exhausted":
            return
        order = minimal(self.case.order, lambda rest: self._try(order=tuple(rest)))
        needs_whole_batches = self.is_silent and found.code != "data-mismatch"
        if self._trace.loader.batched and not needs_whole_batches:
            self._drop_within_batches(order)

    def _drop_within_batches(self, order: list[Request]) -> None:
        pairs = [(batch, index) for batch, request in enumerate(order) for index in request]
        blamed = [(batch, index) for batch, index in pairs if index in self._found.indices]
        if blamed and self._try(order=_regrouped(blamed)):
            pairs = blamed
        minimal(pairs, lambda rest: self._try(order=_regrouped(rest)))

    def _drop_options(self, parts: Parts) -> None:
        names = [name for name in CALLBACKS if getattr(self.job, name)]
        # Only a plain `DataLoader` can be built again with fewer options.
        if "class" in self.case.without:
            names += parts.options
        for name in names:
            is_replaced = self.case.order is not None and name in ("sampler", "drop_last")
            if not is_replaced:
                self._try(without=self.case.without | {name})

    def _drop_attributes(self, parts: Parts) -> None:
        if not self._try(deleted=frozenset(parts.deletable)):
            for path in parts.deletable:
                self._try(deleted=self.case.deleted | {path})
        indices = self.case.indices(self._trace.loader.batched)
        for path, length in parts.long.items():
            if indices and path not in self.case.deleted and length > len(indices) + _FEW_ROWS:
                self._try(thinned=self.case.thinned | {path})

    def _drop_rows(self, parts: Parts) -> None:
        """For a stream, and for a dataset that another one indexes, as a `Subset` does."""
        if self._found.code not in _FAULTS_OF_ROWS:
            return
        fewest = 1 if self._trace.loader.stream else _MANY_ROWS
        for path in parts.lists:
            is_whole = path not in self.case.deleted | self.case.thinned
            if is_whole and parts.long[path] > fewest:
                self._drop_rows_of(path, range(parts.long[path]))

    def _drop_rows_of(self, path: str, positions: range) -> None:
        others = self.case.rows
        last_trial = len(self._known) + _MOST_ROW_TRIALS

        def suffice(kept: Iterable[int]) -> bool:
            return self._try(rows=(*others, (path, tuple(kept))))

        def is_spent() -> bool:
            return len(self._known) >= last_trial or not self._has_time()

        if suffice(positions):
            minimal(positions, suffice, is_spent)
