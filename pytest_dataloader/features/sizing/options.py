"""Finds which `num_workers` and `prefetch_factor` fit in a given /dev/shm, and how fast each is.

`run.py` calls it, in the controller, when the user gave a limit. The table's rows come from
short runs. The setting that is recommended has also passed a whole run under the limit.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from pytest_dataloader.checks.resources.demand import Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.sizing.measurements import SizingRuns, private_memory
from pytest_dataloader.features.sizing.result import Option, Sizing
from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.runner import looks

#: Each row runs this many batches, besides those in flight.
_ROW_BATCHES = 24
#: Each row costs two runs, so no more workers are tried unless the loader has more.
_MOST_WORKERS = 8


class OptionTable:
    def __init__(self, runs: SizingRuns, cell: Cell, whole: list[Trace], limit: int) -> None:
        """`whole` has the runs that were made with the loader's own settings."""
        self._runs, self._cell, self._first_run, self._limit = runs, cell, whole[0], limit
        # The rows are many, and a fork shows their sizes and speeds as well as a fresh trainer.
        self._row_runs = runs.forked()
        self._settings = runs.settings
        self._demands = [Demand.of(trace) for trace in whole]
        self._demand = max(self._demands, key=lambda demand: demand.peak)
        self._has_later_epochs = runs.settings.epochs > 1 or looks.wants_second_epoch(whole[0])

    def fill_in(self, sizing: Sizing, on_row: Callable[[Option], None]) -> None:
        rows, seen = [], list(self._demands)
        for cell in [MAIN, *self._cells()]:
            metered = self._meter(cell)
            speed = _samples_per_second(self._row_runs.timed(cell, self._batches_for(cell)))
            rows.append((cell, metered, speed))
            seen.append(Demand.of(metered))
            # This run may have met a larger batch, which raises the earlier rows too.
            sizing.options = [self._option(*row, seen) for row in rows]
            on_row(sizing.options[-1])
        alone, *options = sizing.options
        fitting = [option for option in options if option.fits]
        for option in sorted(fitting, key=lambda each: -each.samples_per_second):
            cell = replace(self._cell, workers=option.workers, prefetch=option.prefetch)
            if self._runs.passes(cell, self._limit):
                sizing.best = option
                break
            options[options.index(option)] = replace(option, fits=False)
        sizing.options = [alone, *options]
        # If even the first row, which is the smallest, overflows, only a smaller batch helps.
        if not sizing.best and options[0].shm > self._limit:
            demand = _with_largest_of(self._demand, seen)
            sizing.batch_size = demand.fitting_batch_size(self._limit, prefetched=1)

    def _cells(self) -> list[Cell]:
        """The settings that were asked for, or else the usual ones and the loader's own."""
        own_workers = self._demand.loader.workers or 1
        most = max(own_workers, min(os.cpu_count() or 1, _MOST_WORKERS))
        powers_of_two = [2**exponent for exponent in range(most.bit_length())]
        worker_counts = self._settings.workers or {own_workers, *powers_of_two}
        prefetches = self._settings.prefetch or {self._demand.loader.prefetch or 1, 1, 2}
        return [
            replace(self._cell, workers=workers, prefetch=prefetch)
            for workers in sorted(worker_counts)
            if workers
            for prefetch in sorted(prefetches)
        ]

    def _batches_for(self, cell: Cell) -> int:
        batches = _ROW_BATCHES + (cell.workers or 0) * (cell.prefetch or 0) + self._demand.held
        return min(batches, self._settings.batches or batches)

    def _meter(self, cell: Cell) -> Trace:
        # Only a whole run shows which of several loaders live together.
        batches = self._batches_for(cell) if self._is_one_loader() else None
        return self._row_runs.metered(cell, batches)

    def _option(self, cell: Cell, metered: Trace, speed: float, seen: list[Demand]) -> Option:
        shm = metered.shm_peak
        if cell.workers:
            shm = max(shm, self._shm_at_worst(_with_largest_of(Demand.of(metered), seen)))
        memory = private_memory(metered) + shm
        return Option(cell.workers or 0, cell.prefetch, shm, memory, speed, self._fits(shm, memory))

    def _shm_at_worst(self, row: Demand) -> int:
        """Which batches are in flight together is luck, so each counts as the largest."""
        info, carried = row.loader, 0
        if self._has_later_epochs:
            carried = info.carried_in_shm
        # A later epoch's forked workers keep alive what the loop held when they started.
        kept = carried if info.start == "fork" and not info.persistent else 0
        in_flight = info.prefetched + max(self._demand.held, info.held_in_shm + kept)
        if info.length:
            in_flight = min(in_flight, info.length + carried)
        more = max(0, in_flight - row.in_flight)
        ranks = [row, *row.others]
        return sum(each.base + each.beside + each.at_worst + more * each.most for each in ranks)

    def _is_one_loader(self) -> bool:
        return len(self._first_run.loaders) == 1 and not self._runs.job.script

    def _fits(self, shm: int, memory: int) -> bool:
        memory_limit = self._settings.share(self._settings.memory)
        if memory_limit and memory > memory_limit:
            return False
        return shm <= self._limit


def _with_largest_of(demand: Demand, seen: list[Demand]) -> Demand:
    """One run may not meet the largest batch that another did."""
    own = (each for each in seen if each.loader.number == demand.loader.number)
    return replace(demand, largest=max(own, key=lambda each: each.most).largest)


def _samples_per_second(trace: Trace) -> float:
    """From the first batch on, so start-up is left out; each worker has made one by then."""
    if not trace.passes:
        return 0.0
    longest = max(trace.passes, key=lambda each: each.batches)
    samples = [batch.samples for batch in trace.batches if batch.place.loader == longest.loader]
    if not (samples and longest.seconds):
        return 0.0
    per_batch = sum(samples) / len(samples)
    made_at_start = max(1, trace.loader.workers)
    timed_batches = max(1, longest.batches - made_at_start)
    return round(per_batch * timed_batches / longest.seconds, 1)
