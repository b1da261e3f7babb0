"""What a profile's trainer is told, and what it answers. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_dataloader.features.profile.result import Line, SlowSample, Trial
from pytest_dataloader.model.units import show_size
from pytest_dataloader.protocol.programs import Untapped


@dataclass(frozen=True)
class Room:
    """What a choice of workers and prefetch needs, and the limits on that. All in bytes."""

    shm_limit: int
    memory_limit: int
    #: What the loader needs with no batch prefetched, and then for each that is.
    shm_base: int
    batch: int
    trainer_memory: int
    worker_memory: int

    def untried(self, workers: int, prefetch: int | None) -> Trial:
        shm = self.shm_base + self.batch * workers * (prefetch or 0) if workers else 0
        memory = self.trainer_memory + self.worker_memory * workers + shm
        obstacle = None
        if memory > self.memory_limit:
            obstacle = f"over {show_size(self.memory_limit)} of memory"
        if shm > self.shm_limit:
            obstacle = f"over {show_size(self.shm_limit)} of /dev/shm"
        return Trial(workers, prefetch, shm, memory, obstacle=obstacle)


@dataclass
class Breakdown:
    """The work of one worker. Each time is the sum over `batches`."""

    batches: int = 0
    sampler: float = 0.0
    fetch: float = 0.0
    collate: float = 0.0
    transfer: float = 0.0
    #: Of `fetch`, the time on a processor; and how often it slept or waited for a device.
    computing: float = 0.0
    sleeps: int = 0
    #: The largest batch, and what a bare copy of that many bytes into shared memory takes.
    batch_bytes: int = 0
    bare_copy: float = 0.0
    #: The least time in which a batch of that size was collated and sent. Load adds to the others.
    quickest_move: float = 0.0
    threads: int = 1
    lines: list[Line] = field(default_factory=list)
    typical_sample: float = 0.0
    slow_samples: list[SlowSample] = field(default_factory=list)


@dataclass
class Timings:
    #: The first is of the loader's own settings.
    trials: list[Trial]
    #: The workers were seen to serve more than one epoch.
    persistent: bool
    #: An epoch's length, if it is known, and the most batches that any pass read.
    epoch_batches: int | None
    batches_read: int
    samples_per_batch: float
    breakdown: Breakdown | None = None
    caveats: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Tune(Untapped):
    """Times the first loader under several settings, and answers with `Timings`."""

    runner = "pytest_dataloader.features.profile.child.profiler:Profiler"

    room: Room
    #: The time for which each setting is read, and that of the training step.
    seconds: float
    step_seconds: float
