"""How the processes that a script starts find its run, and how the run finds them.

    script, torchrun --environment--> new interpreter: hook --imports torch--> follower
                                                                                  | meets a loader
    monitor <------------------- seats/PID, and a channel of its own <------------'

A process takes a seat when it first needs a channel. The seat's number is its pid, and 0 for the
script's first process. Its parent writes its exit code there, if that is not 0.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import marshal
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.model.origins import PLUGIN
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot

#: The variable that holds the run's folder. The hook does nothing if it is unset or empty.
RUN = "PYTEST_DATALOADER_RUN"
#: Says which of its parent's `multiprocessing` children a process is, alike in every run.
LINEAGE = "PYTEST_DATALOADER_LINEAGE"
#: The seat of the process that the reaper starts.
FIRST = 0
#: For a trainer and as many workers as most have.
_RESERVED_SLOTS = 64
_HOOK = os.path.join(PLUGIN, "child", "hook")


@dataclass(frozen=True)
class Member:
    """A process of a script says what it is. It says so again when that changes."""

    #: When it took its seat, by `time.monotonic()`.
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
    os.makedirs(os.path.join(folder, "seats"), exist_ok=True)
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


def _seat_file(folder: str, seat: int) -> str:
    return os.path.join(folder, "seats", str(seat))


def take_seat(folder: str) -> int:
    with open(_seat_file(folder, os.getpid()), "w"):
        return os.getpid()


def seats_in(folder: str) -> list[int]:
    try:
        return [FIRST, *map(int, os.listdir(os.path.join(folder, "seats")))]
    except OSError:
        return [FIRST]


def note_exit(folder: str, pid: int, code: int) -> None:
    """Does nothing for a process that has no seat."""
    with contextlib.suppress(OSError), open(_seat_file(folder, pid), "r+") as file:
        file.write(str(code))


def exit_of(folder: str, seat: int) -> int | None:
    with contextlib.suppress(OSError, ValueError), open(_seat_file(folder, seat)) as file:
        return int(file.read())
    return None


class ScriptChannel(Channel):
    """One seat's channel. Its `others` are those that are taken at the time of asking."""

    def __init__(self, folder: str, seat: int = FIRST) -> None:
        super().__init__(folder, seat)
        self._known = {seat}

    @property
    def others(self) -> list[Channel]:
        for seat in seats_in(self.folder):
            if seat not in self._known:
                # A process at its limit of open files sees no more of them.
                with contextlib.suppress(OSError):
                    self._others.append(Channel(self.folder, seat))
                    self._known.add(seat)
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
    """Of a run that is the user's own, and must go on when the disk is full."""

    def __init__(self, folder: str, seat: int) -> None:
        super().__init__(folder, seat)
        if hasattr(os, "posix_fallocate"):
            # Writing to a mapped page for which there is no room would kill the process.
            with open(self.own_path("board"), "r+b") as board:
                os.posix_fallocate(board.fileno(), 0, _RESERVED_SLOTS * ctypes.sizeof(Slot))

    @property
    def others(self) -> list[Channel]:
        """Nothing is paced or added up across ranks."""
        return []

    def emit(self, event: object) -> None:
        with contextlib.suppress(OSError):
            super().emit(event)


def remove_seat(folder: str, seat: int) -> None:
    for path in [_seat_file(folder, seat), *glob.glob(f"{glob.escape(folder)}/{seat}-*")]:
        with contextlib.suppress(OSError):
            os.unlink(path)
