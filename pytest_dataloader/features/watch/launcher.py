"""Starts a command that is only watched, under a reaper of its own. Runs in the controller.

The controller stands where the command would have stood, so it passes its signals on.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence

from pytest_dataloader.features.watch.child.reaper import RunWatched
from pytest_dataloader.model.statuses import KILLED
from pytest_dataloader.runner.launchers.reaping import Reaper, reaper_for

_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
#: Schedulers warn a job with these before they end it.
_WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
#: A terminal sends these to the command itself.
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)


class Running:
    def __init__(self, reaper: Reaper) -> None:
        self._reaper = reaper
        self.pid: int | None = None
        self.code: int | None = None
        #: When it was last told to end, by `time.monotonic()`.
        self.told_to_end_at: float | None = None
        self._early: list[int] = []

    def await_start(self) -> None:
        """Raises OSError if the command cannot be run."""
        while not self._reaper.started:
            if not self._reaper.wait(None):
                raise self._reaper.error or OSError(None, "its reaper was killed")
        (self.pid,) = self._reaper.started
        for number in self._early:
            self._send(number)

    def wait(self, seconds: float) -> bool:
        """True when the command has ended."""
        if self.code is None:
            is_alive = bool(self._reaper.codes) or self._reaper.wait(seconds)
            if not is_alive:
                # The reaper was killed, so nothing could tell of the command's end.
                self._send(signal.SIGKILL)
            self.code = next(iter(self._reaper.codes.values()), None if is_alive else KILLED)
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
def launch(
    words: Sequence[str], variables: Mapping[str, str], folder: str | None
) -> Iterator[Running]:
    """The reaper removes the folder. If the block raises, it ends the command too."""
    with (
        reaper_for(RunWatched(words, variables, folder)) as reaper,
        contextlib.ExitStack() as stack,
    ):
        running = Running(reaper)
        for number in (*_ENDING, *_WARNING):
            # Under nohup, the command ignores it too.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, running.pass_on))
        running.await_start()
        yield running
