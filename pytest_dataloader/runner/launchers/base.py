"""What all launchers share: the reaper, under which every run's processes live.

The supervisor calls `launch`. A subclass says only how the reaper's child becomes the trainer.
The reaper is told to clean up over a socket, so it does so too when the controller is killed.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import select
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import psutil

from pytest_dataloader.child.reaper import reaper
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.setup import ProcessSetup, TrainerSetup
from pytest_dataloader.runner import gpu
from pytest_dataloader.runner.launchers import warm
from pytest_dataloader.system import processes

#: Turns the process that calls it into the trainer of this rank.
Entry = Callable[[int], NoReturn]
#: How long the template may take to end a run's warm workers.
_WARM_EXIT_SECONDS = 5.0


@dataclass(frozen=True)
class Launched:
    """A run in progress."""

    container: Container
    #: Waits for some seconds, or until a trainer has ended. False if the reaper itself is gone.
    wait: Callable[[float], bool]


class Launcher(abc.ABC):
    #: Its value of the `trainer` setting.
    kind: str

    @abc.abstractmethod
    def _entry(self, job: Job, setup: TrainerSetup, deadline: float | None) -> Entry:
        """Does what must be done in the controller, and returns the trainer's entry point."""

    def _container(self, plan: Plan) -> Container:
        return Container()

    def get_ready(self, plan: Plan) -> None:
        """Does the waiting before the run has a folder, which no reaper could yet remove."""
        if plan.warm:
            warm.template_for(plan.settings.preload).wait()

    @contextlib.contextmanager
    def launch(
        self, job: Job, plan: Plan, channel: Channel, deadline: float | None
    ) -> Iterator[Launched]:
        setup = self._setup(job, plan, channel.folder)
        entry = self._entry(job, setup, deadline)
        to_reaper, to_controller = socket.socketpair()
        with to_reaper:
            with to_controller:
                reaper_pid = processes.fork()
                if reaper_pid == 0:
                    to_reaper.close()
                    reaper.run(channel, plan, to_controller, entry)
            try:
                container = setup.container.with_relative(reaper_pid)
                yield Launched(container, functools.partial(_wait, to_reaper))
            finally:
                _dismiss(reaper_pid, to_reaper)
                if plan.warm:
                    _await_warm_workers(plan, channel)

    def _setup(self, job: Job, plan: Plan, folder: str) -> TrainerSetup:
        process = ProcessSetup(
            folder,
            plan,
            has_gpu=gpu.has_gpu(),
            module_files=job.surroundings.module_files,
            has_before_epoch=job.before_epoch is not None,
            in_script=isinstance(job.source, Script),
        )
        setup = TrainerSetup(process, port=_free_port() if plan.in_group else 0)
        if plan.warm:
            template = warm.template_for(plan.settings.preload)
            template.wait()
            setup = replace(setup, template_socket=template.socket.fileno())
        return replace(setup, container=self._container(plan))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait(to_reaper: socket.socket, seconds: float) -> bool:
    poller = select.poll()
    poller.register(to_reaper, select.POLLIN)
    if not poller.poll(1000 * seconds):
        return True
    with contextlib.suppress(ConnectionError):
        return bool(to_reaper.recv(16))
    return False


def _dismiss(reaper_pid: int, to_reaper: socket.socket) -> None:
    """Returns when the reaper hangs up, which it does after it has cleaned up."""
    with contextlib.suppress(OSError):
        to_reaper.send(b"x")
        while to_reaper.recv(16):
            pass
    processes.collect()
    processes.collect_later(reaper_pid)
    # The reaper holds nothing now, but freeing its copy of this process takes a while. That goes
    # on beside the next run, unless it would be the only child that a run leaves to its caller.
    if not warm.has_template():
        processes.collect()


def _await_warm_workers(plan: Plan, channel: Channel) -> None:
    """They are the template's children, so the reaper cannot end them."""
    warm.template_for(plan.settings.preload).end_leftovers()
    deadline = time.monotonic() + _WARM_EXIT_SECONDS
    while any(map(psutil.pid_exists, channel.pids())) and time.monotonic() < deadline:
        time.sleep(0.002)
