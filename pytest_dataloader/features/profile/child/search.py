"""Chooses the next setting to time, so that few are needed to come near the fastest.

Workers double for as long as that pays, and then the prefetch grows. More workers than cores are
tried too, since they help a loader that waits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from pytest_dataloader.features.profile.messages import Room
from pytest_dataloader.features.profile.result import Trial

#: A change pays if it leaves at most this share of a step's time.
_PAYS = 0.95
_USUAL_PREFETCH, _MOST_PREFETCH = 2, 32
_WORKERS_PER_CORE, _LEAST_CEILING = 4, 32


class Search:
    def __init__(self, room: Room, step: float, measure: Callable[[Trial], Trial]) -> None:
        self._room, self._step, self._measure = room, step, measure
        self._tried: dict[tuple[int, int | None], Trial] = {}

    @property
    def trials(self) -> list[Trial]:
        return list(self._tried.values())

    def trial(self, workers: int, prefetch: int | None) -> Trial:
        key = workers, prefetch if workers else None
        if key not in self._tried:
            untried = self._room.untried(*key)
            self._tried[key] = untried if untried.obstacle else self._measure(untried)
        return self._tried[key]

    def _cost(self, trial: Trial) -> float:
        return math.inf if trial.wait is None else self._step + trial.wait

    def _fits(self, workers: int, prefetch: int) -> bool:
        return not self._room.untried(workers, prefetch).obstacle

    def try_each(self, worker_counts: Iterable[int], prefetches: Sequence[int]) -> None:
        for workers in worker_counts:
            for prefetch in prefetches:
                self.trial(workers, prefetch)

    def add_workers(self, cores: int, prefetch: int | None) -> None:
        """With no `prefetch`, it is torch's usual one, or 1 where only that fits."""
        least = prefetch or 1
        ceiling = max(_LEAST_CEILING, _WORKERS_PER_CORE * cores)
        fitting = [count for count in range(1, ceiling + 1) if self._fits(count, least)]
        most = max(fitting, default=1)
        doubling = [2**exponent for exponent in range(most.bit_length())]
        lowest, was_in_vain = math.inf, False
        for workers in sorted({*doubling, min(cores, most), most}):
            usual = _USUAL_PREFETCH if self._fits(workers, _USUAL_PREFETCH) else least
            cost = self._cost(self.trial(workers, prefetch or usual))
            pays = cost < _PAYS * lowest
            # One trial can mislead, so the search goes on once while there are cores to spare.
            if not pays and (was_in_vain or workers >= cores):
                return
            lowest, was_in_vain = min(lowest, cost), not pays
        if fitting and most < ceiling:
            # This row shows why the search ended.
            self.trial(most + 1, least)

    def add_prefetch(self, has_stalls: bool) -> None:
        """A longer queue lets the other workers go on while one has a slow batch."""
        best = min((each for each in self.trials if each.workers), key=self._cost, default=None)
        if best and has_stalls:
            # A long stall takes more workers and a long queue at once. Neither pays alone.
            workers = min(2 * best.workers, max(best.workers, _LEAST_CEILING))
            bold = self.trial(workers, _MOST_PREFETCH)
            if self._cost(bold) < _PAYS * self._cost(best):
                return
        while best and best.prefetch and best.wait is not None and best.prefetch < _MOST_PREFETCH:
            longer = self.trial(best.workers, 4 * best.prefetch)
            if longer.obstacle:
                longer = self.trial(best.workers, 2 * best.prefetch)
            if self._cost(longer) > _PAYS * self._cost(best):
                return
            best = longer
