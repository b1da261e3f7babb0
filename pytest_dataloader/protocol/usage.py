"""Events about the memory of a run's processes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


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
