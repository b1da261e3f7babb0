"""Runs a `Command` under a reaper of its own, or on Windows in a job. Runs in the controller.

However `run_command` ends, the program and all that it started are gone when it returns.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from pytest_dataloader.child.reaper.command import RunCommand
from pytest_dataloader.protocol.command import Command
from pytest_dataloader.runner.launchers.reaping import reaper_for
from pytest_dataloader.system import processes

_POLL_SECONDS = 0.05


def run_command(command: Command, seconds: float, meanwhile: Callable[[], None]) -> int | None:
    """The exit status, or None if it did not end in time. Raises OSError if it cannot start."""
    if sys.platform == "win32":
        from pytest_dataloader.runner.launchers import windows

        return windows.run_command(command, seconds, meanwhile)
    deadline, is_alive = time.monotonic() + seconds, True
    try:
        with reaper_for(RunCommand(command)) as reaper:
            processes.collect_later(reaper.pid)
            while is_alive and not reaper.codes and time.monotonic() < deadline:
                is_alive = reaper.wait(_POLL_SECONDS)
                meanwhile()
    finally:
        processes.collect()
    if reaper.error or not is_alive:
        why = reaper.error.strerror if reaper.error else "its reaper was killed"
        raise OSError(f"the script could not be run: {why}")
    return next(iter(reaper.codes.values()), None)
