"""The runs behind a sizing. `run.py` and `options.py` ask for them, in the controller.

Each stands for one rank, and has none of the user's limits. Measuring uses warm spawn, which is
quick, and confirming spawns as the settings ask. An unexpected fault raises `LoaderFailure`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.sizing.messages import MeasureSpeed
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Program, Train
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import backend_for, checked, measure

#: This limit is never reached. Setting one turns on the slow step and the memory meter.
_UNREACHABLE = 2**60


@dataclass(frozen=True)
class SizingRuns:
    job: Job
    #: The user's own, with their limits.
    settings: Settings
    backend: str
    caller: Caller

    @classmethod
    def of(cls, job: Job, settings: Settings, caller: Caller) -> SizingRuns:
        __tracebackhide__ = True
        quiet = replace(caller, relay_output=False, sizes_overflows=False)
        return cls(checked(job, settings), settings, backend_for(settings), quiet)

    def forked(self) -> SizingRuns:
        return replace(self, caller=replace(self.caller, usual_trainer="fork"))

    def metered(self, cell: Cell, batches: int | None = None) -> Trace:
        """A run whose prefetch is kept full. With `batches`, it is one epoch of that many."""
        __tracebackhide__ = True
        changes: dict[str, Any] = {"memory": _UNREACHABLE, "spawn": "warm"}
        if batches is not None:
            changes.update(batches=batches, epochs=1)
        return self._run(cell, Train(), **changes)

    def timed(self, cell: Cell, batches: int) -> Trace:
        return self._run(cell, MeasureSpeed(), batches=batches, epochs=1, spawn="warm")

    def passes(self, cell: Cell, shm: int) -> bool:
        try:
            self._run(cell, Train(), shm=shm)
        except LoaderFailure as failure:
            if failure.result.findings[0].code != "shm-exhausted":
                raise
            return False
        return True

    def _run(self, cell: Cell, program: Program, **changes: Any) -> Trace:
        __tracebackhide__ = True
        unlimited = replace(self.settings, shm=None, memory=None, worker_memory=None, ranks=1)
        plan = Plan(cell, replace(unlimited, **changes), self.backend, program)
        return measure(self.job, plan, self.caller)


def private_memory(trace: Trace) -> int:
    peak = trace.memory_peak
    return peak.total - peak.shared if peak else 0
