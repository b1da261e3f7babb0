"""The warm template's own process: imports torch once, then forks a worker for each order."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket

from pytest_dataloader.child.worker.warm_start import become_worker
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.protocol.warm_requests import NUMBER, RUN_IS_OVER
from pytest_dataloader.system import huge_pages, processes


def main(descriptor: str, *preload: str) -> None:
    template_socket = socket.socket(fileno=int(descriptor))
    try:
        for name in ("pytest_dataloader.child.trainer.worker_context", *preload):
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
    """Each worker has a line to its trainer: its exit code goes out, and a hang-up ends it."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    lines: dict[int, socket.socket] = {}
    while True:
        poller = select.poll()
        poller.register(template_socket, select.POLLIN)
        poller.register(woken, select.POLLIN)
        for line in lines.values():
            # Not for input: the worker may still be reading its order from the line.
            poller.register(line, select.POLLHUP)
        ready = dict(poller.poll())
        for pid in [pid for pid, line in lines.items() if line.fileno() in ready]:
            _kill(pid)
            lines.pop(pid).close()
        if woken.fileno() in ready:
            woken.recv(4096)
            _reap(lines)
        if template_socket.fileno() in ready:
            message, passed, _, _ = socket.recv_fds(template_socket, 1, 1)
            if not message:
                return
            if message == RUN_IS_OVER:
                # What a worker started may outlive it, as torch's shared-memory manager must.
                if _reap(lines):
                    processes.kill_descendants()
                continue
            line = socket.socket(fileno=passed[0])
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for other in (template_socket, woken, waker, *lines.values()):
                    other.close()
                become_worker(line)
            lines[pid] = line


def _kill(pid: int) -> None:
    """Ends a worker and whatever it started."""
    for send in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            send(pid, signal.SIGKILL)


def _reap(lines: dict[int, socket.socket]) -> bool:
    """Tells trainers how their workers ended. False if no child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if line := lines.pop(ended[0], None):
                with line, contextlib.suppress(OSError):
                    line.sendall(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
    except ChildProcessError:
        return False
    return True
