"""Events that tell of a fault: an error, a dead or stuck process, a use of CUDA."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_dataloader.model.places import ErrorInfo, Frame, Place
from pytest_dataloader.protocol.progress import Phase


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


class Provenance(NamedTuple):
    """Where one sample came from."""

    #: Where its index leads through `Subset` and `ConcatDataset`, as an expression.
    record: str | None = None
    files: tuple[str, ...] = ()
    #: What the user's `sample_id` calls it.
    id: str | None = None


@dataclass(frozen=True)
class Failure:
    phase: Phase
    error: ErrorInfo
    place: Place = field(default_factory=Place)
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
    sample: Provenance | None = None
    #: It was raised by `sample_id` or `each_sample`, which training does not run.
    in_hooks: bool = False


class Instead(str, enum.Enum):
    """What a read gave in place of the record whose error it caught."""

    ANOTHER = "gave another record"
    STAND_IN = "gave a stand-in"
    NONE = "gave None"
    NOTHING = "skipped a record"


@dataclass(frozen=True)
class Hidden:
    """An error that the code which reads samples caught, and did not pass on."""

    place: Place
    error: ErrorInfo
    #: The `except` line.
    handler: Frame
    indices: tuple[Any, ...] = ()
    #: None if no record was seen to be lost. The error may still explain another fault.
    instead: Instead | None = None
    sample: Provenance | None = None


@dataclass(frozen=True)
class TracedFetch:
    """What one fetch of a traced run has read."""

    place: Place
    #: The samples that it gave, and the records that it skipped.
    reads: int
    #: The reads that hid an error and lost their record.
    lost: int
    #: How often, in all its fetches so far, this process came safely through the same `try`.
    passed: int


@dataclass(frozen=True)
class CudaUse:
    place: Place
    #: Where CUDA was first used.
    frames: tuple[Frame, ...]
    #: The batch's field that is on the GPU.
    field: str | None
    indices: tuple[Any, ...] = ()
    simulated: bool = True


@dataclass(frozen=True)
class ProcessState:
    """A process at the moment that it died or was found stuck."""

    worker: int
    phase: Phase
    indices: tuple[Any, ...] = ()
    request: Any = None
    frames: tuple[Frame, ...] = ()
    code: int | None = None
    place: Place = field(default_factory=Place)
    sample: Provenance | None = None


@dataclass(frozen=True)
class Surfaced:
    """The error that the training loop caught."""

    failure: Failure


@dataclass(frozen=True)
class Reraised:
    """torch has raised a worker's error again in the trainer."""


@dataclass(frozen=True)
class Unguarded:
    """A worker that was importing the main module began to load data itself."""

    at: Frame


@dataclass(frozen=True)
class CudaSimulated:
    """A use of CUDA was answered by the simulation."""


@dataclass(frozen=True)
class DiedLeaving:
    """A worker had sent all its batches, and died as it shut down."""

    state: ProcessState


@dataclass(frozen=True)
class DeathRaised:
    """torch raised for a worker's death while it waited for its workers to leave."""


@dataclass(frozen=True)
class OpenAtKill:
    """A process had a file open for writing when it was killed."""

    sentence: str


# Events of the experiments that look for a cause.


@dataclass(frozen=True)
class Inherited:
    """What the loader's objects hold and use, before any worker has started."""

    handles: tuple[str, ...] = ()
    #: The globals and class attributes that their code reads, pickled.
    variables: dict[str, bytes] = field(default_factory=dict)
    depends_on_hashes: bool = False
    #: Of a map-style dataset.
    length: int | None = None


@dataclass(frozen=True)
class Copied:
    """The attributes that differ in a pickled copy, and those whose content cannot be seen."""

    changed: tuple[str, ...] = ()
    opaque: tuple[str, ...] = ()


@dataclass(frozen=True)
class Assigned:
    """The variables that had another value in a worker than in the trainer."""

    names: tuple[str, ...]
