"""A candidate for a reproducer: the user's loader with parts taken away.

The controller searches among cases, and the trainer applies each to its own copy of the loader.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pytest_dataloader.model.cell import MAIN, Cell


@dataclass(frozen=True)
class Case:
    start: str
    workers: int
    prefetch: int
    persistent: bool
    epochs: int
    #: Batches read in each epoch.
    batches: int | None
    #: The requests that stand in for the sampler.
    order: tuple[Any, ...] | None = None
    #: The loader's options and callbacks that are left out. `class` is its subclass or wrapper.
    without: frozenset[str] = frozenset()
    #: Attributes that are deleted, and those that keep only the rows that `order` reads.
    deleted: frozenset[str] = frozenset()
    thinned: frozenset[str] = frozenset()
    #: Attributes that keep only the rows at these positions, where `order` does not tell which.
    rows: tuple[tuple[str, tuple[int, ...]], ...] = ()
    world_size: int = 1

    @property
    def cell(self) -> Cell:
        if not self.workers:
            return MAIN
        return Cell(self.start, self.start, self.workers, self.prefetch, self.persistent)

    def indices(self, batched: bool) -> list[Any]:
        if not batched:
            return list(self.order or ())
        return [index for request in self.order or () for index in request]


@dataclass(frozen=True)
class Parts:
    """What of a loader could be taken away."""

    options: list[str]
    deletable: list[str]
    #: The attributes that could be indexed by sample, with their lengths.
    long: dict[str, int]
    #: Those of them that are plain lists or tuples.
    lists: list[str]
