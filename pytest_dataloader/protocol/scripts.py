"""What the processes of a checked script tell of how far it came."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.protocol.channel import Channel

#: The deed of a script that has had its share of batches.
ANOTHER_EPOCH = "begin another epoch"
_LOADING = "loading"
#: Files' times are this coarse.
_CLOCK_TICK = 0.01


@dataclass(frozen=True)
class Stop:
    """We ended the script before its own end."""

    #: The innermost line of the user's own.
    place: Frame | None
    #: What it was about to do, as in "it would ...".
    deed: str

    @classmethod
    def at(cls, stack: Sequence[Frame], deed: str) -> Stop:
        own = [frame for frame in stack if origin_of(frame.file) == "user"]
        return cls(own[-1] if own else None, deed)


@dataclass(frozen=True)
class ScriptCut:
    """A script's epoch was ended early, or the script was stopped before its end."""


@dataclass(frozen=True)
class LengthShortened:
    """A script was told a shorter `len(loader)` than the true one."""


@dataclass(frozen=True)
class WriteDenied:
    """The script was stopped at a write which the scratch layer could not take."""


@dataclass(frozen=True)
class Dropped:
    """The files that a script wrote or removed in its scratch layer."""

    paths: list[str]


@dataclass(frozen=True)
class Stays:
    """The trainer has ended, and waits for the reaper so that no other process notices."""


@dataclass(frozen=True)
class FailedAt:
    """When an error ended the trainer, by `time.monotonic()`."""

    time: float


@dataclass(frozen=True)
class Unreached:
    """The loaders that a script had not come to when it ended."""

    #: Where each was built whose data it had not begun to read. None is for a library's.
    unread: tuple[Frame | None, ...] = ()
    unbuilt: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class LoadingBegan:
    """The moment when the first process of a script began to iterate a loader."""

    #: By the clock of the files, in nanoseconds.
    time: int
    open_files: frozenset[str]


def note_loading_began(channel: Channel) -> None:
    """Runs in a trainer. Files that are finished by now owe nothing to a shortened epoch."""
    if os.path.exists(channel.path(_LOADING)):
        return
    paths = []
    for pid in {os.getpid(), *channel.pids()}:
        with contextlib.suppress(psutil.Error):
            trainer = psutil.Process(pid)
            for process in (trainer, *trainer.children(recursive=True)):
                paths += [file.path for file in process.open_files()]
    time.sleep(_CLOCK_TICK)
    with contextlib.suppress(FileExistsError), open(channel.path(_LOADING), "xb") as file:
        file.write(os.fsencode("\0".join(paths)))


def loading_began(channel: Channel) -> LoadingBegan | None:
    with contextlib.suppress(FileNotFoundError), open(channel.path(_LOADING), "rb") as file:
        paths = os.fsdecode(file.read()).split("\0")
        return LoadingBegan(os.fstat(file.fileno()).st_mtime_ns, frozenset(paths))
    return None
