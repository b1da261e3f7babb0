"""Programs: what a trainer is asked to do with the user's source.

The controller picks one for each run. A new kind of run is a new subclass of `Program`, in the
feature that needs it, and not a flag on the others.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

#: What the sampler yields for one batch: a list of indices, or one index with batch_size=None.
Request = Any


class ObjectKey(str):
    """Stands for an index that is an object, such as Lhotse's set of cuts.

    Its text ends in a digest of the object's content, so equal objects have equal keys.
    """

    #: The object itself, for a replay. The controller never unpickles it.
    pickled: bytes | None = None
    #: If it is a group of records: a name for each.
    members: tuple[str, ...] = ()


def keys_in(request: Request) -> list[ObjectKey]:
    items = request if type(request) is list else [request]
    return [item for item in items if type(item) is ObjectKey]


def can_replay(request: Request) -> bool:
    return request is not None and all(key.pickled for key in keys_in(request))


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

    #: How many samples of a map-style dataset, and of a stream, are fingerprinted in full. Unless
    #: that is none, all of them get rows in the ledger.
    indexed: int
    streamed: int
    #: Fingerprint collated batches too.
    batches: bool = False
    #: The passes of an extra run after this many get only rows.
    passes: int | None = None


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
    #: Puts every generator in one state before each fetch, so that augmented samples are alike.
    pin_draws: bool = False
    #: Gives these attributes their pickled values before the second epoch.
    assign: Mapping[str, bytes] = field(default_factory=dict)
    #: Reads no sample, and tells of the sampler's last request and of the one with this number.
    find_last: int | None = None
    #: Loads in the trainer, but as the last of this many workers.
    pretend_workers: int = 0
    #: As this one of them, in place of the last; and without its `worker_init_fn`.
    pretend_id: int | None = None
    skips_init: bool = False
    #: Loads from a pickled copy of the loader's objects, with these attributes swapped back.
    copy_but_for: tuple[str, ...] | None = None
    #: Reads no sample, and tells what workers would inherit.
    surveys: bool = False
    #: Gives each worker these globals and class attributes, which are pickled.
    variables: Mapping[str, bytes] = field(default_factory=dict)
    #: Makes each pass this many times, and raises its first error only after that.
    repeats: int = 0
    #: Collects the garbage before workers are started.
    collects_first: bool = False
    #: Settings that are tried as a fix, and that a cell does not have.
    batch_size: int | None = None
    sharing_strategy: str | None = None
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
class Program:
    #: The class that carries it out, as `module:name`. It is imported only in the run's processes.
    runner: ClassVar[str] = "pytest_dataloader.child.trainer.loop:Loop"
    #: The loaders run as the source built them, so workers that it started may stay.
    runs_as_built: ClassVar[bool] = False
    #: Whether the first steps wait until the prefetch is full, with no limit to check.
    fills_prefetch: ClassVar[bool] = True
    #: The run is the user's own. Nothing is cut, paced, seeded or limited.
    only_watches: ClassVar[bool] = False

    def load_runner(self) -> Any:
        return pkgutil.resolve_name(self.runner)

    @property
    def own_files(self) -> tuple[str, ...]:
        """Those that the run's processes write for us, outside the run's folder."""
        return ()


@dataclass(frozen=True)
class Train(Program):
    """The training loop, or the whole script. This is the run that gives a cell its verdict."""

    runs_as_built = True

    record: Record | None = None
    #: Takes the place of `record` once a script turns out to have ranks.
    group_record: Record | None = None


@dataclass(frozen=True)
class Untapped(Program):
    """A program whose workers have nothing of ours in them. Its runner is the whole trainer."""


@dataclass(frozen=True)
class Referee(Untapped):
    """The training loop again, as plain torch."""

    runner = "pytest_dataloader.child.trainer.referee:PlainTrainer"


@dataclass(frozen=True)
class Replay(Program):
    """An extra run of one loader. With no `passes` it runs the settings' epochs."""

    passes: tuple[Pass, ...] = ()
    record: Record | None = None
    experiment: Experiment = field(default_factory=Experiment)
