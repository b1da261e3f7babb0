"""Finds which `num_workers` and `prefetch_factor` fit in a given /dev/shm, and how fast each is.

`measure.py` calls it, in the controller, when the user gave a limit. The table's rows come from
short runs. The setting that is recommended has also passed a whole run under the limit.
"""

from __future__ import annotations

import os
from dataclasses import replace

from pytest_dataloader.checks.demand import Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.model.sizing import Option, Sizing
from pytest_dataloader.protocol.job import Script
from pytest_dataloader.sizing.runs import SizingRuns, private_memory

#: Each row runs this many batches, besides those in flight.
_ROW_BATCHES = 24
#: Each row costs two runs, so no more workers are tried unless the loader has more.
_MOST_WORKERS = 8


class OptionTable:
    def __init__(self, runs: SizingRuns, cell: Cell, first_run: Trace, limit: int) -> None:
        self._runs, self._cell, self._first_run, self._limit = runs, cell, first_run, limit
        self._settings = runs.settings
        self._demand = Demand.of(first_run)

    def fill_in(self, sizing: Sizing) -> None:
        alone = self._measure(MAIN)
        options = [self._measure(cell) for cell in self._cells()]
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
            sizing.batch_size = self._demand.fitting_batch_size(self._limit, prefetched=1)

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

    def _measure(self, cell: Cell) -> Option:
        # The rows are many, and a fork shows their sizes and speeds as well as a fresh trainer.
        runs = self._runs.forked()
        workers = cell.workers or 0
        in_flight = workers * (cell.prefetch or 0) + self._demand.held
        batches = _ROW_BATCHES + in_flight
        if self._settings.batches:
            batches = min(batches, self._settings.batches)
        # Only a whole run shows which of several loaders live together.
        metered = runs.metered(cell, batches if self._is_one_loader() else None)
        shm = metered.shm_peak
        if workers:
            # A short run may not meet the largest batches, but the first run did.
            fullest = self._first_run.fullest_window(self._demand.loader, in_flight)
            shm = max(shm, metered.shm_base + fullest)
        memory = private_memory(metered) + shm
        speed = _samples_per_second(runs.timed(cell, batches))
        return Option(workers, cell.prefetch, shm, memory, speed, self._fits(shm, memory))

    def _is_one_loader(self) -> bool:
        return len(self._first_run.loaders) == 1 and not isinstance(self._runs.job.source, Script)

    def _fits(self, shm: int, memory: int) -> bool:
        memory_limit = self._settings.share(self._settings.memory)
        if memory_limit and memory > memory_limit:
            return False
        return shm <= self._limit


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
