"""How the processes that a script starts find its run, and how the run finds them.

    script, torchrun --environment--> new interpreter: sitecustomize --imports torch--> ScriptHooks
                                                                                           | loader
    monitor <------------------- registered/PID, and a channel of its own <----------------'

A process registers when it first needs a channel. Its member number is its pid, and 0 for the
script's first process. Its parent writes its exit code there, if that is not 0.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import marshal
import os
import pickle
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import PLUGIN
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot

#: The variable that holds the run's folder. The hook does nothing if it is unset or empty.
RUN = "PYTEST_DATALOADER_RUN"
#: Says which of its parent's `multiprocessing` children a process is, alike in every run.
LINEAGE = "PYTEST_DATALOADER_LINEAGE"
#: The member number of the process that the reaper starts.
FIRST = 0
#: For a trainer and as many workers as most have.
_RESERVED_SLOTS = 64
_HEADER_BYTES = ctypes.sizeof(ctypes.c_int64)
#: This file is renamed when the watching of a command stops.
_WATCHING, _STOPPED = "watching", "stopped "
_LONGEST_REASON = 150
_TROUBLES = {
    errno.ENOSPC: "the temporary folder is full",
    errno.ENOENT: "its files were removed from the temporary folder",
}
_HOOK = os.path.join(PLUGIN, "child", "hook")


@dataclass(frozen=True)
class Member:
    """A process of a script says what it is. It says so again when that changes."""

    #: When it registered, by `time.monotonic()`.
    since: float
    #: In its process group, or as its launcher's variables say.
    rank: int = 0
    size: int = 1
    #: How many of the ranks are on this machine, where the launcher tells.
    local_size: int | None = None
    #: It has iterated a loader or joined a group. The failure of a mere helper is no finding.
    trains: bool = False
    #: What to call it, if it is no rank.
    name: str = ""


def invite(folder: str, news: object, paths: Sequence[str], seed: int | None) -> dict[str, str]:
    """Writes what a new process must know, and returns the variables that lead it there."""
    os.makedirs(os.path.join(folder, "registered"), exist_ok=True)
    with open(os.path.join(folder, "news"), "wb") as file:
        pickle.dump(news, file)
    with open(os.path.join(folder, "hook"), "wb") as file:
        marshal.dump((sys.prefix, list(paths), seed), file)
    search_path = filter(None, [_HOOK, os.environ.get("PYTHONPATH")])
    return {RUN: folder, LINEAGE: "", "PYTHONPATH": os.pathsep.join(search_path)}


def news_in(folder: str) -> object:
    with open(os.path.join(folder, "news"), "rb") as file:
        return pickle.load(file)


def why_unfollowed(folder: str) -> str | None:
    """What the hook said, if a process imported torch and could not join."""
    with contextlib.suppress(OSError), open(os.path.join(folder, "unfollowed")) as file:
        return file.read().partition("\n")[0]
    return None


def begin_watching(folder: str) -> None:
    with open(os.path.join(folder, _WATCHING), "w"):
        pass


def marker_paths(folder: str, why: str) -> tuple[str, str]:
    """The file that stands while a command is watched, and its name once that has stopped."""
    name = re.sub(r"[^ -~]|/", "?", why)[:_LONGEST_REASON]
    return os.path.join(folder, _WATCHING), os.path.join(folder, _STOPPED + name)


def stop_watching(folder: str, error: Exception) -> None:
    """Tells every process of a watched command. A rename needs no room and no descriptor."""
    with contextlib.suppress(Exception):
        os.rename(*marker_paths(folder, reason_for(error)))


def reason_for(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return _TROUBLES.get(error.errno, os.strerror(error.errno))
    return str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"


def why_stopped(folder: str) -> str | None:
    """None while the command is watched."""
    if os.path.exists(os.path.join(folder, _WATCHING)):
        return None
    names = glob.glob(f"{_STOPPED}*", root_dir=folder)
    return names[0].removeprefix(_STOPPED) if names else _TROUBLES[errno.ENOENT]


def _registration_file(folder: str, member: int) -> str:
    return os.path.join(folder, "registered", str(member))


def register(folder: str) -> int:
    with open(_registration_file(folder, os.getpid()), "w"):
        return os.getpid()


def registered_in(folder: str) -> list[int]:
    try:
        return [FIRST, *map(int, os.listdir(os.path.join(folder, "registered")))]
    except OSError:
        return [FIRST]


def note_exit(folder: str, pid: int, code: int) -> None:
    """Does nothing for a process that has not registered."""
    with contextlib.suppress(OSError), open(_registration_file(folder, pid), "r+") as file:
        file.write(str(code))


def exit_of(folder: str, member: int) -> int | None:
    with contextlib.suppress(OSError, ValueError), open(_registration_file(folder, member)) as file:
        return int(file.read())
    return None


class ScriptChannel(Channel):
    """One member's channel. Its `others` are those that have registered at the time of asking."""

    def __init__(self, folder: str, member: int = FIRST) -> None:
        super().__init__(folder, member)
        self._known = {member}

    @property
    def others(self) -> list[Channel]:
        for member in registered_in(self.folder):
            if member not in self._known:
                # A process at its limit of open files sees no more of them.
                with contextlib.suppress(OSError):
                    self._others.append(Channel(self.folder, member))
                    self._known.add(member)
        return self._others

    @property
    def ranks(self) -> int:
        return 1 + len(self.peers())

    def peers(self) -> list[Channel]:
        """Those of the other ranks that have not ended."""
        size = self.slot(TRAINER).group_size
        if size < 2:
            return []
        trainers = ((other, other.active().get(TRAINER)) for other in self.others)
        return [other for other, slot in trainers if slot and slot.group_size == size]


class WatchedChannel(ScriptChannel):
    """Of a run that is the user's own. It raises OSError where going on could harm the job."""

    def __init__(self, folder: str, member: int) -> None:
        super().__init__(folder, member)
        self._log_file = os.fstat(self._log.descriptor)
        self._marker = self.path(_WATCHING)
        try:
            self._reserve(_RESERVED_SLOTS)
        except OSError:
            self.close()
            raise

    def _reserve(self, slots: int) -> None:
        """Even reading a mapped page for which there is no room would kill the process."""
        if hasattr(os, "posix_fallocate"):
            with open(self.own_path("board"), "r+b") as board:
                os.posix_fallocate(board.fileno(), 0, _HEADER_BYTES + slots * ctypes.sizeof(Slot))

    @property
    def others(self) -> list[Channel]:
        """Nothing is paced or added up across ranks."""
        return []

    def claim(self, number: int) -> Slot:
        if number >= _RESERVED_SLOTS:
            self._reserve(number + 1)
        return super().claim(number)

    def emit(self, event: object) -> None:
        # With no reader, the log would grow for as long as the job runs.
        os.stat(self._marker)
        # A job that closes all descriptors gets this number for the next file of its own.
        if not os.path.samestat(os.fstat(self._log.descriptor), self._log_file):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        super().emit(event)


def unregister(folder: str, member: int) -> None:
    for path in [
        _registration_file(folder, member),
        *glob.glob(f"{glob.escape(folder)}/{member}-*"),
    ]:
        with contextlib.suppress(OSError):
            os.unlink(path)
