"""Turns a fork of the warm template into the worker that a trainer asked for."""

from __future__ import annotations

import fcntl
import os
import pickle
import resource
import socket
import sys
from typing import NoReturn

from pytest_dataloader.child.taps import reporter
from pytest_dataloader.child.worker import warm_exit
from pytest_dataloader.protocol.warm_requests import NUMBER, WorkerRequest
from pytest_dataloader.system.shm import tmpfs
from pytest_dataloader.system.streams import flush_streams


def become_worker(connection: socket.socket) -> NoReturn:
    code = 1
    leaving = warm_exit.WorkerExit()
    try:
        os.setpgid(0, 0)
        request = _take_request(connection)
        os.chdir(request.folder)
        os.environ.clear()
        os.environ.update(request.environment)
        resource.setrlimit(resource.RLIMIT_NOFILE, request.open_files)
        sys.argv[:] = ["-c", "--multiprocessing-fork"]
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


def _take_request(connection: socket.socket) -> WorkerRequest:
    """Reads the request, and puts its descriptors at the numbers that they have in the trainer."""
    (size,) = NUMBER.unpack(connection.recv(NUMBER.size, socket.MSG_WAITALL))
    request: WorkerRequest = pickle.loads(connection.recv(size, socket.MSG_WAITALL))
    above = max(request.descriptors) + 1
    waiting = []
    for _ in request.descriptors:
        (received,) = socket.recv_fds(connection, 1, 1)[1]
        waiting.append(fcntl.fcntl(received, fcntl.F_DUPFD, above))
        os.close(received)
    if request.namespace_of:
        tmpfs.join(request.namespace_of)
    with connection:
        connection.sendall(NUMBER.pack(os.getpid()))
    for held, number in zip(waiting, request.descriptors, strict=True):
        os.dup2(held, number)
        os.close(held)
    return request
