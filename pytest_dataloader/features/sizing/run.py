"""Finds how much /dev/shm and memory a loader needs.

The fixture, the command and the library call it, in the controller. One run with no limit gives the
peak. A minimum is called confirmed only after a run at exactly that size has passed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from pytest_dataloader.checks import text
from pytest_dataloader.checks.resources.demand import Demand, describe_field
from pytest_dataloader.features.sizing import wording
from pytest_dataloader.features.sizing.measurements import SizingRuns, private_memory
from pytest_dataloader.features.sizing.options import OptionTable
from pytest_dataloader.features.sizing.result import Sizing
from pytest_dataloader.model.cell import MAIN, Cell, cells_of, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.units import KIB, MIB, count, show_size, whole_mib, whole_pages
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.runner import looks, results
from pytest_dataloader.runner.caller import Caller

#: A minimum that fails its run grows by these factors, one after the other.
_GROWTH = (1.0, 1.02, 1.05, 1.1, 1.25, 1.5)
#: Private memory varies a little from run to run.
_MEMORY_HEADROOM = 1.1
#: Peaks that are this close count as equal, so that noise does not choose the cell.
_SAME_PEAK = 64 * KIB
_UNFINISHED = "the command did not finish, so the loader may need more, and rows may be missing"

#: Is given a line on each figure as it is measured, and all that is known by then.
Tell = Callable[[str, Sizing], None]


def _tell_nobody(line: str, so_far: Sizing) -> None:
    pass


def size_cell(job: Job, cell: Cell, settings: Settings, caller: Caller) -> Sizing:
    __tracebackhide__ = True
    return _Sizer(job, cell, settings, caller).sizing([], _tell_nobody)


def size_all(job: Job, settings: Settings, caller: Caller, tell: Tell = _tell_nobody) -> Sizing:
    """For the cell that needs most. One that fails for another reason becomes a caveat."""
    __tracebackhide__ = True
    cells = [cell for cell in cells_of(settings) if not why_unavailable(cell)]
    sizers: list[_Sizer] = []
    failures = []
    for cell in [cell for cell in cells if cell != MAIN] or cells:
        try:
            sizers.append(_Sizer(job, cell, settings, caller))
        except LoaderFailure as failure:
            failures.append(failure)
        else:
            peak = show_size(sizers[-1].trace.shm_peak * settings.ranks)
            tell(f"{cell.id}: peak {peak}", _unfinished(_neediest(sizers).unconfirmed()))
    if not sizers and failures:
        raise failures[0]
    if not sizers:
        raise UsageError("no start method that was asked for exists here")
    caveats = [f"not sized: {str(each).splitlines()[0]}" for each in failures]
    return _neediest(sizers).sizing(caveats, tell)


def _neediest(sizers: list[_Sizer]) -> _Sizer:
    most = max(sizer.trace.shm_peak for sizer in sizers)
    return next(sizer for sizer in sizers if sizer.trace.shm_peak >= most - _SAME_PEAK)


def _worded(sizing: Sizing) -> Sizing:
    sizing.snippets = wording.snippets(sizing)
    sizing.text = wording.describe(sizing)
    return sizing


def _unfinished(sizing: Sizing) -> Sizing:
    return _worded(replace(sizing, complete=False, caveats=[_UNFINISHED, *sizing.caveats]))


class _Sizer:
    """Makes its first run at once, so that cells can be compared before one is sized in full."""

    def __init__(self, job: Job, cell: Cell, settings: Settings, caller: Caller) -> None:
        __tracebackhide__ = True
        self._cell, self._settings = cell, settings
        self._runs = SizingRuns.of(job, settings, caller)
        self.trace = self._runs.metered(cell)
        self._traces = [self.trace]
        self._loaders = results.loader_runs(self.trace)
        if self.trace.start == "fork" and looks.wants_second_epoch(self.trace):
            self._count_second_epoch()
        self._demand = Demand.of(self.trace)

    def _count_second_epoch(self) -> None:
        """Its forked workers keep alive the batch that the loop still held."""
        runs = replace(self._runs, settings=looks.with_second_epoch(self._settings, self.trace))
        # A check reports what goes wrong in it. Here the first epoch is still worth its figure.
        with contextlib.suppress(LoaderFailure):
            trace = runs.metered(self._cell)
            self._traces.append(trace)
            if trace.shm_peak > self.trace.shm_peak + _SAME_PEAK:
                self._runs, self.trace = runs, trace

    def sizing(self, caveats: list[str], tell: Tell) -> Sizing:
        sizing = self._figures(*self._minimum(), caveats)
        tell(f"minimum: {show_size(sizing.minimum)}", _unfinished(sizing))
        limit = self._settings.share(sizing.limit)
        if limit and self._demand.loader.workers:
            table = OptionTable(self._runs, self._cell, self._traces, limit)
            table.fill_in(sizing, lambda row: tell(wording.row_in_words(row), _unfinished(sizing)))
        return _worded(sizing)

    def unconfirmed(self) -> Sizing:
        return self._figures(self.trace.shm_peak, False, [])

    def _figures(self, minimum: int, confirmed: bool, caveats: list[str]) -> Sizing:
        trace, demand, ranks = self.trace, self._demand, self._settings.ranks
        recommended = replace(demand, peak=max(demand.peak, minimum)).recommended(ranks)
        memory = private_memory(trace) * _MEMORY_HEADROOM * ranks + recommended
        field = demand.largest_field
        return Sizing(
            cell=text.cell_of(replace(trace, current=demand.loader.number)),
            backend=self._runs.backend,
            ranks=ranks,
            minimum=minimum * ranks,
            confirmed=confirmed,
            recommended=recommended,
            memory=whole_mib(memory) * MIB,
            largest_batch=demand.most,
            largest_field=describe_field(field) if field else None,
            in_flight=demand.in_flight,
            loaders=self._loaders,
            stopped=results.where_stopped(trace),
            dropped=results.dropped_files(trace),
            limit=self._settings.shm,
            caveats=[*caveats, *self._caveats()],
        )

    def _minimum(self) -> tuple[int, bool]:
        """The size for one rank, and whether a run has confirmed it."""
        peak = self.trace.shm_peak
        if not peak:
            return 0, True
        if self._runs.backend == "estimated":
            return peak, False
        for growth in _GROWTH:
            size = whole_pages(int(peak * growth))
            if self._runs.passes(self._cell, size):
                return size, True
        return peak, False

    def _caveats(self) -> list[str]:
        caveats = [*self.trace.caveats, *results.unread_loaders(self.trace)]
        if self.trace.cut_short:
            caveats.append(f"only {count(self.trace.delivered, 'batch', 'batches')} were seen")
        if note := self._demand.pin_note:
            caveats.append(note)
        if self._runs.backend == "estimated":
            caveats.append("shared memory was estimated from the batches")
        return caveats
