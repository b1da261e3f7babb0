"""The warm template's own process: imports torch once, then forks a worker for each request.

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

from pytest_dataloader.child.trainer import worker_processes
from pytest_dataloader.child.warm.worker import become_worker
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.protocol.warm_requests import NUMBER, RUN_IS_OVER
from pytest_dataloader.system import huge_pages, processes


def main(descriptor: str, *preload: str) -> None:
    gc.freeze()
    template_socket = socket.socket(fileno=int(descriptor))
    try:
        # A worker unpickles the trainer's process object, so that module is needed too.
        for name in (worker_processes.__name__, *preload):
            importlib.import_module(name)
        torch_internals.import_ahead()
    except Exception as error:
        template_socket.sendall(f"{type(error).__name__}: {error}".encode()[:4000])
        return
    gc.freeze()
    huge_pages.gather()
    template_socket.sendall(b"ready")
    processes.adopt_orphans()
    _serve(template_socket)
    processes.kill_descendants()
    os._exit(0)


def _serve(template_socket: socket.socket) -> None:
    """Each worker has a socket to its trainer, over which its exit code goes out.

    A worker outlives its trainer until the run is over, so that the reaper can see its open files.
    """
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    connections: dict[int, socket.socket] = {}
    poller = select.poll()
    poller.register(template_socket, select.POLLIN)
    poller.register(woken, select.POLLIN)
    while True:
        ready = dict(poller.poll())
        if woken.fileno() in ready:
            woken.recv(4096)
            _reap(connections)
        if template_socket.fileno() in ready:
            message, passed, _, _ = socket.recv_fds(template_socket, 1, 1)
            if not message:
                # A signal must not be written to a closed socket: see `child_endings`.
                signal.set_wakeup_fd(-1)
                return
            if message == RUN_IS_OVER:
                # What a worker started may outlive it, as torch's shared-memory manager must.
                for pid in connections:
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                if _reap(connections):
                    processes.kill_descendants()
                continue
            connection = socket.socket(fileno=passed[0])
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for other in (template_socket, woken, waker, *connections.values()):
                    other.close()
                become_worker(connection)
            connections[pid] = connection


def _reap(connections: dict[int, socket.socket]) -> bool:
    """Tells trainers how their workers ended. False if no child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if connection := connections.pop(ended[0], None):
                with connection, contextlib.suppress(OSError):
                    connection.sendall(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
    except ChildProcessError:
        return False
    return True
