"""Events about what a run takes: its batches, its shared memory, and each process's memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_dataloader.model.places import Place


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
class MemoryTotal:
    """Memory as a container counts it."""

    #: Each process's part, by worker id. The trainer is -1.
    processes: dict[int, int]
    shared: int
    pinned: int

    @property
    def total(self) -> int:
        return sum(self.processes.values()) + self.shared + self.pinned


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
