"""A reaper's duty for a `Command`: it runs the program, and ends all that this starts."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable

from pytest_dataloader.child.reaper import endings
from pytest_dataloader.child.reaper.reaper import Duty
from pytest_dataloader.protocol.command import Command, Mounts
from pytest_dataloader.system import hiding, processes
from pytest_dataloader.system.shm import tmpfs

#: The program's resource tracker gets this long to remove its semaphores and blocks.
_GRACE_SECONDS = 1.0


class RunCommand(Duty):
    def __init__(self, command: Command) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, fork: Callable[[], int]) -> list[int]:
        os.setsid()
        if self._command.mounts:
            _mount(self._command.mounts)
        self._process = _start(self._command)
        return [self._process.pid]

    def clean_up(self, was_dismissed: bool, release: Callable[[], None]) -> None:
        if self._process:
            group = self._process.pid
            pids = [group, *(each.pid for each in processes.descendants())]
            endings.ask_to_end(group, _GRACE_SECONDS)
            endings.end_descendants(group)
            endings.remove_torch_segments(pids)


def _mount(mounts: Mounts) -> None:
    with tmpfs.own_namespace():
        tmpfs.mount_shm(None)
        hiding.hide(mounts.hidden, mounts.kept)


def _start(command: Command) -> subprocess.Popen[bytes]:
    with open(command.output, "ab") as output:
        return subprocess.Popen(
            command.arguments,
            cwd=command.cwd,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
