"""How a trainer asks the warm template for a worker."""

from __future__ import annotations

import multiprocessing.popen_spawn_posix
import multiprocessing.util
import os
import pickle
import resource
import select
import socket
from typing import Any

from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.protocol.warm_requests import NUMBER, WorkerRequest

#: In a trainer: the socket to ask through, and whether workers must join its namespace.
_template_socket: tuple[int, bool] | None = None


def use_template(descriptor: int, private_mount: bool) -> None:
    global _template_socket
    _template_socket = descriptor, private_mount


@changes.condition(
    "Under warm spawn, the template forks the worker in place of a new interpreter.",
    test="test_a_spawned_worker_runs_its_finalizers",
)
class Popen(multiprocessing.popen_spawn_posix.Popen):
    def _launch(self, process: Any) -> None:
        with patches.replace(multiprocessing.util, "spawnv_passfds", self._request_worker):
            super()._launch(process)  # type: ignore[misc]

    def _request_worker(self, program: Any, command: list[str], passed: list[int]) -> int:
        assert _template_socket
        self._connection, theirs = socket.socketpair()
        with theirs, socket.socket(fileno=os.dup(_template_socket[0])) as template_socket:
            socket.send_fds(template_socket, [b"w"], [theirs.fileno()])
        request = WorkerRequest(
            command[command.index("-c") + 1],
            sorted({1, 2, *passed}),
            os.getcwd(),
            dict(os.environ),
            resource.getrlimit(resource.RLIMIT_NOFILE),
            os.getpid() if _template_socket[1] else None,
        )
        data = pickle.dumps(request)
        self._connection.sendall(NUMBER.pack(len(data)) + data)
        for descriptor in request.descriptors:
            socket.send_fds(self._connection, [b"d"], [descriptor])
        return self._number()

    def _number(self) -> int:
        data = self._connection.recv(NUMBER.size, socket.MSG_WAITALL)
        if len(data) < NUMBER.size:
            raise RuntimeError("the warm template has died")
        return int(NUMBER.unpack(data)[0])

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            if poller.poll(0 if flag == os.WNOHANG else None):
                self.returncode = self._number()
                self._connection.close()
        return self.returncode
