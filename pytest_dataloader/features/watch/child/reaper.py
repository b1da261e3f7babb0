"""A reaper's duty for a watched command, whose parent it is.

The command gets the controller's streams and its process group, and so its terminal. What it leaves
running on purpose is left alone. All that it started is ended only if it was killed, or if the
controller was.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from pytest_dataloader.child.reaper import endings
from pytest_dataloader.child.reaper.reaper import Duty
from pytest_dataloader.protocol.descendants import WatchedChannel, note_exit, registered_in
from pytest_dataloader.system import processes

_POLL_SECONDS = 0.02
#: A resource tracker gets this long to remove its semaphores and blocks.
_GRACE_SECONDS = 1.0
_LINGER_SECONDS = 1.0


class RunWatched(Duty):
    # The run may last for days.
    collects_orphans = True

    def __init__(
        self, words: Sequence[str], variables: Mapping[str, str], folder: str | None
    ) -> None:
        self._words, self._variables, self._folder = words, variables, folder
        self._command: subprocess.Popen[bytes] | None = None
        self._code: int | None = None

    def start(self, fork: Callable[[], int]) -> list[int]:
        environment = {**os.environ, **self._variables}
        self._command = subprocess.Popen(self._words, env=environment, close_fds=False)
        # A signal to the job's process group must not end this process too.
        os.setpgid(0, 0)
        with open(os.devnull, "r+") as nothing:
            for stream in range(3):
                os.dup2(nothing.fileno(), stream)
        return [self._command.pid]

    def note_exit(self, pid: int, code: int) -> None:
        if self._folder:
            note_exit(self._folder, pid, code)
        if self._command and pid == self._command.pid:
            self._code = code

    def clean_up(self, was_dismissed: bool, release: Callable[[], None]) -> None:
        folder, code = self._folder, self._code
        try:
            if not was_dismissed or code is None or code < 0:
                _end(processes.descendants(), grace=_GRACE_SECONDS)
            elif code:
                _end(_loading(folder), grace=0)
            elif _loading(folder):
                # The command has left training in the background, and new workers need the folder.
                release()
                while _loading(folder):
                    time.sleep(_LINGER_SECONDS)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)


def _loading(folder: str | None) -> list[psutil.Process]:
    """The trainers and workers that are alive. A pid of one that is gone may be another's now."""
    if not folder:
        return []
    pids = set()
    for member in registered_in(folder)[1:]:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(WatchedChannel(folder, member)) as own,
        ):
            pids.update(own.pids())
    ours = (each for each in processes.descendants() if each.pid in pids)
    return [each for each in ours if processes.is_alive(each.pid)]


def _end(victims: list[psutil.Process], grace: float) -> None:
    for end, seconds in ((psutil.Process.terminate, grace), (psutil.Process.kill, _GRACE_SECONDS)):
        for victim in victims:
            with contextlib.suppress(psutil.Error):
                end(victim)
        deadline = time.monotonic() + seconds
        while any(processes.is_alive(each.pid) for each in victims) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    if grace:
        endings.end_descendants()
    endings.remove_torch_segments(each.pid for each in victims)
