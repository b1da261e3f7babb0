"""The reaper of a `Command`: a fork of the controller that runs it and ends all that it starts.

`runner/launchers/command.py` calls `run` in the fork. It answers once, with the exit status or with
why the program could not start. It outlives the controller, so no process is left when pytest is
killed.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import subprocess
from typing import NoReturn

from pytest_dataloader.child.reaper import endings
from pytest_dataloader.protocol.command import Command, Mounts
from pytest_dataloader.system import hiding, processes
from pytest_dataloader.system.shm import tmpfs

_POLL_MILLISECONDS = 50
#: The program's resource tracker gets this long to remove its semaphores and blocks.
_GRACE_SECONDS = 1.0


def run(command: Command, to_controller: socket.socket) -> NoReturn:
    """Input or a hang-up on `to_controller` means that the program must be ended."""
    answer: int | str | None = None
    try:
        # A collection here would run the finalizers of the test's garbage a second time.
        gc.disable()
        parent = os.getppid()
        os.setsid()
        processes.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if command.mounts:
            _mount(command.mounts)
        process = _start(command)
        try:
            answer = _wait(process, to_controller, parent)
        finally:
            _clean_up(process.pid)
    except BaseException as error:
        answer = str(error)
    finally:
        with contextlib.suppress(OSError):
            to_controller.sendall(json.dumps(answer).encode())
        endings.hang_up(to_controller)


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


def _wait(
    process: subprocess.Popen[bytes], to_controller: socket.socket, parent: int
) -> int | None:
    poller = select.poll()
    poller.register(to_controller, select.POLLIN)
    # Another fork of the test process may hold the socket open, so watch the parent too.
    while process.poll() is None and os.getppid() == parent:
        if poller.poll(_POLL_MILLISECONDS):
            break
    return process.returncode


def _clean_up(group: int) -> None:
    pids = [group, *(each.pid for each in processes.descendants())]
    endings.ask_to_end(group, _GRACE_SECONDS)
    endings.end_descendants(group)
    endings.remove_torch_segments(pids)
