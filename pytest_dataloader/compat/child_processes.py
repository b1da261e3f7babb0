"""Hears how the processes of `multiprocessing` and `subprocess` begin and end.

Neither module offers a hook for that. A script's processes call these.
"""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_process: Any = multiprocessing.process.BaseProcess


def on_bad_exit(tell: Callable[[int, int], None]) -> None:
    """`tell` gets the pid and the code of each child that is collected, unless the code is 0."""

    def after(kind: Any, name: str) -> None:
        if not (real := getattr(kind, name, None)):
            return

        def hook(child: Any, *args: Any, **kwargs: Any) -> Any:
            was_running = child.returncode is None
            result = real(child, *args, **kwargs)
            if was_running and child.returncode:
                tell(child.pid, child.returncode)
            return result

        setattr(kind, name, hook)

    if sys.platform == "win32":
        from multiprocessing import popen_spawn_win32

        after(subprocess.Popen, "_internal_poll")
        after(subprocess.Popen, "_wait")
        after(popen_spawn_win32.Popen, "wait")
    else:
        from multiprocessing import popen_fork, popen_forkserver

        after(subprocess.Popen, "_handle_exitstatus")
        after(popen_fork.Popen, "poll")
        after(popen_forkserver.Popen, "poll")


def around_start(context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    real = _process.start

    def start(process: Any) -> None:
        with context():
            real(process)

    _process.start = start


def around_run(around: Callable[[Callable[[], None]], None]) -> None:
    """In a child of `multiprocessing`, whose errors reach no `sys.excepthook`."""
    real = _process._bootstrap

    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> None:
            # The process may be pickled, as the `self` of its own children's target.
            del process.run
            around(process.run)

        process.run = run
        return real(process, *args, **kwargs)

    _process._bootstrap = bootstrap


def _arguments_of_torchs_spawn() -> tuple[Any, ...]:
    """The function, the index, its arguments and an error file, if `mp.spawn` started this."""
    process = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    is_torchs = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
    return tuple(getattr(process, "_args", ())) if is_torchs else ()


def index_in_torchs_spawn() -> int | None:
    arguments = _arguments_of_torchs_spawn()
    return arguments[1] if len(arguments) > 1 and type(arguments[1]) is int else None


def remove_error_file() -> None:
    """`mp.spawn` has a failed child write one, and leaves it to the parent to remove."""
    for path in _arguments_of_torchs_spawn()[3:]:
        if isinstance(path, str):
            with contextlib.suppress(OSError):
                os.unlink(path)
