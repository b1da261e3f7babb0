"""Keeps every descendant of the reaper or the warm template within its reach."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import psutil

from pytest_dataloader.system import libc
from pytest_dataloader.system.streams import flush_streams

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER, _SET_TRACER = 1, 36, 0x59616D61
_leaving: list[int] = []


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(OSError):  # only Linux has it
        libc.call("prctl", option, value, 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def let_children_read_memory() -> None:
    """Many distributions otherwise let a process read only the memory of its own descendants."""
    _prctl(_SET_TRACER, os.getpid())


def die_with_parent() -> None:
    if sys.platform == "linux":
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def stop_hearing_of_children() -> None:
    """torch's handler raises for each worker that dies, wherever this process happens to be."""
    if sys.platform != "win32":
        # A script may load in a thread that can set no handler.
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def of_this_run(*adopters: int) -> list[psutil.Process]:
    """For a trainer. Orphans are its reaper's children, or on Windows members of its job."""
    if sys.platform == "win32":
        from pytest_dataloader.system.windows import jobs

        members = jobs.members()
        return [each for each in psutil.process_iter() if each.pid in members]
    roots = map(psutil.Process, (os.getppid(), *adopters))
    return [each for root in roots for each in root.children(recursive=True)]


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def kill_descendants() -> None:
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def child_endings() -> Iterator[socket.socket]:
    """Gives a socket that becomes readable when a child ends.

    CPython reports a failed write to this socket from inside the signal handler, where it takes a
    lock that the interrupted code may hold. So the socket must be withdrawn before it is closed.
    """
    woken, waker = socket.socketpair()
    with woken, waker:
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            yield woken
        finally:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def is_own_child(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).ppid() == os.getpid())
    except psutil.Error:
        return False


def exit_code(pid: int) -> int | None:
    """Of a dead process that its parent has not yet collected. Only Linux tells."""
    if sys.platform != "linux":
        return None
    try:
        with open(f"/proc/{pid}/stat") as file:
            return os.waitstatus_to_exitcode(int(file.read().split()[-1]))
    except (OSError, ValueError, IndexError):
        return None


def status_of(pid: int, wait: bool) -> int | None:
    """What `waitpid` would tell the parent of a process: None while it runs."""
    while wait and is_alive(pid):
        time.sleep(0.01)
    return None if is_alive(pid) else exit_code(pid) or 0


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


def ask_a_fork(question: Callable[[], str], seconds: float) -> str | None:
    """Runs a function in a fork that is thrown away. None if it crashed or took too long."""
    with tempfile.TemporaryFile() as answer:
        if (pid := fork()) == 0:
            try:
                die_with_parent()
                faulthandler.disable()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, max(0.1, seconds))
                os.write(answer.fileno(), b"=" + question().encode(errors="replace"))
            finally:
                os._exit(0)
        try:
            os.waitpid(pid, 0)
        except ChildProcessError:  # The test process ignores SIGCHLD, and the fork has ended.
            pass
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
        answer.seek(0)
        written = answer.read().decode()
    return written[1:] if written else None
