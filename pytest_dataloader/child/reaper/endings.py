"""How a reaper ends what it has started."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import time
from collections.abc import Iterable

from pytest_dataloader.system import processes
from pytest_dataloader.system.shm import SHM

#: A killed process may take this long to release its memory.
_PATIENCE = 10.0
#: Most processes end with their group. The others are searched for only after this long.
_GROUP_SECONDS = 0.05
_POLL_SECONDS = 0.002


def ask_to_end(group: int, seconds: float) -> None:
    """multiprocessing's resource tracker ignores this, and cleans up when the others are gone."""
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGTERM)
    deadline = time.monotonic() + seconds
    while _has_children() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def end_descendants(*groups: int) -> None:
    """A reaper inherits every orphan, even one that left its process group."""
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    began = time.monotonic()
    while _has_children() and (waited := time.monotonic() - began) < _PATIENCE:
        if waited > _GROUP_SECONDS:
            processes.kill_descendants()
        time.sleep(_POLL_SECONDS)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def remove_torch_segments(pids: Iterable[int]) -> None:
    for pid in pids:
        for path in glob.glob(f"{SHM}/torch_{pid}_*"):
            with contextlib.suppress(OSError):
                os.unlink(path)
