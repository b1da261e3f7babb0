"""Runs a `Command` under a reaper of its own, or on Windows in a job. Runs in the controller.

However `run_command` ends, the program and all that it started are gone when it returns.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import sys
import time
from collections.abc import Callable

from pytest_dataloader.child.reaper import command_reaper
from pytest_dataloader.child.verified import sitecustomize
from pytest_dataloader.protocol.command import Command
from pytest_dataloader.system import processes

#: A Python program logs the files that it opens if a copy of this module is on its path.
FILE_LOGGER = sitecustomize.__file__
_POLL_MILLISECONDS = 50


def run_command(command: Command, seconds: float, meanwhile: Callable[[], None]) -> int | None:
    """The exit status, or None if it did not end in time. Raises OSError if it cannot start."""
    if sys.platform == "win32":
        from pytest_dataloader.runner.launchers import windows

        return windows.run_command(command, seconds, meanwhile)
    to_reaper, to_controller = socket.socketpair()
    with to_reaper:
        with to_controller:
            if (reaper_pid := processes.fork()) == 0:
                to_reaper.close()
                command_reaper.run(command, to_controller)
        try:
            _wait(to_reaper, seconds, meanwhile)
        finally:
            said = _dismiss(reaper_pid, to_reaper)
    answer: int | str | None = json.loads(said) if said else "its reaper was killed"
    if isinstance(answer, str):
        raise OSError(f"the script could not be run: {answer}")
    return answer


def _wait(to_reaper: socket.socket, seconds: float, meanwhile: Callable[[], None]) -> None:
    deadline = time.monotonic() + seconds
    poller = select.poll()
    poller.register(to_reaper, select.POLLIN)
    while not poller.poll(_POLL_MILLISECONDS) and time.monotonic() < deadline:
        meanwhile()


def _dismiss(reaper_pid: int, to_reaper: socket.socket) -> bytes:
    """Returns the reaper's answer, which it gives after it has cleaned up."""
    with contextlib.suppress(OSError):
        to_reaper.shutdown(socket.SHUT_WR)
    with to_reaper.makefile("rb") as stream:
        answer = stream.read()
    # There is nothing to wait for in a process that ignores SIGCHLD.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(reaper_pid, 0)
    return answer
