"""How a trainer asks a warm template for a worker, and when it starts a cold one instead."""

from __future__ import annotations

import multiprocessing.popen_spawn_posix
import multiprocessing.util
import os
import resource
import select
import socket
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.children import leftovers
from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.model.places import Place
from pytest_dataloader.protocol.warm_requests import (
    Spawned,
    Templates,
    WorkerRequest,
    receive,
    send,
)
from pytest_dataloader.system.inheritance import Inheritance

#: A cold start counts toward the loader's timeout. It is no danger to one of at least these
#: seconds, and of this many times what the templates took to start.
_AMPLE_SECONDS, _AMPLE_STARTS = 30, 10

_templates: Templates | None = None


def use_templates(templates: Templates | None) -> None:
    global _templates
    _templates = templates


def launcher_for(loader: Any, place: Place) -> _Launcher | None:
    """What starts this worker in the place of `Process._Popen`. None leaves it cold."""
    if not _templates:
        return None
    reporter, inheritance = current_reporter(), Inheritance.now()
    why_cold = None
    if 0 < getattr(loader, "timeout", 0) < max(_AMPLE_SECONDS, _AMPLE_STARTS * _templates.seconds):
        why_cold = "the loader's timeout also counts the start of a worker"
    elif changed := _templates.change_in(inheritance):
        why_cold = f"{changed} was changed before the workers started"
    if why_cold:
        reporter.emit(Spawned(why_cold))
        return None
    # Each template has a hash seed of its own, so workers that should disagree take turns.
    turn = (place.worker + place.epoch + reporter.setup.rank) % len(_templates.sockets)
    return _Launcher(_templates.sockets[turn], inheritance.environment)


class _Launcher:
    def __init__(self, template: int, environment: dict[str, str]) -> None:
        self._template, self._environment = template, environment

    def __call__(self, process: Any) -> Popen:
        # The process is about to be pickled with all of its attributes.
        del process._Popen
        return Popen(process, self._template, self._environment)


@changes.condition(
    "Under warm spawn, a template forks the worker in place of a new interpreter.",
    test="test_a_spawned_worker_runs_its_finalizers",
    blind_spot="The worker starts sooner, and is no child of its trainer. A failure is confirmed "
    "with cold workers.",
)
class Popen(multiprocessing.popen_spawn_posix.Popen):
    def __init__(self, process: Any, template: int, environment: dict[str, str]) -> None:
        self._template, self._environment = template, environment
        with patches.replace(multiprocessing.util, "spawnv_passfds", self._request_worker):
            super().__init__(process)

    def _request_worker(self, program: Any, command: list[str], passed: list[int]) -> int:
        reporter = current_reporter()
        reporter.emit(Spawned(why_cold=None))
        self._connection, theirs = socket.socketpair()
        # The user's code may have set a default timeout for all new sockets.
        for each in (self._connection, theirs):
            each.setblocking(True)
        with theirs, socket.socket(fileno=os.dup(self._template)) as template_socket:
            template_socket.setblocking(True)
            socket.send_fds(template_socket, [b"w"], [theirs.fileno()])
        umask = os.umask(0o077)
        os.umask(umask)
        request = WorkerRequest(
            code=command[command.index("-c") + 1],
            descriptors=sorted({1, 2, *passed}),
            folder=os.getcwd(),
            environment=self._environment,
            open_files=resource.getrlimit(resource.RLIMIT_NOFILE),
            umask=umask,
            parent=os.getpid(),
            joins_namespace=reporter.plan.backend == "tmpfs",
        )
        send(self._connection, request)
        for descriptor in request.descriptors:
            socket.send_fds(self._connection, [b"d"], [descriptor])
        pid = self._number()
        leftovers.look_beside(pid)
        return pid

    def _number(self) -> int:
        try:
            return int(receive(self._connection))
        except EOFError:
            raise RuntimeError("the warm template has died") from None

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            if poller.poll(0 if flag == os.WNOHANG else None):
                self.returncode = self._number()
                self._connection.close()
        return self.returncode
