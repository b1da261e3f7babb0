"""A Job Object: a set of processes that Windows ends together, also when their owner is killed."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any

import psutil

from pytest_dataloader.system.windows import kernel

assert sys.platform == "win32"

#: The kinds of information about a job, as Windows numbers them.
_PROCESS_LIST, _EXTENDED_LIMITS = 3, 9
#: Without the second, a process that crashes would wait behind a dialog.
_KILL_ON_CLOSE, _DIE_ON_EXCEPTION = 0x2000, 0x400
_SUSPENDED = 0x4
#: The rights to put a process into a job, and to wait for one.
_MAY_ASSIGN, _MAY_WAIT = 0x0101, 0x00100000
_MOST_LISTED = 4096
#: A killed process may take this long to release its memory and its files.
_PATIENCE_MILLISECONDS = 10_000


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows. There is no torch for any other."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("others", ctypes.c_uint64 * 15),
    )


class _ProcessList(ctypes.Structure):
    _fields_ = (
        ("assigned", ctypes.c_uint32),
        ("listed", ctypes.c_uint32),
        ("pids", ctypes.c_size_t * _MOST_LISTED),
    )


def members(job: int | None = None) -> list[int]:
    """The pids in a job. By default it is that of this process."""
    found = _ProcessList()
    where, size = ctypes.byref(found), ctypes.sizeof(found)
    kernel.call("QueryInformationJobObject", job, _PROCESS_LIST, where, size, None)
    return list(found.pids[: found.listed])


class JobObject:
    def __init__(self) -> None:
        self._handle = kernel.call("CreateJobObjectW", None, None)
        limits = _Limits(flags=_KILL_ON_CLOSE | _DIE_ON_EXCEPTION)
        where, size = ctypes.byref(limits), ctypes.sizeof(limits)
        kernel.call("SetInformationJobObject", self._handle, _EXTENDED_LIMITS, where, size)
        self._started: list[subprocess.Popen[bytes]] = []

    def start(
        self, command: Sequence[str], output: IO[bytes], errors: IO[bytes], **options: Any
    ) -> subprocess.Popen[bytes]:
        """The process runs only once it is in the job, so that none of its children escapes."""
        # In a group of its own it gets no Ctrl-C, and the controller ends the run in order.
        flags = _SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            creationflags=flags,
            **options,
        )
        self._started.append(process)
        handle = kernel.call("OpenProcess", _MAY_ASSIGN, False, process.pid)
        try:
            kernel.call("AssignProcessToJobObject", self._handle, handle)
        finally:
            kernel.call("CloseHandle", handle)
        psutil.Process(process.pid).resume()
        return process

    def close(self) -> None:
        """Returns when the processes are gone, since until then their files cannot be removed."""
        handles = []
        for pid in members(self._handle):
            with contextlib.suppress(OSError):  # It has just ended.
                handles.append(kernel.call("OpenProcess", _MAY_WAIT, False, pid))
        kernel.call("TerminateJobObject", self._handle, 1)
        for handle in handles:
            kernel.wait_for(handle, _PATIENCE_MILLISECONDS)
            kernel.call("CloseHandle", handle)
        for process in self._started:
            # One that could not be put into the job is still there.
            process.kill()
            process.wait()
        kernel.call("CloseHandle", self._handle)
