"""The reaper of a watched command: a fork of the controller that is the command's parent.

`runner/launchers/watched.py` calls `run` in the fork. The command gets the controller's streams and
its process group, and so its terminal. The reaper sends its pid, or why it could not start, and
later its exit code.

What a command leaves running on purpose is left alone. All that it started is ended only if it was
killed, or if the controller was.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import psutil

from pytest_dataloader.child.reaper import endings
from pytest_dataloader.protocol.descendants import ScriptChannel, note_exit
from pytest_dataloader.system import processes

_POLL_MILLISECONDS = 20
#: A resource tracker gets this long to remove its semaphores and blocks.
_GRACE_SECONDS = 1.0
_LINGER_SECONDS = 1.0


def run(
    words: Sequence[str], variables: Mapping[str, str], folder: str, to_controller: socket.socket
) -> NoReturn:
    """A byte on `to_controller` means that the controller is done, and a hang-up that it died."""
    try:
        processes.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            command = subprocess.Popen(words, env={**os.environ, **variables}, close_fds=False)
        except OSError as error:
            _tell(to_controller, [error.errno, error.strerror])
        else:
            _attend(command.pid, folder, to_controller)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        endings.hang_up(to_controller)


def _tell(to_controller: socket.socket, value: object) -> None:
    with contextlib.suppress(OSError):
        to_controller.sendall(json.dumps(value).encode() + b"\n")


def _attend(command: int, folder: str, to_controller: socket.socket) -> None:
    # A signal to the job's process group must not end this process too.
    os.setpgid(0, 0)
    with open(os.devnull, "r+") as nothing:
        for stream in range(3):
            os.dup2(nothing.fileno(), stream)
    _tell(to_controller, command)
    code = _wait(command, folder, to_controller)
    if code is None or code < 0:
        _end(processes.descendants(), grace=_GRACE_SECONDS)
    elif code:
        _end(_loading(folder), grace=0)
    elif _loading(folder):
        # The command has left training in the background, and new workers need the folder.
        to_controller.shutdown(socket.SHUT_RDWR)
        while _loading(folder):
            time.sleep(_LINGER_SECONDS)


def _wait(command: int, folder: str, to_controller: socket.socket) -> int | None:
    """The command's exit code, once the controller is done. None if the controller has died."""
    poller = select.poll()
    poller.register(to_controller, select.POLLIN)
    code = None
    while not poller.poll(_POLL_MILLISECONDS):
        # Orphans are collected as they end, since the run may last for days.
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, its_code = ended[0], os.waitstatus_to_exitcode(ended[1])
                note_exit(folder, pid, its_code)
                if pid == command:
                    code = its_code
                    _tell(to_controller, code)
    with contextlib.suppress(OSError):
        if to_controller.recv(1):
            return code
    return None


def _loading(folder: str) -> list[psutil.Process]:
    """The trainers and workers that are alive. A pid of one that is gone may be another's now."""
    with contextlib.closing(ScriptChannel(folder)) as channel:
        pids = set(channel.pids())
    ours = (each for each in processes.descendants() if each.pid in pids)
    return [each for each in ours if processes.is_alive(each.pid)]


def _end(victims: list[psutil.Process], grace: float) -> None:
    for end, seconds in ((psutil.Process.terminate, grace), (psutil.Process.kill, _GRACE_SECONDS)):
        for victim in victims:
            with contextlib.suppress(psutil.Error):
                end(victim)
        deadline = time.monotonic() + seconds
        while any(processes.is_alive(each.pid) for each in victims) and time.monotonic() < deadline:
            time.sleep(_POLL_MILLISECONDS / 1000)
    if grace:
        endings.end_descendants()
    endings.remove_torch_segments(each.pid for each in victims)
