"""A candidate for a reproducer: the user's loader with parts taken away.

The controller searches among cases, and the trainer applies each to its own copy of the loader.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.protocol.programs import Program

#: No more bytes of data than this are copied for one reproducer.
DATA_LIMIT = 100 * 2**20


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

    def apply_to(self, outer: Any, inner: Any) -> tuple[Any, Any]:
        """Runs in the trainer, on its own copy of the loader."""
        apply = pkgutil.resolve_name("pytest_dataloader.features.repro.child.reduction:apply")
        reduced: tuple[Any, Any] = apply(self, outer, inner)
        return reduced


@dataclass(frozen=True)
class Parts:
    """What of a loader could be taken away."""

    options: list[str]
    deletable: list[str]
    #: The attributes that could be indexed by sample, with their lengths.
    long: dict[str, int]
    #: Those of them that are plain lists or tuples.
    lists: list[str]


# What a trainer writes for a reproducer, and in which styles.


@dataclass(frozen=True)
class Style:
    #: Copies the user's definitions, or else imports them.
    copy: bool
    #: Calls the source function, or else writes the objects' state.
    calls: bool
    constructors: bool = True
    new_folders: bool = False
    #: The folder that takes the values that are too long for source, as files.
    records: str | None = None


@dataclass(frozen=True)
class Draft:
    """After `statements`, there is a `dataset`; or, if `options` is None, a `loader`."""

    style: Style
    imports: frozenset[str]
    definitions: str
    names: frozenset[str]
    statements: tuple[str, ...]
    #: The loader's class, and expressions for its arguments.
    maker: str
    options: dict[str, str] | None
    #: The expression for the `DataLoader` inside `loader`.
    inner: str
    #: Expressions for the job's callbacks, by name.
    callbacks: dict[str, str]
    copied: dict[str, list[str]]
    paths: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    #: The files that were written to the style's `records`.
    records: tuple[str, ...] = ()
    #: Whether a new temporary folder stands in for one of the test's.
    has_new_folder: bool = False


@dataclass(frozen=True)
class Survey(Program):
    """Reads no sample, and answers with the `Parts` that a reproducer could leave out."""

    runner = "pytest_dataloader.features.repro.child.reduction:Surveying"


@dataclass(frozen=True)
class Extract(Program):
    """Reads no sample, and answers with a `Draft`, or why there is none, for each style."""

    runner = "pytest_dataloader.features.repro.child.extract:Extracting"

    case: Case
    styles: tuple[Style, ...]
    #: False for a source that raises, of which only the call can be written.
    builds: bool = True
