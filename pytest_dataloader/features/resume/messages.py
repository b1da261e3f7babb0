"""What the runs that stop and resume a loader are told, and their events."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Culprit
from pytest_dataloader.protocol.programs import Replay
from pytest_dataloader.protocol.samples import Fingerprints


@dataclass(frozen=True)
class Delivered:
    """One batch as the loop got it. A loader that resumes may read others and drop them."""

    epoch: int
    batch: Fingerprints
    #: Empty if the batch cannot be taken apart.
    rows: tuple[Fingerprints, ...] = ()


@dataclass(frozen=True)
class Saved:
    """The loader's state at a stop, as `torch.save` writes it, or why there is none."""

    stop: SavePoint
    state: bytes = b""
    error: ErrorInfo | None = None
    #: What could not be pickled. It is empty if `state_dict()` itself raised.
    culprits: tuple[Culprit, ...] = ()
    #: `torch.load` takes it only with weights_only=False.
    is_refused: bool = False


_LOOP = "pytest_dataloader.features.resume.child.loop:Resuming"


class SavePoint(NamedTuple):
    """A stopping point: after this many batches of this epoch."""

    epoch: int
    batches: int


class Division(NamedTuple):
    """How many workers and ranks divide the data in a run. None stands for the cell's number."""

    workers: int | None = None
    world_size: int | None = None

    def __str__(self) -> str:
        numbers = zip(self, ("worker", "rank"), strict=True)
        return " and ".join(count(many, noun) for many, noun in numbers if many is not None)


AS_SAVED = Division()


@dataclass(frozen=True)
class SaveStates(Replay):
    """An unbroken run that tells of each batch, and pickles the loader's state at each stop."""

    runner = _LOOP

    stops: tuple[SavePoint, ...] = ()


@dataclass(frozen=True)
class Resume(Replay):
    """Loads a state, and then runs its passes and tells of each batch."""

    runner = _LOOP

    #: One saved state for each rank.
    states: tuple[bytes, ...] = ()
    #: The batches of the first pass that came before the stop. They count toward `batches`.
    done: int = 0
    #: Seeds the global generators once the loader is built.
    seed: int | None = None
