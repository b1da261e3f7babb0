"""Events that tell of a fault: an error, a dead or stuck process, a use of CUDA."""

from __future__ import annotations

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


@dataclass(frozen=True)
class Hidden:
    """An error that the code which reads samples caught, and did not pass on."""

    place: Place
    error: ErrorInfo
    #: The `except` line.
    handler: Frame
    indices: tuple[Any, ...] = ()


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
