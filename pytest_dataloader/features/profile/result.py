"""Where a loader's time goes, and which settings are worth having. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Trial:
    """One choice of workers and prefetch. One that could not be run has no speed."""

    workers: int
    prefetch: int | None
    #: The bytes that it needs, as worked out from one run of the loader's own settings.
    shm: int
    memory: int
    #: Over an epoch, with no training step. It includes start-up, unless workers persist.
    samples_per_second: float | None = None
    #: The standard deviation between passes, or the parts of a single one, as a share of the mean.
    spread: float | None = None
    #: What each training step would wait for its batch.
    wait: float | None = None
    start_up: float | None = None
    #: Why it has no speed.
    obstacle: str | None = None


@dataclass(frozen=True)
class Split:
    """The time that one process spends on one batch."""

    sampler: float
    fetch: float
    collate: float
    transfer: float
    #: An epoch's start of workers, divided among its batches.
    start_up: float


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    function: str
    code: str
    #: Of the time in which batches were made. It includes what the line calls.
    share: float


@dataclass(frozen=True)
class SlowSample:
    #: Such as `dataset[12]`, or `item 12 of the stream`.
    name: str
    seconds: float
    files: tuple[str, ...] = ()


@dataclass
class Profile:
    start: str
    cores: int
    step: float
    trials: list[Trial]
    #: The loader's own settings, and those to use.
    present: Trial
    best: Trial | None = None
    #: How many times as fast training would be. None if the present settings could not run.
    gain: float | None = None
    #: Whether persistent workers would save a good part of each epoch.
    persist: bool = False
    bottleneck: str | None = None
    #: That bottleneck in words.
    cause: str | None = None
    split: Split | None = None
    lines: list[Line] = field(default_factory=list)
    typical_sample: float | None = None
    slow_samples: list[SlowSample] = field(default_factory=list)
    #: The threads that are busy in one worker.
    threads: int = 1
    #: The text of each finding that the settings to use have.
    faults: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.best is not None and not self.faults
