"""What CPython's multiprocessing, subprocess, warnings and atexit keep about this process."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.forkserver
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.synchronize
import multiprocessing.util
import os
import subprocess
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.model import changes
from pytest_dataloader.system import processes

_process: Any = multiprocessing.process
_util: Any = multiprocessing.util


@changes.repair(
    "The test process's children, finalizers and fork server are not the trainer's.",
    test="dataset_that_knows_the_main_process",
)
def forget_parents_processes() -> None:
    """Makes a fork the main process of a program of its own, with no children."""
    server: Any = multiprocessing.forkserver
    _process._children = set()
    _process.current_process()._config["daemon"] = False
    _util._finalizer_registry.clear()
    _util._run_after_forkers()
    server._forkserver.__init__()


def keep_sockets_in(folder: str) -> None:
    _process.current_process()._config["tempdir"] = folder


def is_importing_main() -> bool:
    """Whether a spawned process is still importing its parent's main module."""
    return bool(getattr(_process.current_process(), "_inheriting", False))


def refuse_while_importing_main() -> None:
    """Raises multiprocessing's own error about a missing main guard."""
    spawn: Any = multiprocessing.spawn
    spawn._check_not_importing_main()


@contextlib.contextmanager
def importing_main() -> Iterator[None]:
    _process.current_process()._inheriting = True
    try:
        yield
    finally:
        del _process.current_process()._inheriting


def existing_locks() -> list[Any]:
    """Every lock and semaphore of multiprocessing's in this process, among other objects."""
    return list(_util._afterfork_registry.values())


def was_made_for_fork(lock: Any) -> bool:
    # On Windows no lock has a name, and each can be sent.
    return lock._semlock.name is None and sys.platform != "win32"


def make_again_for_spawn(lock: Any) -> None:
    old = lock._semlock
    spawn = multiprocessing.get_context("spawn")
    base = multiprocessing.synchronize.SemLock
    base.__init__(lock, old.kind, old._get_value(), old.maxvalue, ctx=spawn)


def adopt(child: Any) -> bool:
    """Lets this process ask after another's `Process` or `Popen`. False if it is its own."""
    if isinstance(child, subprocess.Popen):
        if processes.is_own_child(child.pid):
            return False
        vars(child)["_internal_poll"] = lambda **_: _poll(child, wait=False)
        return True
    if not child._popen or child._parent_pid == os.getpid():
        return False
    child._parent_pid = os.getpid()
    child._popen.poll = lambda flag=os.WNOHANG: _poll(child._popen, wait=flag != os.WNOHANG)
    return True


def _poll(popen: Any, wait: bool) -> int | None:
    if popen.returncode is None:
        popen.returncode = processes.status_of(popen.pid, wait)
    code: int | None = popen.returncode
    return code


def print_warnings() -> None:
    """Ends the recording of `catch_warnings(record=True)`, and keeps a program's own hooks."""
    module: Any = warnings
    module._showwarnmsg_impl = lambda each: sys.stderr.write(module._formatwarnmsg(each))


@changes.repair(
    "The test process's exit handlers would remove what it still uses.",
    test="test_only_the_sources_exit_handlers_run",
)
def forget_exit_handlers() -> None:
    """The parent's exit handlers would remove what the parent still uses."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for entry in finalize._registry.values():
        entry.atexit = False
    finalize._registered_with_atexit = False


def run_programs_exit_handlers() -> None:
    """All but multiprocessing's, which would wait for children that the reaper is to end."""
    util: Any = multiprocessing.util
    atexit.unregister(util._exit_function)
    run_exit_handlers()


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
