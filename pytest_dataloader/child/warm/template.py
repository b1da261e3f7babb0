"""A warm template's own process: imports torch once, then forks a worker for each request.

The controller starts it through `runner.launchers.warm`. It imports none of the user's modules, so
that each worker imports them afresh. When the controller's socket closes, it ends its workers and
itself.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.protocol.warm_requests import RUN_IS_OVER, Ready, send
from pytest_dataloader.system import huge_pages, processes


def main(descriptor: str, *preload: str) -> None:
    template_socket = socket.socket(fileno=int(descriptor))
    before = dict(os.environ)
    try:
        ready = _import_all(preload)
    except Exception as error:
        send(template_socket, Ready(error=f"{type(error).__name__}: {error}"))
        return
    from pytest_dataloader.child.warm.worker import become_worker

    set_on_import = dict(os.environ.items() - before.items())
    # The test's folder may be removed or unmounted while the template lives.
    os.chdir("/")
    huge_pages.gather()
    processes.adopt_orphans()
    send(template_socket, ready)
    with template_socket, processes.child_endings() as woken:
        connection = _serve(template_socket, woken)
    if connection:
        become_worker(connection, set_on_import)
    processes.kill_descendants()
    os._exit(0)


@changes.tap(
    "A template notes which variables its imports read, so that a change of one makes a cold "
    "worker.",
    test="test_what_acts_on_a_new_interpreter_makes_the_workers_cold",
    blind_spot="Those that native code reads are known by their prefixes.",
)
def _import_all(preload: Sequence[str]) -> Ready:
    began, read = time.monotonic(), set()

    def note(real: Callable[..., str], /, environment: Any, name: str) -> str:
        read.add(os.fsdecode(name))
        return real(environment, name)

    # Collecting garbage would take a fifth of torch's import, and free almost nothing.
    gc.disable()
    with patches.wrap(type(os.environ), "__getitem__", note):
        # A worker unpickles the trainer's process object, so that module is needed too.
        from pytest_dataloader.child.trainer.children import worker_processes  # noqa: F401
        from pytest_dataloader.child.warm import worker  # noqa: F401
        from pytest_dataloader.compat import torch_internals

        for name in preload:
            importlib.import_module(name)
        torch_internals.import_ahead()
    gc.freeze()
    gc.enable()
    return Ready(frozenset(read), time.monotonic() - began)


def _serve(template_socket: socket.socket, woken: socket.socket) -> socket.socket | None:
    """In each new worker it returns the socket to its trainer, and in the template at last None.

    The worker's exit code goes out over that socket. A worker outlives its trainer until the run is
    over, so that the reaper can see its open files.
    """
    connections: dict[int, socket.socket] = {}
    poller = select.poll()
    poller.register(template_socket, select.POLLIN)
    poller.register(woken, select.POLLIN)
    while True:
        ready = dict(poller.poll())
        if woken.fileno() in ready:
            woken.recv(4096)
            _reap(connections)
        if template_socket.fileno() not in ready:
            continue
        try:
            message, passed, _, _ = socket.recv_fds(template_socket, 1, 1)
        except ConnectionError:
            return None
        if not message:
            return None
        if message == RUN_IS_OVER:
            _end_workers(connections)
            continue
        connection = socket.socket(fileno=passed[0])
        if (pid := os.fork()) == 0:
            for other in connections.values():
                other.close()
            return connection
        connections[pid] = connection


def _end_workers(connections: dict[int, socket.socket]) -> None:
    # What a worker started may outlive it, as torch's shared-memory manager must.
    for pid in connections:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    if _reap(connections):
        processes.kill_descendants()


def _reap(connections: dict[int, socket.socket]) -> bool:
    """Tells trainers how their workers ended. False if no child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if connection := connections.pop(ended[0], None):
                with connection, contextlib.suppress(OSError):
                    send(connection, os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True
