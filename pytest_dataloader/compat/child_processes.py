"""Hears how the processes of `multiprocessing` and `subprocess` begin and end.

Neither module offers a hook for that. A script's processes call these.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.process
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from pytest_dataloader.compat import patches

#: The base of every start method's `Process`.
PROCESS: Any = multiprocessing.process.BaseProcess


def on_bad_exit(tell: Callable[[int, int], None]) -> None:
    """`tell` gets the pid and the code of each child that is collected, unless the code is 0."""

    def hear(real: Callable[..., Any], child: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_running = child.returncode is None
        result = real(child, *args, **kwargs)
        if was_running and child.returncode:
            tell(child.pid, child.returncode)
        return result

    after = functools.partial(patches.wrap, around=hear)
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
    def start(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return real(*args, **kwargs)

    patches.wrap(PROCESS, "start", start)


def around_run(around: Callable[[Callable[[], None]], None]) -> None:
    """In a child of `multiprocessing`, whose errors reach no `sys.excepthook`."""

    def bootstrap(real: Callable[..., Any], process: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = process.run

        def run() -> None:
            # The process may be pickled, as the `self` of its own children's target.
            vars(process).pop("run", None)
            patches.call(around, inner)

        process.run = run
        return real(process, *args, **kwargs)

    patches.wrap(PROCESS, "_bootstrap", bootstrap)


def arguments_of(process: Any) -> tuple[Any, ...]:
    """Those of its target. A process forgets them once it has been started."""
    return tuple(getattr(process, "_args", ()))


def parts_of(process: Any) -> dict[str, Any]:
    """What a new interpreter is sent. A subclass keeps that in attributes of its own."""
    own = vars(process)
    parts = {f"args[{position}]": each for position, each in enumerate(arguments_of(process))}
    parts |= {f"kwargs[{name!r}]": each for name, each in own.get("_kwargs", {}).items()}
    parts |= {name: each for name, each in own.items() if not name.startswith("_")}
    return {f"process.{name}": each for name, each in {"target": own["_target"], **parts}.items()}


def start_method_of(process: Any) -> str | None:
    """None for the default."""
    return getattr(process, "_start_method", None)


def own_children() -> list[Any]:
    """A fork that multiprocessing did not make has its parent's in the same list."""
    children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
    return [each for each in children if each._parent_pid == os.getpid() and each.is_alive()]


def replace_argument(process: Any, position: int, value: Any) -> None:
    process._args = (*process._args[:position], value, *process._args[position + 1 :])


def _arguments_of_torchs_spawn() -> tuple[Any, ...]:
    """The function, the index, its arguments and an error file, if `mp.spawn` started this."""
    process = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    is_torchs = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
    return arguments_of(process) if is_torchs else ()


def index_in_torchs_spawn() -> int | None:
    arguments = _arguments_of_torchs_spawn()
    return arguments[1] if len(arguments) > 1 and type(arguments[1]) is int else None


def remove_error_file() -> None:
    """`mp.spawn` has a failed child write one, and leaves it to the parent to remove."""
    for path in _arguments_of_torchs_spawn()[3:]:
        if isinstance(path, str):
            with contextlib.suppress(OSError):
                os.unlink(path)
