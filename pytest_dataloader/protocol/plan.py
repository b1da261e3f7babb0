"""What one supervised run is asked to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.settings import Settings

#: What the sampler yields for one batch: a list of indices, or one index with batch_size=None.
Request = Any


@dataclass(frozen=True)
class Pass:
    """One iteration over the loader."""

    epoch: int
    #: Stands in for the sampler.
    order: tuple[Request, ...] | None = None
    #: Seeds the global generators first.
    seed: int | None = None


@dataclass(frozen=True)
class Record:
    """How many samples each process fingerprints in each pass."""

    indexed: int
    streamed: int
    #: Fingerprint collated batches too.
    batches: bool = False


@dataclass(frozen=True)
class Experiment:
    """Deliberate changes that a reference run makes, to see which of them moves the samples."""

    #: Puts the stored generators in the state that they had in another run.
    generators: Mapping[str, bytes] = field(default_factory=dict)
    #: Moves every stored generator on.
    perturb: bool = False
    #: Moves these generators on before the first fetch, and again after it, past any reseeding.
    disturb: tuple[str, ...] = ()
    #: Gives all workers' global generators one seed.
    pin_globals: bool = False
    #: Loads in the trainer, but as the last of this many workers.
    pretend_workers: int = 0
    #: Undoes what `before_epoch` changed after the first epoch, as persistent workers do.
    revert: bool = False


@dataclass(frozen=True)
class Plan:
    cell: Cell
    settings: Settings
    #: None leaves /dev/shm alone and measures nothing.
    backend: str | None = None
    #: None runs `settings.epochs` plain epochs.
    passes: tuple[Pass, ...] | None = None
    record: Record | None = None
    experiment: Experiment = field(default_factory=Experiment)
    #: Never waits for the queues to fill, so that the loader's own speed shows.
    timed: bool = False
    measure_memory: bool = False
    #: The trainer is a new interpreter, not a fork of the test process.
    fresh: bool = False
    #: The run is the referee's: it has the cell's conditions and no taps.
    plain: bool = False

    @property
    def forced_start(self) -> str | None:
        """The method that overrules any choice of the user's code."""
        forces = self.settings.start_is_given and self.cell.start != "main"
        return self.cell.start if forces else None

    @property
    def shm_limit(self) -> int | None:
        return self.settings.share(self.settings.shm) if self.backend else None

    @property
    def memory_limit(self) -> int | None:
        return self.settings.share(self.settings.memory)

    @property
    def paced(self) -> bool:
        return bool(self.shm_limit or self.memory_limit)

    @property
    def warm(self) -> bool:
        return self.cell.start == "spawn" and self.settings.spawn == "warm"
