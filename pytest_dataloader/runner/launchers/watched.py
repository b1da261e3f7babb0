"""Starts a command that is only watched, under a reaper of its own. Runs in the controller.

The controller stands where the command would have stood, so it passes its signals on.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_dataloader.child.reaper import watch_reaper
from pytest_dataloader.model.statuses import KILLED
from pytest_dataloader.system import processes

_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
#: Schedulers warn a job with these before they end it.
_WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
#: A terminal sends these to the command itself.
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)


class Running:
    def __init__(self, to_reaper: socket.socket) -> None:
        self._to_reaper = to_reaper
        self.pid: int | None = None
        self.code: int | None = None
        #: When it was last told to end, by `time.monotonic()`.
        self.told_to_end_at: float | None = None
        self._early: list[int] = []

    def _receive(self) -> Any:
        # Unbuffered, since a buffer would take in the next line too, unseen by `poll`.
        with self._to_reaper.makefile("rb", buffering=0) as stream:
            line = stream.readline()
        return json.loads(line) if line else None

    def await_start(self, name: str) -> None:
        """Raises OSError if the command cannot be run."""
        answer = self._receive()
        if not isinstance(answer, int):
            raise OSError(*(answer or (None, "its reaper was killed")), name)
        self.pid = answer
        for number in self._early:
            self._send(number)

    def wait(self, seconds: float) -> bool:
        """True when the command has ended."""
        poller = select.poll()
        poller.register(self._to_reaper, select.POLLIN)
        if self.code is None and poller.poll(1000 * seconds):
            if (code := self._receive()) is None:
                # The reaper was killed, so nothing could tell of the command's end.
                self._send(signal.SIGKILL)
            self.code = KILLED if code is None else code
        return self.code is not None

    def pass_on(self, number: int, _: object) -> None:
        if number in _ENDING:
            self.told_to_end_at = time.monotonic()
        if self.pid is None:
            self._early.append(number)
        elif not (number in _FROM_KEYS and _has_the_terminal()):
            self._send(number)

    def _send(self, number: int) -> None:
        if self.pid and self.code is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)


def _has_the_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def launch(words: Sequence[str], variables: Mapping[str, str], folder: str) -> Iterator[Running]:
    """The reaper removes the folder. If the block raises, it ends the command too."""
    to_reaper, to_controller = socket.socketpair()
    with to_reaper, contextlib.ExitStack() as stack:
        with to_controller:
            if processes.fork() == 0:
                to_reaper.close()
                watch_reaper.run(words, variables, folder, to_controller)
        stack.callback(_await_clean_up, to_reaper)
        running = Running(to_reaper)
        for number in (*_ENDING, *_WARNING):
            # Under nohup, the command ignores it too.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, running.pass_on))
        running.await_start(words[0])
        yield running
        with contextlib.suppress(OSError):
            to_reaper.send(b"x")


def _await_clean_up(to_reaper: socket.socket) -> None:
    with contextlib.suppress(OSError):
        to_reaper.shutdown(socket.SHUT_WR)
        while to_reaper.recv(64):
            pass
