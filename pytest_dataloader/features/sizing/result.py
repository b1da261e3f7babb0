"""What a loader needs, and what fits."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.result import LoaderRun


@dataclass(frozen=True)
class Option:
    """One choice of workers and prefetch, for one rank."""

    workers: int
    prefetch: int | None
    shm: int
    memory: int
    samples_per_second: float
    fits: bool


@dataclass
class Sizing:
    """Sizes are in bytes, for all ranks together."""

    cell: Cell
    backend: str
    ranks: int
    #: The smallest /dev/shm that holds the batches that were seen.
    minimum: int
    #: Whether a run at `minimum` passed.
    confirmed: bool
    recommended: int
    #: A memory limit for the loading processes that leaves room for `recommended`.
    memory: int
    largest_batch: int
    largest_field: str | None
    in_flight: int
    limit: int | None = None
    options: list[Option] = field(default_factory=list)
    #: The fastest option with workers that fits.
    best: Option | None = None
    #: Where none does: a batch size that fits with one worker and a prefetch of one.
    batch_size: int | None = None
    caveats: list[str] = field(default_factory=list)
    #: Text to paste, by `docker`, `compose`, `kubernetes` and `polyaxon`.
    snippets: dict[str, str] = field(default_factory=dict, repr=False)
    text: str = field(default="", repr=False)
    loaders: list[LoaderRun] = field(default_factory=list)
    #: For a script, as in a `Result`.
    stopped: str | None = None
    dropped: list[str] = field(default_factory=list)
    #: False while runs are still to come, and so in what an interrupted command leaves.
    complete: bool = True

    def __str__(self) -> str:
        return self.text
