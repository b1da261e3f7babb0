"""Warm spawn: the template that each test process keeps, and how a trainer asks it for a worker.

A warm worker runs multiprocessing's own spawn entry, with the same descriptors and the same
pickled data. Only the start of the interpreter and the import of torch are saved.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.popen_spawn_posix
import multiprocessing.util
import os
import pickle
import resource
import select
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..model.errors import UsageError
from . import family
from .imports import python_command

NUMBER = struct.Struct("<q")
RUN_IS_OVER = b"x"


@dataclass(frozen=True)
class Order:
    """What a worker would have got from its parent through exec."""

    code: str
    descriptors: list[int]
    folder: str
    environment: dict[str, str]
    open_files: tuple[int, int]
    #: The process whose mount namespace it must join.
    namespace_of: int | None


class Template:
    """Importing starts at once and runs beside the caller. It ends when the caller does."""

    def __init__(self, preload: Sequence[str]) -> None:
        self.door, inside = socket.socketpair()
        code = "import pytest_dataloader.engine.template as t; t.main(*sys.argv[1:])"
        with inside:
            self._process = subprocess.Popen(
                python_command(code, str(inside.fileno()), *preload),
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
            self._answer = self.door.recv(4096).decode(errors="replace")

    def wait(self) -> None:
        self.settle()
        if self._answer != "ready":
            raise UsageError(f"the warm template did not start: {self._answer or 'it died'}")

    def end_leftovers(self) -> None:
        with contextlib.suppress(OSError):
            self.door.send(RUN_IS_OVER)

    def stop(self) -> None:
        # A template that is ready ends its workers and itself when the door closes.
        self.door.shutdown(socket.SHUT_RDWR)
        self.door.close()
        if self._answer != "ready":
            self._process.kill()
        self._process.wait()


_templates: dict[tuple[str, ...], Template] = {}
#: In a trainer: the socket to ask through, and whether workers must join its namespace.
_door: tuple[int, bool] | None = None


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
    family.collect()
    while _templates:
        _templates.popitem()[1].stop()


def use_door(descriptor: int, private_mount: bool) -> None:
    global _door
    _door = descriptor, private_mount


class Popen(multiprocessing.popen_spawn_posix.Popen):
    def _launch(self, process: Any) -> None:
        util: Any = multiprocessing.util
        real, util.spawnv_passfds = util.spawnv_passfds, self._order
        try:
            super()._launch(process)  # type: ignore[misc]
        finally:
            util.spawnv_passfds = real

    def _order(self, program: Any, command: list[str], passed: list[int]) -> int:
        assert _door
        self._line, theirs = socket.socketpair()
        with theirs, socket.socket(fileno=os.dup(_door[0])) as door:
            socket.send_fds(door, [b"w"], [theirs.fileno()])
        order = Order(
            command[command.index("-c") + 1],
            sorted({1, 2, *passed}),
            os.getcwd(),
            dict(os.environ),
            resource.getrlimit(resource.RLIMIT_NOFILE),
            os.getpid() if _door[1] else None,
        )
        data = pickle.dumps(order)
        self._line.sendall(NUMBER.pack(len(data)) + data)
        for descriptor in order.descriptors:
            socket.send_fds(self._line, [b"d"], [descriptor])
        return self._number()

    def _number(self) -> int:
        data = self._line.recv(NUMBER.size, socket.MSG_WAITALL)
        if len(data) < NUMBER.size:
            raise RuntimeError("the warm template has died")
        return int(NUMBER.unpack(data)[0])

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._line, select.POLLIN)
            if poller.poll(0 if flag == os.WNOHANG else None):
                self.returncode = self._number()
                self._line.close()
        return self.returncode
