"""What all launchers share: the reaper, under which every run's processes live.

The supervisor calls `launch`. A subclass says only how the reaper's child becomes the trainer.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import psutil

from pytest_dataloader.child.reaper.trainers import Trainers
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.setup import ProcessSetup, TrainerSetup
from pytest_dataloader.runner import folders, gpu
from pytest_dataloader.runner.launchers import warm
from pytest_dataloader.runner.launchers.reaping import Reaper, reaper_for
from pytest_dataloader.system import processes

#: Turns the process that calls it into the trainer of this rank.
Entry = Callable[[int], NoReturn]
#: How long the templates may take to end a run's warm workers.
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
            warm.get_ready(plan.settings.preload)

    @contextlib.contextmanager
    def launch(
        self, job: Job, plan: Plan, channel: Channel, deadline: float | None
    ) -> Iterator[Launched]:
        with contextlib.ExitStack() as afterwards:
            setup = self._setup(job, plan, channel.folder)
            if plan.warm:
                afterwards.callback(_await_warm_workers, channel)
                templates = afterwards.enter_context(warm.lent(plan.settings.preload))
                setup = replace(setup, templates=templates)
            entry = self._entry(job, setup, deadline)
            if job.script:
                entry = functools.partial(_enter_script, job.script, entry)
            with reaper_for(Trainers(channel, plan, entry)) as reaper:
                afterwards.callback(_collect, reaper.pid)
                container = setup.container.with_relative(reaper.pid)
                yield Launched(container, functools.partial(_wait, reaper))

    def _setup(self, job: Job, plan: Plan, folder: str) -> TrainerSetup:
        process = ProcessSetup(
            folder,
            plan,
            has_gpu=gpu.has_gpu(),
            module_files=job.surroundings.module_files,
            in_script=job.script is not None,
        )
        setup = TrainerSetup(process, port=_free_port() if plan.in_group else 0)
        return replace(setup, container=self._container(plan))


def _enter_script(script: Script, entry: Entry, rank: int) -> NoReturn:
    """The reaper stays outside the script's confinement, so that it can clean up."""
    script.enter()
    entry(rank)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait(reaper: Reaper, seconds: float) -> bool:
    is_alive = reaper.wait(seconds)
    if reaper.error:
        folders.check_room()
        raise UsageError(f"the run could not be set up: {reaper.error.strerror}")
    return is_alive


def _collect(reaper_pid: int) -> None:
    processes.collect()
    processes.collect_later(reaper_pid)
    # The reaper holds nothing now, but freeing its copy of this process takes a while. That goes
    # on beside the next run, unless it would be the only child that a run leaves to its caller.
    if not warm.has_template():
        processes.collect()


def _await_warm_workers(channel: Channel) -> None:
    """They are the templates' children, so the reaper cannot end them."""
    deadline = time.monotonic() + _WARM_EXIT_SECONDS
    while any(map(psutil.pid_exists, channel.pids())) and time.monotonic() < deadline:
        time.sleep(0.002)
