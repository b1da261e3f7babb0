"""Tells a hang from slow work. The monitor asks at each look at the run.

Progress is a change in any process's ticks. What counts as too long without it depends on what the
processes are doing, since imports and first samples are slow, and keep the processor busy.
"""

from __future__ import annotations

import time

import psutil

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import Phase

_STARTING = (Phase.BOOT, Phase.SOURCE, Phase.START)
#: Start-up may be idle for this many stalls, or these seconds if that is longer.
_STARTUP_STALLS, _STARTUP_SECONDS = 3, 15
#: Imports and a source that keep the processor busy get this many such allowances.
_BUSY_ALLOWANCES = 20
#: Processor time is read only after this long without progress, and no more often.
LOOK_SECONDS = 0.5
#: Less processor time than this between two looks is only a process polling.
_BUSY_SECONDS = 0.02


class StallClock:
    def __init__(self, trace: Trace, deadline: float | None, of_script: bool = False) -> None:
        self._of_script = of_script
        self.trace, self.deadline = trace, deadline
        self._ticks: object = None
        self._cpu_seconds = 0.0
        self._moved_at = self._busy_at = time.monotonic()

    def idle_seconds(self, slots: list[Slot], now: float) -> float:
        """Notes any progress, and returns the time since the last."""
        ticks = [(slot.pid, slot.ticks) for slot in slots]
        if ticks != self._ticks:
            if _are_warmed(slots) and self.trace.delivered:
                self.trace.longest_wait = max(self.trace.longest_wait, now - self._moved_at)
            self._ticks = ticks
            self._moved_at = self._busy_at = now
        return now - self._moved_at

    def note_processor_use(self, slots: list[Slot], now: float) -> None:
        if isinstance(self.trace.plan.program, Untapped):
            # The referee's workers have no slots.
            pids = [pid for slot in slots for pid in (slot.pid, *_descendants(slot.pid))]
        else:
            # A trainer that waits for a batch uses the processor only to poll.
            pids = [slot.pid for slot in slots if slot.phase != Phase.LOOP]
            if self._of_script:
                # A launcher only waits, while its ranks import their libraries.
                starting = (slot.pid for slot in slots if slot.phase == Phase.SOURCE)
                pids += [pid for parent in starting for pid in _descendants(parent)]
        seconds = sum(map(_cpu_seconds, pids))
        if seconds > self._cpu_seconds + _BUSY_SECONDS:
            self._busy_at = now
        self._cpu_seconds = seconds

    def has_stalled(self, slots: list[Slot], now: float) -> bool:
        stall = self.trace.plan.settings.stall
        allowance = max(_STARTUP_STALLS * stall, _STARTUP_SECONDS)
        idle, quiet = now - self._moved_at, now - self._busy_at
        if any(slot.phase in _STARTING for slot in slots):
            stalled = quiet > allowance or idle > _BUSY_ALLOWANCES * allowance
        elif not _are_warmed(slots):
            stalled = quiet > stall or idle > allowance
        else:
            # Work that makes no progress is a hang too, once loading has begun.
            stalled, quiet = idle > stall, idle
        if self.deadline and now > self.deadline:
            # The test's timeout is near, so any wait that is long for this run is taken for a hang.
            return stalled or quiet > max(LOOK_SECONDS, 2 * self.trace.longest_wait)
        return stalled


def _are_warmed(slots: list[Slot]) -> bool:
    return all(slot.warmed or slot.phase == Phase.IDLE for slot in slots)


def _cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system + times.children_user + times.children_system


def _descendants(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []
