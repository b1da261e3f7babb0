"""Named events stand in for signals. A thread waits for each, and runs its handler."""

from __future__ import annotations

import _thread
import ctypes
import os
import sys
from collections.abc import Callable
from types import FrameType

from pytest_dataloader.system.windows import kernel

assert sys.platform == "win32"


def _event(pid: int, request: int) -> int:
    return kernel.call("CreateEventW", None, False, False, f"pytest-dataloader-{pid}-{request}")


def ask(pid: int, request: int) -> None:
    event = _event(pid, request)
    kernel.call("SetEvent", event)
    kernel.call("CloseHandle", event)


def answer(request: int, handler: Callable[[], object]) -> None:
    event = _event(os.getpid(), request)

    def serve() -> None:
        while True:
            kernel.wait_for(event)
            handler()

    # `threading` does not list such a thread, so the user's code does not see it.
    _thread.start_new_thread(serve, ())


def answer_in_main_thread(request: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Runs the handler between two of the main thread's instructions, as a signal would."""

    def interrupt(_: object) -> int:
        handler(request, sys._getframe().f_back)
        return 0

    pending = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(interrupt)
    answer(request, lambda: ctypes.pythonapi.Py_AddPendingCall(pending, None))
