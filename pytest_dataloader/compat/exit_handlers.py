"""CPython's exit handlers, in a fork that plays a process which is not one."""

from __future__ import annotations

import atexit
import multiprocessing.util
import weakref
from typing import Any


def forget_handlers() -> None:
    """The parent's exit handlers would remove what the parent still uses."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for entry in finalize._registry.values():
        entry.atexit = False
    finalize._registered_with_atexit = False


def run_programs_handlers() -> None:
    """All but multiprocessing's, which would wait for children that the reaper is to end."""
    util: Any = multiprocessing.util
    atexit.unregister(util._exit_function)
    run_handlers()


def run_handlers() -> None:
    atexit._run_exitfuncs()
