"""The reaper: a fork of the controller that starts processes, and cleans up after them.

It runs none of the user's code, and it outlives the controller. So the processes and their files
are removed even when pytest is killed. A `Duty` says what to start and what to clean up.

It tells the controller of each step in a line of JSON:

    ["started", [pid, ...]]    ["failed", errno, message]    ["ended", pid, exit code]

A byte from the controller dismisses it. It hangs up when it has cleaned up.
"""

from __future__ import annotations

import abc
import contextlib
import gc
import json
import os
import select
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

from pytest_dataloader.system import descriptors, processes

_POLL_MILLISECONDS = 500


class Duty(abc.ABC):
    #: False leaves an orphan's exit code in the process table, where the monitor reads it.
    collects_orphans = False

    @abc.abstractmethod
    def start(self, fork: Callable[[], int]) -> list[int]:
        """Returns the pids that it has started. `fork` makes a child that is no reaper."""

    def note_exit(self, pid: int, code: int) -> None:  # noqa: B027
        """Is called before the controller is told."""

    @abc.abstractmethod
    def clean_up(self, was_dismissed: bool, release: Callable[[], None]) -> None:
        """Is called even if `start` failed. `release` lets the controller go on without waiting."""


def run(duty: Duty, to_controller: socket.socket) -> NoReturn:
    def tell(*message: object) -> None:
        with contextlib.suppress(OSError):
            to_controller.sendall(json.dumps(message).encode() + b"\n")

    def fork() -> int:
        if (pid := os.fork()) == 0:
            if callable(tests_handler):
                signal.signal(signal.SIGCHLD, tests_handler)
            to_controller.close()
        return pid

    was_dismissed = False
    try:
        # A collection here would run the finalizers of the test's garbage a second time.
        gc.disable()
        parent = os.getppid()
        processes.adopt_orphans()
        tests_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        pids = duty.start(fork)
        tell("started", pids)
        with processes.child_endings() as woken:
            was_dismissed = _wait(duty, set(pids), tell, to_controller, parent, woken)
    except BaseException as error:
        message = getattr(error, "strerror", None) or str(error)
        tell("failed", getattr(error, "errno", None), message)
    finally:
        try:
            duty.clean_up(was_dismissed, lambda: to_controller.shutdown(socket.SHUT_RDWR))
        finally:
            _hang_up(to_controller)


def _wait(
    duty: Duty,
    running: set[int],
    tell: Callable[..., None],
    controller: socket.socket,
    parent: int,
    woken: socket.socket,
) -> bool:
    """False if the controller has died, or has given up."""
    poller = select.poll()
    poller.register(controller, select.POLLIN)
    poller.register(woken, select.POLLIN)
    # Another fork of the test process may hold the socket open, so watch the parent too.
    while os.getppid() == parent:
        for wanted in [-1] if duty.collects_orphans else list(running):
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(wanted, os.WNOHANG))[0]:
                    pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                    duty.note_exit(pid, code)
                    if pid in running:
                        running.remove(pid)
                        tell("ended", pid, code)
        ready = dict(poller.poll(_POLL_MILLISECONDS))
        if controller.fileno() in ready:
            with contextlib.suppress(ConnectionError):
                return bool(controller.recv(1))
            return False
        if ready:
            woken.recv(4096)
    return False


def _hang_up(to_controller: socket.socket) -> NoReturn:
    """Lets go of the test's files, locks and ports first, since the test goes on at once."""
    try:
        for descriptor in descriptors.open_now():
            if descriptor != to_controller.fileno():
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        to_controller.shutdown(socket.SHUT_RDWR)
    finally:
        os._exit(0)
