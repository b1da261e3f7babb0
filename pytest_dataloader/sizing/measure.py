"""The runs behind a sizing. Spawn is searched warm, and confirmed as the settings ask."""

from __future__ import annotations

import os
from dataclasses import replace

from pytest_dataloader.checks import text
from pytest_dataloader.checks.demand import Demand, describe_field
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN, Cell, cells_of, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.sizing import Option, Sizing
from pytest_dataloader.model.units import MIB, count, whole_mib, whole_pages
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import MeasureSpeed, Program, Train
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import backend_for, measure
from pytest_dataloader.runner.results import loader_runs
from pytest_dataloader.sizing import advice

#: A limit that is never reached. Setting one turns on the slow step and the memory meter.
_UNREACHABLE = 2**60
#: A minimum that fails its run grows by these factors, one after the other.
_GROWTH = (1.0, 1.02, 1.05, 1.1, 1.25, 1.5)
#: Batches that each row of the table runs, besides those in flight.
_ROW_BATCHES = 24
_MEMORY_HEADROOM = 1.1


def size_cell(job: Job, cell: Cell, settings: Settings, caller: Caller) -> Sizing:
    __tracebackhide__ = True
    return _Sizer(job, cell, settings, caller).sizing([])


def size_all(job: Job, settings: Settings, caller: Caller) -> Sizing:
    """For the cell that needs most. One that fails for another reason becomes a caveat."""
    __tracebackhide__ = True
    cells = [cell for cell in cells_of(settings) if not why_unavailable(cell)]
    sizers, failures = [], []
    for cell in [cell for cell in cells if cell != MAIN] or cells:
        try:
            sizers.append(_Sizer(job, cell, settings, caller))
        except LoaderFailure as failure:
            failures.append(failure)
    if not sizers:
        raise (
            failures[0]
            if failures
            else UsageError("no start method that was asked for exists here")
        )
    most = max(sizer.trace.shm_peak for sizer in sizers)
    chosen = next(sizer for sizer in sizers if sizer.trace.shm_peak >= most - 64 * 1024)
    return chosen.sizing([f"not sized: {str(each).splitlines()[0]}" for each in failures])


class _Sizer:
    def __init__(self, job: Job, cell: Cell, settings: Settings, caller: Caller) -> None:
        __tracebackhide__ = True
        sources.check_job(job)
        self._job, self._settings, self._caller = (
            job,
            settings,
            replace(caller, relay_output=False, sizes_overflows=False),
        )
        self._backend = backend_for(settings)
        self._free = replace(settings, shm=None, memory=None, worker_memory=None, ranks=1)
        self.trace = self._run(cell, replace(self._free, memory=_UNREACHABLE, spawn="warm"))
        self._cell, self._demand = cell, Demand.of(self.trace)
        self._is_one_loader = len(self.trace.loaders) == 1 and not isinstance(job.source, Script)

    def _run(self, cell: Cell, settings: Settings, program: Program | None = None) -> Trace:
        __tracebackhide__ = True
        plan = Plan(cell, settings, self._backend, program or Train())
        return measure(self._job, plan, self._caller)

    def _passes(self, cell: Cell, shm: int) -> bool:
        try:
            self._run(cell, replace(self._free, shm=shm))
        except LoaderFailure as failure:
            if failure.result.findings[0].code != "shm-exhausted":
                raise
            return False
        return True

    def _minimum(self) -> tuple[int, bool]:
        peak = self.trace.shm_peak
        if not peak or self._backend == "estimated":
            return peak, not peak
        for growth in _GROWTH:
            if self._passes(self._cell, size := whole_pages(int(peak * growth))):
                return size, True
        return peak, False

    def sizing(self, caveats: list[str]) -> Sizing:
        trace, demand, ranks = self.trace, self._demand, self._settings.ranks
        minimum, confirmed = self._minimum()
        recommended = replace(demand, peak=max(demand.peak, minimum)).recommended(ranks)
        caveats += trace.caveats
        private = self._private_memory(trace)
        if trace.cut_short:
            caveats.append(f"only {count(trace.delivered, 'batch', 'batches')} were seen")
        if self._backend == "estimated":
            caveats.append("shared memory was estimated from the batches")
        field = demand.largest_field
        sizing = Sizing(
            cell=text.cell_of(replace(trace, current=demand.loader.number)),
            backend=self._backend,
            ranks=ranks,
            minimum=minimum * ranks,
            confirmed=confirmed,
            recommended=recommended,
            memory=whole_mib(private * _MEMORY_HEADROOM * ranks + recommended) * MIB,
            largest_batch=demand.most,
            largest_field=describe_field(field) if field else None,
            in_flight=demand.in_flight,
            loaders=loader_runs(trace),
            limit=self._settings.shm,
            caveats=caveats,
        )
        if (limit := self._settings.share(sizing.limit)) and sizing.cell.workers:
            self._find_what_fits(sizing, limit)
        sizing.snippets = advice.snippets(sizing)
        sizing.text = advice.describe(sizing)
        return sizing

    @staticmethod
    def _private_memory(trace: Trace) -> int:
        peak = trace.memory_peak
        return peak.total - peak.shared if peak else 0

    def _choices(self) -> list[Cell]:
        own, settings = self._demand.loader, self._settings
        most = max(own.workers or 1, min(os.cpu_count() or 1, 8))
        workers = settings.workers or {own.workers or 1, *(2**n for n in range(most.bit_length()))}
        prefetch = settings.prefetch or {own.prefetch or 1, 1, 2}
        return [
            replace(self._cell, workers=w, prefetch=p)
            for w in sorted(workers)
            if w
            for p in sorted(prefetch)
        ]

    def _find_what_fits(self, sizing: Sizing, limit: int) -> None:
        # The rows are many, and a fork shows their sizes and speeds as well as a fresh trainer.
        caller, self._caller = self._caller, replace(self._caller, usual_trainer="fork")
        options = [self._option(cell, limit) for cell in [MAIN, *self._choices()]]
        self._caller = caller
        for option in sorted(options[1:], key=lambda each: -each.samples_per_second):
            if option.fits:
                if self._passes(
                    replace(self._cell, workers=option.workers, prefetch=option.prefetch), limit
                ):
                    sizing.best = option
                    break
                options[options.index(option)] = replace(option, fits=False)
        sizing.options = options
        if not sizing.best and options[1].shm > limit:
            sizing.batch_size = self._demand.fitting_batch_size(limit, prefetched=1)

    def _option(self, cell: Cell, limit: int) -> Option:
        loader = self._demand.loader
        in_flight = (cell.workers or 0) * (cell.prefetch or 0) + self._demand.held
        batches = min(_ROW_BATCHES + in_flight, self._settings.batches or 2**62)
        short = replace(self._free, batches=batches, epochs=1, spawn="warm")
        # Only a whole run shows which of several loaders live together.
        whole = replace(self._free, spawn="warm")
        paced = self._run(
            cell, replace(short if self._is_one_loader else whole, memory=_UNREACHABLE)
        )
        # A short run may not meet the largest batches, but the first run did.
        window = (
            paced.shm_base + self.trace.fullest_window(loader, in_flight) if cell.workers else 0
        )
        shm = max(paced.shm_peak, window)
        memory = self._private_memory(paced) + shm
        within = memory <= (self._settings.share(self._settings.memory) or memory)
        speed = _samples_per_second(self._run(cell, short, MeasureSpeed()))
        return Option(cell.workers or 0, cell.prefetch, shm, memory, speed, shm <= limit and within)


def _samples_per_second(trace: Trace) -> float:
    """From the first batch on, so start-up is left out; each worker has made one by then."""
    if not trace.passes:
        return 0.0
    done = max(trace.passes, key=lambda each: each.batches)
    samples = [batch.samples for batch in trace.batches if batch.place.loader == done.loader]
    if not (samples and done.seconds):
        return 0.0
    each = sum(samples) / len(samples)
    return round(each * max(1, done.batches - max(1, trace.loader.workers)) / done.seconds, 1)
