"""Starts fresh trainers and commands on Windows, where there is no fork and so no reaper.

A Job Object ends the run's processes, even when the controller is killed, and a sweeper then
removes the run's folder.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from pytest_dataloader.child.trainer import fresh
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.command import Command
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Exited
from pytest_dataloader.runner.launchers.base import Launched
from pytest_dataloader.runner.launchers.fresh import (
    HASH_SEED,
    CannotStart,
    FreshLauncher,
    write_job,
)
from pytest_dataloader.runner.launchers.sweeping import swept_if_killed
from pytest_dataloader.system.windows import jobs

assert sys.platform == "win32"

_POLL_SECONDS = 0.05
#: The trainers that have not been seen to end.
_Running = dict["subprocess.Popen[bytes]", Channel]
#: What a run prints goes to files, which would otherwise get the system's narrow code page.
_STREAMS = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}


class WindowsLauncher(FreshLauncher):
    @contextlib.contextmanager
    def launch(
        self, job: Job, plan: Plan, channel: Channel, deadline: float | None
    ) -> Iterator[Launched]:
        setup = self._setup(job, plan, channel.folder)
        with (
            swept_if_killed(glob.escape(channel.folder)),
            contextlib.closing(jobs.JobObject()) as processes,
        ):
            if obstacle := write_job(channel.path("job"), job, setup):
                raise CannotStart(obstacle)
            with (
                open(channel.path("stdout"), "ab") as output,
                open(channel.path("stderr"), "ab") as errors,
            ):
                running: _Running = {}
                for own in channel.group:
                    slot = own.claim(TRAINER)
                    slot.worker = -1
                    command = fresh.command(channel.path("job"), own.rank)
                    trainer = processes.start(command, output, errors, env=_environment(own.rank))
                    slot.pid = trainer.pid
                    running[trainer] = own
            yield Launched(setup.container, functools.partial(_wait, running))


def _environment(rank: int) -> dict[str, str]:
    variables = {**os.environ, **_STREAMS, **fresh.variables(HASH_SEED, rank)}
    # The controller may itself be a process of another run.
    variables.pop(descendants.RUN, None)
    return variables


def _wait(running: _Running, seconds: float) -> bool:
    time.sleep(seconds)
    for trainer in list(running):
        if trainer.poll() is not None:
            running.pop(trainer).emit(Exited(TRAINER, trainer.pid, trainer.returncode))
    return True


def run_command(command: Command, seconds: float, meanwhile: Callable[[], None]) -> int | None:
    deadline = time.monotonic() + seconds
    with contextlib.closing(jobs.JobObject()) as processes, open(command.output, "ab") as output:
        program = processes.start(
            command.arguments, output, output, cwd=command.cwd, env=command.environment
        )
        while program.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            meanwhile()
        return program.returncode
