"""The facts that a run's processes report to the supervisor."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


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


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    first_line: int = 0


@dataclass(frozen=True)
class ErrorInfo:
    """An exception, whole, as plain data."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    #: `module.qualname` of each class that the exception is an instance of.
    bases: tuple[str, ...] = ()
    cause: ErrorInfo | None = None
    #: Whether `cause` came from `raise ... from`, not from a raise inside `except`.
    explicit: bool = False
    #: The exceptions of a group.
    members: tuple[ErrorInfo, ...] = ()

    def chain(self) -> Iterator[ErrorInfo]:
        yield self
        if self.cause:
            yield from self.cause.chain()

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True, order=True)
class Place:
    """Where in a run a fetch happened. Places sort in the order that the loop meets them."""

    loader: int = 0
    epoch: int = 0
    #: Fetches that this process made before, in this pass.
    fetch: int = 0
    #: -1 for the trainer.
    worker: int = -1


@dataclass(frozen=True)
class Culprit:
    """An object that cannot be pickled."""

    path: str
    type: str
    message: str
    is_function: bool = False
    defined_at: Frame | None = None


@dataclass(frozen=True)
class Descriptors:
    """The open files of a process that is at its limit."""

    limit: int
    kinds: dict[str, int]
    example: str | None = None
    holder: str | None = None


@dataclass(frozen=True)
class Failure:
    phase: Phase
    error: ErrorInfo
    place: Place = Place()
    indices: tuple[Any, ...] = ()
    #: The sampler's whole request, where it is plain data.
    request: Any = None
    #: How one sample of a batch differs from the others.
    odd: str | None = None
    culprits: tuple[Culprit, ...] = ()
    descriptors: Descriptors | None = None
    shm_used: int | None = None
    #: A callback's exception, to be raised again in the test.
    pickled: bytes | None = None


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
    has_init: bool = False
    built_at: Frame | None = None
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

    @property
    def prefetched(self) -> int:
        return self.workers * (self.prefetch or 0)

    @property
    def in_flight(self) -> int:
        """Batches alive at once under a slow step: those prefetched, and those the loop holds."""
        return self.prefetched + self.held


class TensorInfo(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    storage_bytes: int


@dataclass
class Batch:
    """One batch, as the process that made it saw it."""

    place: Place
    request: Any = None
    indices: tuple[Any, ...] = ()
    samples: int = 0
    #: Bytes of shared memory that sending it takes.
    shared: int = 0
    tensors: tuple[TensorInfo, ...] = ()
    #: Position in the batch and bytes of the largest sample, and the median sample's bytes.
    largest: tuple[int, int, int] | None = None
    #: How many samples `__getitems__` returned, if it returned a list of them.
    returned: int | None = None


@dataclass(frozen=True)
class ShmFull:
    """An allocation that did not fit."""

    asked: int
    used: int
    message: str
    batch: Batch | None = None
    #: The dataset's tensors, when the trainer was moving those.
    tensors: tuple[TensorInfo, ...] = ()


@dataclass(frozen=True)
class ShmUse:
    time: float
    used: int
    #: Bytes that are not batches: semaphores and the dataset's tensors.
    base: int | None = None
    tensors: tuple[TensorInfo, ...] = ()
    #: False for a reading in a fast loop: it depends on timing, so it is plotted but is no peak.
    repeatable: bool = True


@dataclass(frozen=True)
class CudaUse:
    place: Place
    #: Where CUDA was first used.
    frames: tuple[Frame, ...]
    #: The batch's field that is on the GPU.
    field: str | None
    indices: tuple[Any, ...] = ()
    simulated: bool = True


class Print(NamedTuple):
    """The fingerprint of one field of a sample."""

    digest: int
    kind: str  # "number", "text", "array" or "opaque"
    shown: str
    #: The mean of its numbers. A noisy copy of a sample stays near it; another sample does not.
    level: float | None = None


Prints = dict[str, Print]


@dataclass(frozen=True)
class Samples:
    """Fingerprints from one fetch."""

    place: Place
    request: Any
    indices: tuple[Any, ...]
    samples: tuple[Prints, ...]
    #: The rows of samples that look like ready-made batches.
    rows: tuple[Prints, ...] = ()
    batch: Prints | None = None
    #: The stream has no more, and all of it was recorded.
    ended: bool = False


class GeneratorHome(NamedTuple):
    """What a fix must know to seed a generator."""

    #: The path of the object to seed: the generator, or the library's pipeline that holds it.
    owner: str
    kind: str  # a name that `diagnose.seeding` knows
    #: The module whose global it is reached through.
    module: str | None = None
    #: The user's iterable dataset that draws from it, and that one's path if it holds it.
    stream_class: str | None = None
    stream: str | None = None


@dataclass(frozen=True)
class Generators:
    """Digests of the random generators' states, before the fetch that `place` names."""

    place: Place
    states: dict[str, int]
    homes: dict[str, GeneratorHome] = field(default_factory=dict)


class Shareable(NamedTuple):
    """A changing attribute whose old and new values would fit one shared tensor."""

    holder_class: str
    #: How it is read back: "number", "list", "tuple", "array" or "tensor".
    form: str
    #: Whether it holds Python floats, which torch would round to 32 bits.
    floats: bool = False


@dataclass(frozen=True)
class Attributes:
    """Digests of the dataset's attributes: the trainer's changed ones, or all of a worker's."""

    place: Place
    digests: dict[str, int]
    shown: dict[str, str] = field(default_factory=dict)
    shareable: dict[str, Shareable] = field(default_factory=dict)


@dataclass(frozen=True)
class SharedOffsets:
    """Files that the trainer holds open, and whose position the workers moved."""

    paths: tuple[str, ...]


class Holding(NamedTuple):
    """An attribute's share of a process's memory."""

    path: str
    type: str
    bytes: int
    grown: int
    objects: int


@dataclass(frozen=True)
class MemoryUse:
    worker: int
    uss: int
    pss: int
    #: Private memory gained since loading began, where that was watched.
    gained: int | None = None
    holdings: tuple[Holding, ...] = ()


@dataclass(frozen=True)
class SamplerCost:
    name: str
    length: int | None
    bytes: int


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


@dataclass(frozen=True)
class Note:
    """A fact with one value."""

    kind: str  # a name that `Trace.add` knows
    value: Any = None
