"""Events that tell how far a run has come, and what it is loading."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_dataloader.model.places import Frame, Place


class Phase(enum.IntEnum):
    """What a process is doing."""

    BOOT = 0  # starting the interpreter, importing, unpickling the dataset
    SOURCE = enum.auto()
    START = enum.auto()  # the trainer pickles the dataset for a worker
    INIT = enum.auto()
    SAMPLER = enum.auto()
    FETCH = enum.auto()
    COLLATE = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()
    LOOP = enum.auto()  # the trainer asks for a batch
    CALLBACK = enum.auto()  # `step`, `before_epoch`, or a script's own code
    IDLE = enum.auto()
    THREAD = enum.auto()  # a helper thread of multiprocessing
    DONE = enum.auto()


@dataclass(frozen=True)
class Feed:
    """The object that decides how many batches come, where that is not one of torch's samplers."""

    role: Literal["sampler", "batch sampler", "dataset", "loader"]
    name: str
    #: The class that gives it a `__len__`, and where that is defined.
    length_class: str | None = None
    length_at: Frame | None = None
    #: Each of the sampler's requests makes one batch, so batches can be counted with no reading.
    is_countable: bool = False


@dataclass(frozen=True)
class Sampling:
    """How a loader picks its samples, for the checks across ranks."""

    #: The path and class of the sampler that is meant to shuffle.
    shuffler: tuple[str, str] | None = None
    #: The path of the first sampler, or of the stream, that has `set_epoch`.
    takes_epoch: str | None = None
    #: It is one of torch's own samplers that give every index once.
    reads_all: bool = False
    #: It is torch's `DistributedSampler`, and gives this rank only a part of the indices.
    divides: bool = False
    drop_last: bool = False
    #: The source gave only the dataset.
    is_ours: bool = False
    #: It comes from a data module, to whose loaders Lightning adds a sampler.
    of_data_module: bool = False


@dataclass(frozen=True)
class Foreign:
    """What an adapter tells of a loader that is not torch's. Of a black box it tells nothing."""

    workers: int = 0
    can_set_workers: bool = False


#: A host has room for this many loaders, whose numbers come after those of the source's own.
MOST_HELD = 1000


def held_number(host: int, position: int) -> int:
    return (host + 1) * MOST_HELD + position


def host_of(number: int) -> int | None:
    """The number of the loader that iterates this one, unless the training loop does."""
    return number // MOST_HELD - 1 if number >= MOST_HELD else None


@dataclass(frozen=True)
class LoaderInfo:
    number: int = 0
    name: str = "DataLoader"
    stream: bool = False
    batched: bool = True
    batch_size: int | None = None
    length: int | None = None
    workers: int = 0
    own_workers: int = 0
    #: How its workers were started. None until they are.
    start: str | None = None
    prefetch: int | None = None
    persistent: bool = False
    pin_memory: bool = False
    #: torch pins its batches in a thread, which it does only with workers and a GPU.
    has_pin_thread: bool = False
    has_init: bool = False
    built_at: Frame | None = None
    #: The user's lines that led there, from the outermost.
    built_from: tuple[Frame, ...] = ()
    generators: dict[str, bytes] = field(default_factory=dict)
    #: Estimated bytes of an object built in the test process.
    inherited_bytes: int = 0
    #: The collate function or the sampler is not torch's own.
    custom_collate: bool = False
    #: Its name among the several that a source gives.
    label: str | None = None
    #: Batches that the loop is known to hold.
    held: int = 2
    #: Loaders with the same stage are iterated at the same time.
    stage: int = 0
    #: Under `resume`: the class of what the loop iterates, if that cannot save and load a state.
    stateless: str | None = None
    #: The class of what the loop iterates has `state_dict` and `load_state_dict`.
    has_state: bool = False
    #: If only a sampler has them: its path in the loader.
    sampler_with_state: str | None = None
    #: It keeps one iterator for all its epochs, so its workers never learn that an epoch has ended.
    is_endless: bool = False
    #: False if torch hands over the workers' batches as they come.
    in_order: bool = True
    feed: Feed | None = None
    #: The user's code behind the dataset has an `except` block that could hide an error.
    may_hide_errors: bool = False
    #: The classes of what its dataset and sampler hold, each with the path of the nearest instance.
    classes: dict[str, str] = field(default_factory=dict)
    sampling: Sampling = Sampling()
    #: In a script: the same for this loader in every rank and every run.
    key: str | None = None
    #: If it is not torch's. Its batches are then read as a stream, and `workers` is 0.
    foreign: Foreign | None = None
    #: Its dataset reads from a loader of its own, so it gets no workers itself.
    owns_workers: bool = False
    #: Its host begins it again at other times than at the start of an epoch.
    is_out_of_step: bool = False

    @property
    def any_workers(self) -> int:
        """Its workers, be they torch's or of its own making."""
        return self.foreign.workers if self.foreign else self.workers

    @property
    def state_holder(self) -> str:
        """The expression for the object whose state a checkpoint holds."""
        return f"loader.{self.sampler_with_state}" if self.sampler_with_state else "loader"

    @property
    def prefetched(self) -> int:
        return self.workers * (self.prefetch or 0)

    @property
    def in_flight(self) -> int:
        """Batches alive at once under a slow step: those prefetched, and those the loop holds."""
        return self.prefetched + self.held

    @property
    def held_in_shm(self) -> int:
        """A pin thread gives the loop copies, which are not in shared memory."""
        return 0 if self.has_pin_thread else self.held

    @property
    def in_shm(self) -> int:
        """The most batches in shared memory. A pin thread may fall behind by the whole prefetch."""
        return self.prefetched + self.held_in_shm

    @property
    def carried_in_shm(self) -> int:
        """The batches there that the loop still holds when the next epoch begins."""
        return max(0, self.held_in_shm - 1)


@dataclass(frozen=True)
class Exited:
    """A process ended. `code` is negative for a signal; `slot` 0 is the trainer."""

    slot: int
    pid: int
    code: int | None
    shm_used: int | None = None


@dataclass(frozen=True)
class PassDone:
    loader: int
    epoch: int
    batches: int
    cut_short: bool
    #: From the first batch to the last.
    seconds: float = 0.0
    #: A script left it before its end.
    dropped: bool = False

    @property
    def is_whole(self) -> bool:
        return not (self.cut_short or self.dropped)


@dataclass(frozen=True)
class Trained:
    """In a rank of a script, an optimizer took a step during this pass."""

    loader: int
    epoch: int
    #: Its model is a replica on every rank, so the ranks are meant to read different data.
    is_data_parallel: bool


@dataclass(frozen=True)
class Counted:
    """A pass of an extra run that read no sample. None is for what could not be learnt."""

    length: int | None
    requests: int | None


@dataclass(frozen=True)
class Turned:
    """The loop asks this loader for a batch, after it has asked another."""

    loader: int


@dataclass(frozen=True)
class Received:
    """A batch of this loader has reached the loop."""

    loader: int


@dataclass(frozen=True)
class DatasetLength:
    """The samples in a map-style dataset, where that may be asked."""

    loader: int
    length: int


@dataclass(frozen=True)
class NotOfTheSource:
    """The source only used this loader on its way to those that it gave."""

    loader: int


@dataclass(frozen=True)
class Restarted:
    """What a script did on its way to the loader in focus is no part of the run."""


@dataclass(frozen=True)
class StoppedPacing:
    """The workers did not fill their prefetch, so the loop went on without waiting for it."""


@dataclass(frozen=True)
class AskedForRanks:
    """The source has asked `torch.distributed` something, so it may divide its data."""


@dataclass(frozen=True)
class LastRequests:
    """What the sampler would ask for at the epoch's end. A sampler with no end sends none."""

    last: Any
    #: One from the part that the run left out, to tell a bad end from a jump that does not work.
    earlier: Any


@dataclass(frozen=True)
class Doing:
    """A few words for the status line, where a count of batches would say little."""

    words: str


@dataclass(frozen=True)
class StepValue:
    """What the test's `step` returned for one batch."""

    pickled: bytes


@dataclass(frozen=True)
class KeptBatch:
    """One of the first batches, which the test has asked to keep."""

    pickled: bytes


@dataclass(frozen=True)
class Answer:
    """What a feature's program has found."""

    value: Any


@dataclass(frozen=True)
class Caveat:
    """Something that weakens the verdict."""

    sentence: str


@dataclass(frozen=True)
class Refused:
    """The cell cannot run as it was asked to."""

    reason: str


@dataclass(frozen=True)
class NotBegun:
    """A fresh trainer could not take the job over."""

    reason: str


@dataclass(frozen=True)
class Finished:
    """The trainer has come to the end of its program."""


# Events about what lives too long: a worker that does not leave, and what an epoch leaves.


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
