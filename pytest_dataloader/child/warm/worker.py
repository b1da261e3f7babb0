"""Turns a fork of the warm template into a worker, which starts and ends as a spawned one does."""

from __future__ import annotations

import atexit
import fcntl
import gc
import importlib.machinery
import logging
import os
import resource
import socket
import sys
import weakref
from typing import Any, NoReturn

from pytest_dataloader.child.taps import reporter
from pytest_dataloader.compat import patches, process_state
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects import generators
from pytest_dataloader.protocol.warm_requests import WorkerRequest, receive, send
from pytest_dataloader.system.shm import tmpfs
from pytest_dataloader.system.streams import flush_streams


def become_worker(connection: socket.socket, set_on_import: dict[str, str]) -> NoReturn:
    """`set_on_import` has the variables that the template's imports have set."""
    code = 1
    leaving = WorkerExit()
    try:
        os.setpgid(0, 0)
        request = _take_request(connection)
        _start_anew(request, set_on_import)
        exec(request.code, {})
    except SystemExit as asked:
        code = asked.code if isinstance(asked.code, int) else int(asked.code is not None)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    if leaving.has_native_code():
        # Taking torch apart costs many times as much as all the rest of a warm worker's life.
        sys.exit(code)
    leaving.run_python_hooks()
    flush_streams()
    reporter.exit_now(code)


@changes.repair(
    "A warm worker gets what exec would pass on, generators with seeds of their own, and its "
    "trainer for `os.getppid()`.",
    test="test_a_warm_worker_starts_as_a_cold_one_does",
)
def _start_anew(request: WorkerRequest, set_on_import: dict[str, str]) -> None:
    os.chdir(request.folder)
    os.umask(request.umask)
    os.environ.clear()
    os.environ.update(request.environment | set_on_import)
    resource.setrlimit(resource.RLIMIT_NOFILE, request.open_files)
    sys.argv[:] = ["-c", "--multiprocessing-fork"]
    # These remember what each folder held when the template looked.
    sys.path_importer_cache.clear()
    # torch seeds a worker only after the user's modules have been imported.
    generators.seed_globals_by_chance()
    own_pid, real = os.getpid(), os.getppid
    patches.replace(os, "getppid", lambda: request.parent if os.getpid() == own_pid else real())


def _take_request(connection: socket.socket) -> WorkerRequest:
    """Reads the request, and puts its descriptors at the numbers that they have in the trainer."""
    request: WorkerRequest = receive(connection)
    above = max(request.descriptors) + 1
    waiting = []
    for _ in request.descriptors:
        (received,) = socket.recv_fds(connection, 1, 1)[1]
        waiting.append(fcntl.fcntl(received, fcntl.F_DUPFD, above))
        os.close(received)
    if request.joins_namespace:
        tmpfs.join(request.parent)
    with connection:
        send(connection, os.getpid())
    for held, number in zip(waiting, request.descriptors, strict=True):
        os.dup2(held, number)
        os.close(held)
    return request


@changes.repair(
    "A warm worker runs the exit handlers and finalizers of a real one, and exits in full if it "
    "loaded native code.",
    test="native_exit_handler_that_aborts",
    blind_spot="The exit hooks of torch and of `preload` libraries are left out.",
)
class WorkerExit:
    """Ends a warm worker as a new interpreter ends, short of taking torch itself apart."""

    def __init__(self) -> None:
        process_state.forget_exit_handlers()
        atexit.register(logging.shutdown)
        self._inherited = len(sys.modules)
        self._opened_library = False
        sys.addaudithook(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" and args[0]:
            self._opened_library = True

    def _new_modules(self) -> list[str]:
        return list(sys.modules)[self._inherited :]

    def has_native_code(self) -> bool:
        """Native libraries have exit hooks of their own, which only a real exit runs."""
        extensions = tuple(importlib.machinery.EXTENSION_SUFFIXES)
        modules = (sys.modules[name] for name in self._new_modules())
        files = (vars(each).get("__file__") for each in modules if type(each) is type(sys))
        return self._opened_library or any(
            str(file).endswith(extensions) and origin_of(file) in ("library", "user")
            for file in files
            if file
        )

    def run_python_hooks(self) -> None:
        """The exit handlers, and then the finalizers of what the worker's modules hold.

        What the dataset and `worker_init_fn` lead to stays alive, as it does in a real worker.
        """
        process_state.run_exit_handlers()
        modules = [sys.modules.pop(name) for name in reversed(self._new_modules())]
        survivors = [weakref.ref(each) for each in modules if type(each) is type(sys)]
        del modules
        gc.collect()
        for module in filter(None, (each() for each in survivors)):
            vars(module).clear()
        gc.collect()
