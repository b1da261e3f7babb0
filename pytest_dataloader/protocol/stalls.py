"""Tells a hang from slow work, for all that waits on a run's processes.

Progress is a change in any process's ticks. What counts as too long without it depends on what the
processes are doing: imports and first samples keep the processor busy, and a read that downloads
or converts a file moves bytes.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection

import psutil

from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.system.traffic import Traffic

_STARTING = (Phase.BOOT, Phase.SOURCE, Phase.START)
#: Start-up may be idle for this many stalls, or these seconds if that is longer.
_STARTUP_STALLS, _STARTUP_SECONDS = 3, 15
#: Imports and a source that are busy get this many such allowances.
_BUSY_ALLOWANCES = 20
#: A read that moves bytes gets this many stalls. Some streams never end.
TRANSFER_STALLS = 20
#: Processor time is read only after this long without progress, and no more often.
LOOK_SECONDS = 0.5
#: The same for files and connections, as a part of the stall.
_TRAFFIC_LOOKS = 10
#: Less processor time than this between two looks is only a process polling.
_BUSY_SECONDS = 0.02
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.002


class Progress:
    """Knows since when some processes have stood still."""

    def __init__(self) -> None:
        self._ticks: object = None
        self.progressed_at = time.monotonic()

    def restart(self, now: float) -> None:
        self.progressed_at = now

    def idle_seconds(self, slots: list[Slot], now: float) -> float:
        """Notes any progress, and returns the time since the last."""
        ticks = [(slot.pid, slot.ticks) for slot in slots]
        if ticks != self._ticks:
            self._ticks = ticks
            self.restart(now)
        return now - self.progressed_at


def wait_for(
    late: Callable[[], list[Slot] | None], patience: float, is_excused: Callable[[Slot], bool]
) -> bool:
    """Waits until `late` returns None. False if its processes stand still for `patience` seconds.

    The time does not run while any of them is excused, such as one that is still starting.
    """
    progress, pause = Progress(), _FIRST_PAUSE
    while (slots := late()) is not None:
        now = time.monotonic()
        if any(map(is_excused, slots)):
            progress.restart(now)
        if progress.idle_seconds(slots, now) > patience:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


class StallClock(Progress):
    def __init__(
        self,
        stall: float,
        own_folders: Collection[str],
        deadline: float | None = None,
        *,
        of_script: bool = False,
        is_untapped: bool = False,
    ) -> None:
        """What is written to the files of `own_folders` is no progress."""
        super().__init__()
        self._stall, self._own_folders, self.deadline = stall, own_folders, deadline
        self._of_script, self._is_untapped = of_script, is_untapped
        #: The longest time without progress since the first sample.
        self.longest_wait = 0.0
        self._cpu_seconds = 0.0
        self.restart(time.monotonic())

    def restart(self, now: float) -> None:
        self.progressed_at = self._busy_at = self._cpu_read_at = self._traffic_read_at = now
        #: When bytes were last seen to move, since the last progress.
        self.transferred_at = -math.inf
        self._traffic: Traffic | None = None

    def idle_seconds(self, slots: list[Slot], now: float, has_begun: bool = False) -> float:
        waited = now - self.progressed_at
        idle = super().idle_seconds(slots, now)
        if not idle and has_begun and _are_warmed(slots):
            self.longest_wait = max(self.longest_wait, waited)
        return idle

    def is_transferring(self, now: float) -> bool:
        return now - self.transferred_at <= self._stall

    def has_stalled(self, slots: list[Slot], now: float) -> bool:
        stall, idle = self._stall, self.idle_seconds(slots, now)
        self._note_processor_use(slots, now)
        self._note_traffic(slots, now)
        allowance = max(_STARTUP_STALLS * stall, _STARTUP_SECONDS)
        quiet = now - max(self._busy_at, self.transferred_at)
        if any(slot.phase in _STARTING for slot in slots):
            stalled = quiet > allowance or idle > _BUSY_ALLOWANCES * allowance
        elif not _are_warmed(slots):
            stalled = quiet > stall or idle > allowance
        else:
            # Work that makes no progress is a hang too, once loading has begun.
            stalled, quiet = idle > stall, idle
        if self.is_transferring(now) and idle <= TRANSFER_STALLS * stall:
            stalled = False
        if self.deadline and now > self.deadline:
            # The test's timeout is near, so any wait that is long for this run is taken for a hang.
            return stalled or quiet > max(LOOK_SECONDS, 2 * self.longest_wait)
        return stalled

    def _note_processor_use(self, slots: list[Slot], now: float) -> None:
        if now - self._cpu_read_at <= LOOK_SECONDS:
            return
        self._cpu_read_at = now
        if self._is_untapped:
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

    def _note_traffic(self, slots: list[Slot], now: float) -> None:
        if now - self._traffic_read_at <= self._stall / _TRAFFIC_LOOKS:
            return
        self._traffic_read_at = now
        # What a thread of a waiting process moves is no part of the read that is stuck.
        waiting = () if self._is_untapped else (Phase.IDLE, Phase.LOOP)
        at_work = [slot.pid for slot in slots if slot.phase not in waiting]
        pids = {pid for parent in at_work for pid in (parent, *_descendants(parent))}
        self._traffic = self._traffic or Traffic(self._own_folders)
        if self._traffic.has_moved(pids, now):
            self.transferred_at = now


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
