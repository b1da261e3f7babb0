"""Events about what lives too long: a worker that does not leave, and what an epoch leaves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pytest_dataloader.model.places import Frame, Place


class ThreadState(NamedTuple):
    name: str
    is_daemon: bool
    frames: tuple[Frame, ...]
    #: For a `Timer`: the function that it waits to call, which is on no stack yet.
    timed: str | None = None


@dataclass(frozen=True)
class Lingering:
    """A worker whose loop has been over for a while, and that has not left."""

    place: Place
    #: Where its main thread is.
    frames: tuple[Frame, ...]
    threads: tuple[ThreadState, ...]


@dataclass(frozen=True)
class WaitedForExit:
    """torch waited long for one worker to leave."""

    place: Place
    seconds: float
    #: It gave up.
    in_vain: bool


class Living(NamedTuple):
    """A process or a thread."""

    is_thread: bool
    #: The system's number for it.
    number: int
    name: str


@dataclass(frozen=True)
class Alive:
    """The run's processes and the trainer's threads, at the end of a pass."""

    place: Place
    living: tuple[Living, ...]


@dataclass(frozen=True)
class Started:
    """In an experiment: who started a process or a thread."""

    number: int
    worker: int
    frames: tuple[Frame, ...]
    #: What multiprocessing calls it. To the system all of those are Python.
    name: str | None = None
