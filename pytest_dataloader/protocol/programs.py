"""Programs: what a trainer is asked to do with the user's source.

The controller picks one for each run, and `child.trainer.programs` carries it out. A new kind of
run is a new class in both places, and not a flag on the others.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_dataloader.protocol.case import Case
from pytest_dataloader.protocol.drafts import Style
from pytest_dataloader.protocol.timings import Room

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
    """What each process notes in each pass, for the checks that compare runs."""

    #: How many samples of a map-style dataset, and of a stream, are fingerprinted.
    indexed: int
    streamed: int
    #: Fingerprint collated batches too.
    batches: bool = False


@dataclass(frozen=True)
class Experiment:
    """Deliberate changes that an extra run makes, to see which of them moves the samples."""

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
    #: Reads no sample. Each pass asks for `len(loader)`, or counts the sampler's requests, or both.
    ask_length: bool = False
    count_requests: bool = False
    #: Notes the line that starts each process and thread, and lets those end that will.
    trace_starts: bool = False
    #: Fingerprints each sample as it is returned, and again before its batch is collated.
    watch_overwrites: bool = False
    #: Puts the stored generators back to where they were in the first pass that had this seed.
    rewind: bool = False
    #: Fingerprints the stored records that these indices lead to, before and after each pass.
    watch_stores: tuple[Any, ...] = ()
    #: Traces the code that reads samples, for the errors that it catches and hides.
    trace_errors: bool = False
    #: Gives each rank a seed of its own, as when a script sets none.
    seeds_apart: bool = False
    #: Calls the dataset's `set_epoch` before each epoch.
    sets_epoch: bool = False


@dataclass(frozen=True)
class Train:
    """The training loop, or the whole script. This is the run that gives a cell its verdict."""

    record: Record | None = None
    #: Takes the place of `record` once a script turns out to have ranks.
    group_record: Record | None = None


@dataclass(frozen=True)
class Untapped:
    """A program whose workers have nothing of ours in them. It needs a fresh trainer."""


@dataclass(frozen=True)
class Referee(Untapped):
    """The training loop again, as plain torch."""


@dataclass(frozen=True)
class Tune(Untapped):
    """Times the first loader under several settings, and answers with `Timings`."""

    room: Room
    #: The time for which each setting is read, and that of the training step.
    seconds: float
    step_seconds: float


@dataclass(frozen=True)
class MeasureSpeed:
    """The same loop, never waiting for the prefetch to fill, so that its own speed shows."""


@dataclass(frozen=True)
class Watch:
    """A command as it is, for as long as it runs. Nothing is cut, paced, seeded or limited."""


@dataclass(frozen=True)
class Replay:
    """An extra run of one loader. With no `passes` it runs the settings' epochs."""

    passes: tuple[Pass, ...] = ()
    record: Record | None = None
    experiment: Experiment = field(default_factory=Experiment)


class Stop(NamedTuple):
    """A stopping point: after this many batches of this epoch."""

    epoch: int
    batches: int


@dataclass(frozen=True)
class SaveStates(Replay):
    """An unbroken run that tells of each batch, and pickles the loader's state at each stop."""

    stops: tuple[Stop, ...] = ()


@dataclass(frozen=True)
class Resume(Replay):
    """Loads a state, and then runs its passes and tells of each batch."""

    #: One pickle for each rank.
    states: tuple[bytes, ...] = ()
    #: The batches of the first pass that came before the stop. They count toward `batches`.
    done: int = 0
    #: Seeds the global generators once the loader is built.
    seed: int | None = None


@dataclass(frozen=True)
class ListFiles:
    """Runs the loop, and tells of each file that is opened."""


@dataclass(frozen=True)
class Survey:
    """Reads no sample, and answers with the `Parts` that a reproducer could leave out."""


@dataclass(frozen=True)
class Extract:
    """Reads no sample, and answers with a `Draft`, or why there is none, for each style."""

    case: Case
    styles: tuple[Style, ...]
    #: False for a source that raises, of which only the call can be written.
    builds: bool = True


@dataclass(frozen=True)
class ReadAll:
    """A scan: reads each sample that the journal lacks, and appends to the journal."""

    journal: str
    #: The controller holds it open, so the trainer removes its name.
    is_temporary: bool
    #: What the journal's header calls the source.
    source: str
    workers: int
    shard: tuple[int, int] = (0, 1)
    #: Of each dataset, only the samples before this position are read.
    limit: int | None = None


Program = (
    ReadAll
    | Train
    | Referee
    | Tune
    | MeasureSpeed
    | Watch
    | Replay
    | ListFiles
    | Survey
    | Extract
    | SaveStates
    | Resume
)
