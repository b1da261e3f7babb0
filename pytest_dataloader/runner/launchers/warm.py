"""Warm spawn: starts and stops the template that each controller keeps for all its runs.

A warm worker runs multiprocessing's own spawn entry, with the same descriptors and the same
pickled data. Only the start of the interpreter and the import of torch are saved.
"""

from __future__ import annotations

import atexit
import contextlib
import socket
import subprocess
import sys
from collections.abc import Sequence

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.warm_requests import RUN_IS_OVER
from pytest_dataloader.system import processes
from pytest_dataloader.system.interpreter import IMPORT_TORCH, python_command

#: The module is named in text, since importing it here would wait for torch.
_TEMPLATE_CODE = (
    IMPORT_TORCH + "import pytest_dataloader.child.warm.template as t; t.main(*sys.argv[1:])"
)


class Template:
    """Importing starts at once and runs beside the caller. It ends when the caller does."""

    def __init__(self, preload: Sequence[str]) -> None:
        self.socket, inside = socket.socketpair()
        with inside:
            self._process = subprocess.Popen(
                python_command(_TEMPLATE_CODE, str(inside.fileno()), *preload),
                pass_fds=[inside.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._answer: str | None = None

    def settle(self) -> None:
        """Returns when it has imported all that it will, or has failed to."""
        if self._answer is None:
            self._answer = self.socket.recv(4096).decode(errors="replace")

    def wait(self) -> None:
        self.settle()
        if self._answer != "ready":
            raise UsageError(f"the warm template did not start: {self._answer or 'it died'}")

    def end_leftovers(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(RUN_IS_OVER)

    def stop(self) -> None:
        # A template that is ready ends its workers and itself when the socket closes.
        with contextlib.suppress(OSError):  # macOS raises if the template has died.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        if self._answer != "ready":
            self._process.kill()
        self._process.wait()


_templates: dict[tuple[str, ...], Template] = {}


def template_for(preload: tuple[str, ...]) -> Template:
    if preload not in _templates:
        if not _templates:
            atexit.register(stop_templates)
        # Test modules import pytest, and each worker imports the test module.
        runner = ["pytest"] if "pytest" in sys.modules else []
        _templates[preload] = Template([*runner, *preload])
    return _templates[preload]


def has_template() -> bool:
    return bool(_templates)


def stop_templates() -> None:
    processes.collect()
    while _templates:
        _templates.popitem()[1].stop()
