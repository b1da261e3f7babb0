"""What one supervised run is asked to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .cell import Cell
from .settings import Settings

#: What the sampler yields for one batch: a list of indices, or one index with batch_size=None.
Request = Any


@dataclass(frozen=True)
class Script:
    """A source that is a whole training script."""

    path: str
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """A source that only the trainer imports, as a command names it."""

    module: str
    attribute: str


@dataclass(frozen=True)
class Job:
    """The user's side of a run."""

    source: Any
    loader_args: Mapping[str, Any] = field(default_factory=dict)
    before_epoch: Callable[[Any, int], object] | None = None
    step: Callable[[Any], object] | None = None
    keep: int = 0
    #: Of the loaders of a source or a script, run only the one with this number.
    focus: int | None = None
    #: The start method that the test chose before it handed the source over.
    chosen_start: str | None = None
    #: Files of the modules that a new interpreter cannot import by name, such as test modules.
    modules: Mapping[str, str] = field(default_factory=dict)
    #: Runs in the trainer before the source is called.
    prepare: Callable[[], object] | None = None
    #: Runs in the trainer, and exchanges what the loop iterates and the loader inside that.
    adapt: Callable[[Any, Any], tuple[Any, Any]] | None = None
    #: Runs on the loader in place of the loop. What it returns comes back as `Trace.answer`.
    visit: Callable[[Any], object] | None = None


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
