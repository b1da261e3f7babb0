"""Takes away from a failing loader all that the same fault can do without."""

from __future__ import annotations

import linecache
import time
from dataclasses import replace
from typing import Any

from pytest_dataloader.checks import judge
from pytest_dataloader.checks.text import own_frames
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN
from pytest_dataloader.model.codes import COMPARED, MEMORY
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.case import Case, Parts
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Extract, Program, Replay, Request, Survey
from pytest_dataloader.repro.shrink import minimal
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import Examined, examine
from pytest_dataloader.runner.extra_runs import for_current_loader
from pytest_dataloader.runner.launchers.kinds import FORK
from pytest_dataloader.runner.supervisor import supervise

#: Runs that must all fail for a fault to count as steady; and runs that measure a flaky one.
_STEADY, _FLAKY = 3, 10
_SHORT_STALL = 2.0
#: A silent fault is shown on this many batches.
_COMPARED_BATCHES = 8


def identity(found: Finding) -> tuple[object, ...]:
    """Equal for one fault in any cell: its code, exception type and origin."""
    error = found._error
    if not error or found.code.startswith(("unpicklable", "open-files", "shm")):
        return found.code, found._status, sorted(found.culprits)[:1]
    frames = own_frames(error.frames)
    # Within torch, a worker and the main process fail at different lines.
    origin = [
        (each.function, linecache.getline(each.file, each.line).strip())
        for each in frames[-1:]
        if found.code != "collate-error"
    ]
    return found.code, error.type, origin, error.message if error.type == "AttributeError" else None


class Reducer:
    def __init__(self, examined: Examined, found: Finding, caller: Caller) -> None:
        trace, self._found, self._caller = examined.trace, found, caller
        self._trace, info, settings = trace, trace.loader, trace.plan.settings
        self.job = replace(for_current_loader(examined.job, trace), keep=0)
        stall = min(settings.stall, max(_SHORT_STALL, 4 * trace.longest_wait))
        stall = stall if found.code == "hang" else settings.stall
        self._settings = replace(settings, spawn="warm", stall=stall, shm=None, ignore=())
        # A trial may name another method, unless the fault rests on the code's own choice of one.
        overrules = trace.start == trace.plan.cell.start
        self._settings = replace(self._settings, start_is_given=overrules, confirm=False)
        self._deadline = time.monotonic() + settings.repro_budget
        self._known: dict[str, bool] = {}
        self.is_silent = bool(found._claim) or (
            found.code in COMPARED and not found.without_workers
        )
        cell = trace.plan.cell
        self.original = self.case = Case(
            "fork" if cell.start == "main" else cell.start,
            info.workers,
            info.prefetch or 2,
            info.persistent,
            settings.epochs,
            None if trace.finished and not trace.cut_short else settings.batches,
        )
        #: Failures and runs, if the fault does not always occur.
        self.flaky: tuple[int, int] | None = None

    def job_for(self, case: Case) -> Job:
        callbacks: dict[str, Any] = {
            name: None for name in ("before_epoch", "step") if name in case.without
        }
        return replace(self.job, reduced_to=case, **callbacks)

    def run(self, case: Case, program: Program | None = None) -> Trace:
        settings = replace(self._settings, epochs=case.epochs, batches=case.batches)
        backend = self._trace.plan.backend if case.workers else None
        plan = Plan(case.cell, settings, backend, program or Replay())
        return supervise(self.job_for(case), plan, FORK, self._quiet())

    def ask(self, program: Survey | Extract) -> Any:
        """What the program finds in the whole loader. None if that cannot be built again."""
        plan = Plan(MAIN, replace(self._settings, open_files=None), program=program)
        return supervise(self.job, plan, FORK, self._quiet()).answer

    def _quiet(self) -> Caller:
        show = self._caller.progress
        state = f"reducing, trial {len(self._known)}"
        return Caller(
            None,
            (lambda _: show(state)) if show else None,
            relay_output=False,
            sizes_overflows=False,
        )

    def _occurs(self, case: Case) -> bool:
        if self.is_silent:
            settings = replace(self._settings, epochs=case.epochs, batches=case.batches)
            try:
                findings = examine(
                    self.job_for(case), case.cell, settings, self._quiet()
                ).result.findings
            except Exception:  # a callback that needs what was taken away
                return False
            found = next(iter(findings), None)
        else:
            found = judge.cause(self.run(case))
        return found is not None and identity(found) == identity(self._found)

    def _is_clean_alone(self, case: Case) -> bool:
        """What was taken away must not break the run with no workers, if that was sound."""
        if self._found.without_workers is not False or self.is_silent:
            return True
        alone = replace(case, workers=0, batches=min(case.batches or 8, 8))
        trace = self.run(alone)
        return trace.finished and not trace.failures

    def _take(self, case: Case) -> bool:
        """Moves to this case if it has the same fault."""
        if (key := repr(case)) not in self._known:
            if time.monotonic() > self._deadline:
                return False
            self._known[key] = case == self.case or (
                self._occurs(case) and self._is_clean_alone(case)
            )
        if self._known[key]:
            self.case = case
        return self._known[key]

    def reduce(self) -> None:
        if not self._trace.loaders:
            return
        # The failing batch alone comes first, so that the repeats below are short.
        if self._found._request is not None and not self.is_silent:
            self._take(replace(self.case, order=(self._found._request,), batches=None))
        if self._is_flaky():
            self.case = self.original
            return
        self._cell()
        self._take(replace(self.case, without=frozenset({"class"})))
        if self._found.code not in MEMORY and not self._trace.loader.stream:
            self._indices()
        self._parts()
        self._cell()

    def _is_flaky(self) -> bool:
        outcomes = [True]
        while (
            len(outcomes) < (_STEADY if all(outcomes) else _FLAKY)
            and time.monotonic() < self._deadline
        ):
            outcomes.append(self._occurs(self.case))
        if not all(outcomes):
            self.flaky = sum(outcomes), len(outcomes)
        return self.flaky is not None

    def _cell(self) -> None:
        if self._found.code == "memory-limit":
            return
        if self._found.without_workers:
            self._take(replace(self.case, workers=0, start="fork", prefetch=2, persistent=False))
        if self.case.workers and self._found.code != "cuda-in-worker":
            self._take(replace(self.case, start="fork"))
        for workers in (1, 2):
            if workers < self.case.workers and self._take(replace(self.case, workers=workers)):
                break
        for change in ({"epochs": 1}, {"persistent": False}, {"prefetch": 2}):
            self._take(replace(self.case, **change))

    def _history(self) -> tuple[Request, ...]:
        """The requests of the last epoch, up to the one at fault."""
        place, request = self._found._place, self._found._request
        epoch = place.epoch if place else 0
        made = sorted(
            (b for b in self._trace.batches if b.place.epoch == epoch), key=lambda b: b.place
        )
        requests = [
            b.request for b in made if b.request is not None and (not place or b.place < place)
        ]
        if self.is_silent:
            return tuple(requests[:_COMPARED_BATCHES])
        first = [0] if self._trace.loader.batched else 0
        return tuple([*requests, *([request] if request is not None else [])] or [first])

    def _indices(self) -> None:
        if self.case.order is None:
            self._take(replace(self.case, order=self._history(), batches=None))
        # A race, or the running out of something, shows only by chance on the fewest indices.
        racy = self._found.culprits and self._found.code == "data-mismatch"
        if self.case.order is None or racy or self._found.code == "open-files-exhausted":
            return
        order = minimal(
            self.case.order, lambda rest: self._take(replace(self.case, order=tuple(rest)))
        )
        if not self._trace.loader.batched or (
            self.is_silent and self._found.code != "data-mismatch"
        ):
            return

        def regrouped(pairs: list[tuple[int, Request]]) -> tuple[Request, ...]:
            batches: dict[int, list[Request]] = {}
            for batch, index in pairs:
                batches.setdefault(batch, []).append(index)
            return tuple(batches.values())

        pairs = [(batch, index) for batch, request in enumerate(order) for index in request]
        blamed = [pair for pair in pairs if pair[1] in self._found.indices]
        if blamed and self._take(replace(self.case, order=regrouped(blamed))):
            pairs = blamed
        minimal(pairs, lambda rest: self._take(replace(self.case, order=regrouped(rest))))

    def _parts(self) -> None:
        survey: Parts | None = self.ask(Survey())
        if not survey:
            return
        parts = [name for name in ("before_epoch", "step") if getattr(self.job, name)]
        if "class" in self.case.without:
            replaced = ("sampler", "drop_last") if self.case.order is not None else ()
            parts += [part for part in survey.options if part not in replaced]
        for part in parts:
            self._take(replace(self.case, without=self.case.without | {part}))
        if not self._take(replace(self.case, deleted=frozenset(survey.deletable))):
            for path in survey.deletable:
                self._take(replace(self.case, deleted=self.case.deleted | {path}))
        indices = self.case.indices(self._trace.loader.batched)
        for path, length in survey.long.items():
            if indices and path not in self.case.deleted and length > len(indices) + 4:
                self._take(replace(self.case, thinned=self.case.thinned | {path}))
