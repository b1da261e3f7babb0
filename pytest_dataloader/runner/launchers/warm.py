"""Warm spawn: starts and stops the templates that each controller keeps for all its runs.

A warm worker runs multiprocessing's own spawn entry, with the same descriptors and the same
pickled data. Only the start of the interpreter and the import of torch are saved.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.warm_requests import RUN_IS_OVER, Ready, Templates, receive
from pytest_dataloader.system import processes
from pytest_dataloader.system.inheritance import Inheritance
from pytest_dataloader.system.interpreter import python_command

_TEMPLATE_CODE = "import pytest_dataloader.child.warm.template as t; t.main(*sys.argv[1:])"
#: Cold workers disagree on `hash()`, and one template's forks cannot. Two are enough to show that.
HASH_SEEDS = 2
#: Each worker imports the test module, and so these if that has. torchvision and transformers
#: spend seconds on torch's compiler.
_USUAL_IMPORTS = ("pytest", "torch._dynamo")


class _Template:
    """Importing starts at once and runs beside the caller. It ends when the caller does."""

    def __init__(self, python: list[str], modules: Sequence[str]) -> None:
        self.socket, inside = socket.socketpair()
        with inside:
            # The user's code may have set a default timeout for all new sockets.
            for each in (self.socket, inside):
                each.setblocking(True)
            self.process = subprocess.Popen(
                [*python, *python_command(_TEMPLATE_CODE, str(inside.fileno()), *modules)[1:]],
                pass_fds=[inside.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.answer: Ready | None = None

    def wait(self) -> Ready:
        if self.answer is None:
            try:
                self.answer = receive(self.socket)
            except (EOFError, OSError):
                self.answer = Ready(error="it died")
        return self.answer

    def dismiss(self) -> None:
        # A template that is ready ends its workers and itself when the socket closes.
        with contextlib.suppress(OSError):  # macOS raises if the template has died.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        if self.answer is None:
            self.process.kill()


class _Pair:
    """The templates for one value of `preload`. With PYTHONHASHSEED set, one is enough."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self._preload, self._inheritance = preload, Inheritance.now()
        seed = self._inheritance.environment.get("PYTHONHASHSEED", "")
        modules = [*(name for name in _USUAL_IMPORTS if name in sys.modules), *preload]
        count = 1 if seed.isdigit() else HASH_SEEDS
        self.members = [_Template(self._inheritance.python, modules) for _ in range(count)]

    def wait(self) -> Templates | None:
        """None if they could not start."""
        answers = [each.wait() for each in self.members]
        if error := next((each.error for each in answers if each.error), None):
            if self._preload:
                raise UsageError(f"the warm template did not start: {error}")
            return None
        return Templates(
            tuple(each.socket.fileno() for each in self.members),
            self._inheritance,
            # Nothing tells which variables another library's native code reads.
            None if self._preload else answers[0].variables,
            max(each.seconds for each in answers),
        )

    def is_stale(self) -> bool:
        if not (templates := self.wait()):
            return False
        has_died = any(each.process.poll() is not None for each in self.members)
        return has_died or bool(templates.change_in(Inheritance.now()))

    def stop(self) -> None:
        for each in self.members:
            each.dismiss()
        for each in self.members:
            each.process.wait()


_pairs: dict[tuple[str, ...], _Pair] = {}
#: The end of a run ends all warm workers, so only one thread's run may have the templates.
_in_use = threading.Lock()


def start(preload: tuple[str, ...]) -> _Pair:
    """Returns at once, and the templates then import beside this process."""
    if preload not in _pairs:
        _pairs[preload] = _Pair(preload)
    return _pairs[preload]


def are_ready(preload: tuple[str, ...]) -> bool:
    return preload in _pairs and all(each.answer for each in _pairs[preload].members)


def get_ready(preload: tuple[str, ...]) -> None:
    """Waits for templates that are as a new interpreter would be, if it were started now."""
    with _turn() as has_turn:
        if has_turn and start(preload).is_stale():
            _pairs.pop(preload).stop()
            start(preload).wait()


@contextlib.contextmanager
def lent(preload: tuple[str, ...]) -> Iterator[Templates | None]:
    """For one run, whose warm workers are then killed. None if its workers must be cold."""
    with _turn() as has_turn:
        templates = start(preload).wait() if has_turn else None
        try:
            yield templates
        finally:
            for each in _pairs[preload].members if templates else ():
                with contextlib.suppress(OSError):
                    each.socket.send(RUN_IS_OVER)


@contextlib.contextmanager
def _turn() -> Iterator[bool]:
    has_turn = _in_use.acquire(blocking=False)
    try:
        yield has_turn
    finally:
        if has_turn:
            _in_use.release()


def has_template() -> bool:
    return bool(_pairs)


def stop_templates() -> None:
    processes.collect()
    while _pairs:
        _pairs.popitem()[1].stop()


#: A fork keeps its parent's pairs here, since a trainer asks for workers through their sockets.
_inherited: list[_Pair] = []


def _leave_to_parent() -> None:
    """A fork that becomes a controller itself starts its own templates, and stops only those."""
    global _in_use
    _in_use = threading.Lock()
    _inherited.extend(_pairs.values())
    _pairs.clear()


atexit.register(stop_templates)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
