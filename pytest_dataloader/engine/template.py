"""The warm template's own process: imports torch once, then forks a worker for each order."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
from typing import NoReturn

from ..shm import tmpfs
from . import exiting, family, pages, probe
from .output import flush_streams
from .warm import NUMBER, RUN_IS_OVER, Order


def main(descriptor: str, *preload: str) -> None:
    door = socket.socket(fileno=int(descriptor))
    try:
        for name in ("torch", f"{__package__}.crew", *preload):
            importlib.import_module(name)
        importlib.import_module(f"{__package__}.internals").import_ahead()
    except Exception as error:
        door.sendall(f"{type(error).__name__}: {error}".encode()[:4000])
        return
    gc.freeze()
    pages.gather()
    door.sendall(b"ready")
    family.adopt_orphans()
    _serve(door)
    family.kill_descendants()
    os._exit(0)


def _serve(door: socket.socket) -> None:
    """Each worker has a line to its trainer: its exit code goes out, and a hang-up ends it."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    lines: dict[int, socket.socket] = {}
    while True:
        poller = select.poll()
        poller.register(door, select.POLLIN)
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
        if door.fileno() in ready:
            message, passed, _, _ = socket.recv_fds(door, 1, 1)
            if not message:
                return
            if message == RUN_IS_OVER:
                # What a worker started may outlive it, as torch's shared-memory manager must.
                if _reap(lines):
                    family.kill_descendants()
                continue
            line = socket.socket(fileno=passed[0])
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for other in (door, woken, waker, *lines.values()):
                    other.close()
                _become_worker(line)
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


def _become_worker(line: socket.socket) -> NoReturn:
    code = 1
    leaving = exiting.WorkerExit()
    try:
        os.setpgid(0, 0)
        order = _take_order(line)
        os.chdir(order.folder)
        os.environ.clear()
        os.environ.update(order.environment)
        resource.setrlimit(resource.RLIMIT_NOFILE, order.open_files)
        sys.argv[:] = ["-c", "--multiprocessing-fork"]
        exec(order.code, {})
    except SystemExit as asked:
        code = asked.code if isinstance(asked.code, int) else int(asked.code is not None)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    if leaving.has_native_code():
        # Taking torch apart costs many times as much as all the rest of a warm worker's life.
        sys.exit(code)
    leaving.run_python_hooks()
    flush_streams()
    probe.exit_now(code)


def _take_order(line: socket.socket) -> Order:
    """Reads the order, and puts its descriptors at the numbers that they have in the trainer."""
    (size,) = NUMBER.unpack(line.recv(NUMBER.size, socket.MSG_WAITALL))
    order: Order = pickle.loads(line.recv(size, socket.MSG_WAITALL))
    above = max(order.descriptors) + 1
    waiting = []
    for _ in order.descriptors:
        (received,) = socket.recv_fds(line, 1, 1)[1]
        waiting.append(fcntl.fcntl(received, fcntl.F_DUPFD, above))
        os.close(received)
    if order.namespace_of:
        tmpfs.join(order.namespace_of)
    with line:
        line.sendall(NUMBER.pack(os.getpid()))
    for held, number in zip(waiting, order.descriptors, strict=True):
        os.dup2(held, number)
        os.close(held)
    return order
