"""Lets SIGTERM end a command as Ctrl-C does, so that a CI time limit leaves what was found."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.model.platforms import CAN_FORK

#: `timeout` signals the command and then its group. That echo must not cut the report short.
_ECHO_SECONDS = 2.0
_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupts:
    def __init__(self) -> None:
        self._signal: int = signal.SIGINT
        self._quiet_until = 0.0

    @property
    def exit_code(self) -> int:
        """What a shell shows for a command that the signal ended."""
        return 128 + self._signal

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        """Both signals raise `KeyboardInterrupt`. One that is ignored or handled stays so."""
        if threading.current_thread() is threading.main_thread():
            for number, default in _DEFAULTS.items():
                if signal.getsignal(number) == default:
                    signal.signal(number, self._interrupt)
        if CAN_FORK:
            # A forked trainer must meet the handlers that it would have in training.
            os.register_at_fork(after_in_child=self._restore)
        try:
            yield
        finally:
            self._restore()

    def _interrupt(self, number: int, frame: object) -> None:
        if time.monotonic() >= self._quiet_until:
            self._signal, self._quiet_until = number, time.monotonic() + _ECHO_SECONDS
            raise KeyboardInterrupt

    def _restore(self) -> None:
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == self._interrupt:
                signal.signal(number, default)
