"""The checks, and the two ways to declare one.

A check is a function in any module of this package. `on_trace` declares one that judges the
cell's own run. `on_extra_runs` declares one that looks for a fault which raises nothing, and asks
for the runs that it needs to compare. No other list of the checks is kept.

On a trace, the orders run from causes to symptoms: limits from 10, CUDA at 40, start-up from 50,
errors and crashes from 60, hangs and bad endings from 70, and all the rest from 80.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding

Judge = Callable[[Trace], Finding | None]
#: Is given the cell's run, the maker of extra runs, and a list to add caveats to.
Compare = Callable[[Trace, ExtraRuns, list[str]], Iterable[Finding | None]]


@dataclass(frozen=True)
class TraceCheck:
    judge: Judge
    #: The lowest check that finds something names the cause. The others' faults are its symptoms.
    order: int
    codes: tuple[str, ...]
    #: The codes for which the run is repeated with no workers, to say whether it needs them.
    tried_alone: tuple[str, ...]


@dataclass(frozen=True)
class ComparingCheck:
    compare: Compare
    #: Each costs runs, so the likeliest cause is the lowest, and the first finding ends the search.
    order: int
    codes: tuple[str, ...]
    #: Whether there is anything to look for in this loader's run.
    applies: Callable[[Trace], bool]


_trace_checks: list[TraceCheck] = []
_comparing_checks: list[ComparingCheck] = []


def on_trace(
    order: int, *codes: str, tried_alone: tuple[str, ...] = ()
) -> Callable[[Judge], Judge]:
    def declare(judge: Judge) -> Judge:
        _trace_checks.append(TraceCheck(judge, order, codes, tried_alone))
        return judge

    return declare


def on_extra_runs(
    order: int, *codes: str, applies: Callable[[Trace], bool]
) -> Callable[[Compare], Compare]:
    def declare(compare: Compare) -> Compare:
        _comparing_checks.append(ComparingCheck(compare, order, codes, applies))
        return compare

    return declare


@functools.cache
def import_checks() -> None:
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def trace_checks() -> list[TraceCheck]:
    import_checks()
    return sorted(_trace_checks, key=lambda check: check.order)


def comparing_checks() -> list[ComparingCheck]:
    import_checks()
    return sorted(_comparing_checks, key=lambda check: check.order)
