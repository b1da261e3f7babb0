"""Keeps every descendant of the warden or the warm template within its reach."""

from __future__ import annotations

import contextlib
import os
import signal
import warnings

import psutil

from ..shm import libc
from .output import flush_streams

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_leaving: list[int] = []


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(OSError):  # only Linux has it
        libc.call("prctl", option, value, 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def collect_later(pid: int) -> None:
    """For a child that has done its work, and whose exit nothing needs to wait for."""
    _leaving.append(pid)


def collect() -> None:
    while _leaving:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(_leaving.pop(), 0)


def fork() -> int:
    flush_streams()
    with warnings.catch_warnings():
        # Python warns of a fork beside threads, and every xdist worker has one.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
