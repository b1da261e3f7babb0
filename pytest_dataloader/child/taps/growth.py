"""Notices a worker whose memory grows with what it reads, where no limit was set.

A reading visits every page, so the first worker takes one only each time that its number of fetches
has doubled. Growth in step with the data doubles too, and a buffer that fills does not.
"""

from __future__ import annotations

import os

from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.model.units import MIB
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.system import memory

_FIRST_READING = 8
#: The allocator alone moves a worker's memory by less than this.
_LEAST_GROWTH = 16 * MIB
#: The second of two steps is at least this many times the first, and at most that many.
_STEADY = (1.5, 3.0)


class GrowthMeter:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        plan, slot = reporter.plan, reporter.slot
        is_first = slot.worker == 0 and slot.epoch == 0
        self._is_on = (
            is_first and isinstance(plan.program, Train) and not plan.settings.worker_memory
        )
        self._next = _FIRST_READING
        self._readings: list[int] = []

    def note_fetches(self, fetches: int) -> None:
        if not (self._is_on and fetches == self._next):
            return
        self._next *= 2
        self._readings.append(memory.read(os.getpid()).heap_private)
        if len(self._readings) < 3:
            return
        first, second, third = self._readings[-3:]
        least, most = (factor * (second - first) for factor in _STEADY)
        if max(least, _LEAST_GROWTH) <= third - second <= most:
            self._is_on = False
            self._reporter.caveat(
                "a worker's memory grows with what it reads (worker-memory); a worker_memory "
                "limit names what holds it"
            )
