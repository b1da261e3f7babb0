"""A slow step for workers that do not tell when their prefetch is full: it waits until they rest.

The referee's workers are such, and so are those of a loader that is not torch's.
"""

from __future__ import annotations

import contextlib
import time

import psutil

from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.system import processes
from pytest_dataloader.system.shm import tmpfs

#: The slow step lasts until nothing has happened for this long, and never longer than that.
_QUIET_SECONDS, _LONGEST_STEP = 0.03, 2.0
#: Every step up to this one is slow. Later ones are slow only while the limit is within reach.
_SLOW_STEPS = 16


class QuietStep:
    def __init__(self, slot: Slot, limit: int) -> None:
        self._slot, self._limit = slot, limit
        self._quiet = _QUIET_SECONDS
        self._highest = 0

    def note_wait(self, seconds: float) -> None:
        """The workers were not done after all, so they pause for longer than was thought."""
        self._quiet = max(self._quiet, min(2 * seconds, _LONGEST_STEP))

    def hold(self, batches: int) -> None:
        if batches > _SLOW_STEPS and 2 * self._highest < self._limit:
            return
        workers = processes.descendants()
        began = active_at = time.monotonic()
        used = None
        while workers and time.monotonic() < min(active_at + self._quiet, began + _LONGEST_STEP):
            before, used = used, tmpfs.Meter().used()
            self._highest = max(self._highest, used)
            if used != before or any(map(_is_working, workers)):
                active_at = time.monotonic()
            self._slot.ticks += 1
            time.sleep(0.003)


def _is_working(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        threads = (psutil.Process(thread.id) for thread in process.threads())
        return any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
    return False
