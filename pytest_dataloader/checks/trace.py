"""Everything that is known about one run, in bounded space.

The monitor adds each event as it arrives, and the checks read the result. A `Note` sets the field
that it names, or is added to it if that is a list.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.statuses import BUS_ERROR
from pytest_dataloader.protocol.aliases import Overlap, Overwritten
from pytest_dataloader.protocol.batches import Batch, ShmFull, ShmUse, TensorInfo
from pytest_dataloader.protocol.descendants import Member
from pytest_dataloader.protocol.faults import CudaUse, Failure, Hidden, ProcessState
from pytest_dataloader.protocol.lifetimes import Alive, Lingering, Started, WaitedForExit
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Counted, LoaderInfo, Note, PassDone, Trained
from pytest_dataloader.protocol.resuming import Delivered, Saved
from pytest_dataloader.protocol.samples import (
    Attributes,
    Generators,
    SampleIds,
    Samples,
    SharedOffsets,
)
from pytest_dataloader.protocol.stores import Stores
from pytest_dataloader.protocol.usage import MemoryTotal, MemoryUse, SamplerCost

#: The batches kept. A fault's cause is among the last ones, and a run may have millions.
RECENT_BATCHES = 2000
#: More points than this add nothing to a plot.
TIMELINE_POINTS = 400

_Recorded = TypeVar("_Recorded", Samples, SampleIds, Generators, Attributes)


@dataclass
class Trace:
    plan: Plan
    loaders: dict[int, LoaderInfo] = field(default_factory=dict)
    #: The kind of trainer: "fork" or "fresh".
    trainer: str = "fork"
    rank: int = 0
    #: The traces of the other ranks. They have no such list themselves.
    others: list[Trace] = field(default_factory=list)
    #: What its trainer is, in a script that loads in other processes than its first.
    member: Member | None = None
    #: Its trainer has ended, and waits for the reaper so that no other process notices.
    stays: bool = False
    #: When an error ended its trainer, by `time.monotonic()`.
    failed_at: float | None = None
    #: An extra run could not tell its process from another that has the same loader.
    has_twin: bool = False
    trained: list[Trained] = field(default_factory=list)
    #: The loader that was iterated last, or the one at fault.
    current: int = 0
    passes: list[PassDone] = field(default_factory=list)
    #: Batches that reached the loop, by loader.
    batches_from: Counter[int] = field(default_factory=Counter)
    #: The samples in each map-style dataset, by loader, where that may be asked.
    dataset_lengths: dict[int, int] = field(default_factory=dict)
    finished: bool = False
    #: A script's epoch was ended early, or the script was stopped before its end.
    script_was_cut: bool = False
    #: A script was told a shorter `len(loader)` than the true one.
    shortened_lengths: bool = False
    seconds: float = 0.0
    longest_wait: float = 0.0

    failures: list[Failure] = field(default_factory=list)
    #: Errors that the user's code caught and hid. Only an experiment, or a stuck process, tells.
    hidden: list[Hidden] = field(default_factory=list)
    #: What the training loop caught.
    surfaced: Failure | None = None
    #: Workers' errors that torch raised again in the trainer.
    reraised: int = 0
    crashed: list[ProcessState] = field(default_factory=list)
    #: Workers that had sent all their batches, and died as they shut down.
    died_leaving: list[ProcessState] = field(default_factory=list)
    #: torch raised for such a death while it waited for its workers to leave.
    death_was_raised: bool = False
    stuck: list[ProcessState] = field(default_factory=list)
    stalled_for: float | None = None
    cuda: list[CudaUse] = field(default_factory=list)
    cuda_was_simulated: bool = False
    unguarded: Frame | None = None
    #: Why the cell could not run as asked.
    refusal: str | None = None
    #: Why a fresh trainer could not take the job over.
    not_begun: str | None = None
    caveats: list[str] = field(default_factory=list)

    batches: deque[Batch] = field(default_factory=lambda: deque(maxlen=RECENT_BATCHES))
    largest_batch: Batch | None = None
    shm_full: list[ShmFull] = field(default_factory=list)
    shm_measured: int = 0
    shm_base: int = 0
    shm_at_exit: int | None = None
    #: A bus error went away when the run was repeated with no limit.
    cured_by_room: bool = False
    #: After an overflow: the same run with room to spare, which shows all that it needs.
    with_room: Trace | None = None
    #: The workers did not fill their prefetch, so the loop went on without waiting for it.
    stopped_pacing: bool = False
    dataset_tensors: tuple[TensorInfo, ...] = ()
    timeline: list[tuple[float, int]] = field(default_factory=list)

    samples: list[Samples] = field(default_factory=list)
    ids: list[SampleIds] = field(default_factory=list)
    generators: list[Generators] = field(default_factory=list)
    attributes: list[Attributes] = field(default_factory=list)
    shared_offsets: tuple[str, ...] = ()
    #: In a run that saves or loads a state: each batch that the loop got, and each state.
    deliveries: list[Delivered] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    overwritten: list[Overwritten] = field(default_factory=list)
    stores: list[Stores] = field(default_factory=list)

    counted: list[Counted] = field(default_factory=list)
    lingering: list[Lingering] = field(default_factory=list)
    exit_waits: list[WaitedForExit] = field(default_factory=list)
    alive: list[Alive] = field(default_factory=list)
    started: list[Started] = field(default_factory=list)

    memory: dict[int, MemoryUse] = field(default_factory=dict)
    memory_peak: MemoryTotal | None = None
    sampler_cost: SamplerCost | None = None

    steps: list[bytes] = field(default_factory=list)
    kept: list[bytes] = field(default_factory=list)
    #: A few words for the status line, where a count of batches would say little.
    doing: str | None = None
    #: What a `Survey`, an `Extract` or a `Tune` found, or what a scan kept out of its journal.
    answer: Any = None
    #: In a `ListFiles` run: each path that was opened, and whether for writing.
    opened: list[tuple[str, bool]] = field(default_factory=list)

    @property
    def group(self) -> list[Trace]:
        """The trace of each rank, in order."""
        return sorted([self, *self.others], key=lambda each: each.rank)

    @property
    def delivered(self) -> int:
        return self.batches_from.total()

    @property
    def working_seconds(self) -> float:
        return self.seconds - (self.stalled_for or 0)

    @property
    def bus_errors(self) -> list[ProcessState]:
        return [state for state in self.crashed if state.code == BUS_ERROR]

    @property
    def loader(self) -> LoaderInfo:
        return self.loaders.get(self.current) or LoaderInfo()

    @property
    def start(self) -> str:
        """The start method that really ran. The user's code may have chosen its own."""
        return self.loader.start or self.plan.cell.start

    @property
    def cut_short(self) -> bool:
        return self.script_was_cut or any(each.cut_short for each in self.passes)

    @property
    def own_passes(self) -> list[PassDone]:
        """Those of the current loader."""
        return [each for each in self.passes if each.loader == self.current]

    @property
    def over_memory(self) -> bool:
        limit = self.plan.memory_limit
        return bool(limit and self.memory_peak and self.memory_peak.total > limit)

    @property
    def peak_is_measured(self) -> bool:
        stopped = any(each.stopped_pacing for each in self.group)
        return self.plan.paced and self.plan.backend != "estimated" and not stopped

    @property
    def shm_peak(self) -> int:
        """The peak under a slow step: measured if the run was paced, else completed by sums."""
        measured = max(each.shm_measured for each in self.group)
        if self.peak_is_measured:
            return measured
        return max(measured, sum(each._summed_peak() for each in self.group))

    def _summed_peak(self) -> int:
        stages: dict[int, list[LoaderInfo]] = {}
        for info in self.loaders.values():
            stages.setdefault(info.stage, []).append(info)
        return self.shm_base + max(map(self._fullest_together, stages.values()), default=0)

    def _fullest_together(self, loaders: list[LoaderInfo]) -> int:
        """Only the loader whose turn it is has its old batch and its new one at once."""
        waiting = [self.fullest_window(info, info.in_flight - 1) for info in loaders]
        turning = [self.fullest_window(info, info.in_flight) for info in loaders]
        return sum(waiting) + max(more - less for more, less in zip(turning, waiting, strict=True))

    def fullest_window(self, loader: LoaderInfo, width: int) -> int:
        """The most that this many consecutive batches of one loader take."""
        by_epoch: dict[int, list[int]] = {}
        own = (batch for batch in self.batches if batch.place.loader == loader.number)
        for batch in sorted(own, key=lambda each: each.place):
            by_epoch.setdefault(batch.place.epoch, []).append(batch.shared)
        carried = loader.held - 1
        fullest = 0
        sizes: list[int] = []
        for new_sizes in by_epoch.values():
            # The loop still holds the end of one epoch when the next begins.
            sizes = (sizes[-carried:] if carried else []) + new_sizes
            running = 0
            for position, size in enumerate(sizes):
                running += size - (sizes[position - width] if position >= width else 0)
                fullest = max(fullest, running)
        return fullest

    def number_of(self, rank: Trace, loader: int) -> int:
        """What another rank's loader is called here, or -1. A script's ranks may differ in that."""
        key = rank.loaders[loader].key if loader in rank.loaders else None
        if key is None:
            return loader
        return next((number for number, info in self.loaders.items() if info.key == key), -1)

    def part_of(self, loader: int, epochs: int) -> Trace:
        """This run as one loader saw it, with what was recorded in its first epochs."""

        def own(events: list[_Recorded]) -> list[_Recorded]:
            return [e for e in events if e.place.loader == loader and e.place.epoch < epochs]

        return replace(
            self,
            current=loader,
            others=[other.part_of(other.number_of(self, loader), epochs) for other in self.others],
            samples=own(self.samples),
            ids=own(self.ids),
            generators=own(self.generators),
            attributes=own(self.attributes),
        )

    def add(self, event: object) -> None:
        match event:
            case Batch():
                self.batches.append(event)
                if not self.largest_batch or event.shared > self.largest_batch.shared:
                    self.largest_batch = event
            case ShmUse():
                self._add_shm_use(event)
            case LoaderInfo():
                self.loaders[event.number], self.current = event, event.number
            case MemoryUse():
                known = self.memory.get(event.worker)
                if not known or _weight(event) >= _weight(known):
                    self.memory[event.worker] = event
            case MemoryTotal():
                if not self.memory_peak or event.total > self.memory_peak.total:
                    self.memory_peak = event
            case SamplerCost():
                self.sampler_cost = event
            case SharedOffsets():
                self.shared_offsets = event.paths
            case Failure():
                # A wrapper that swallows errors can produce one for every batch.
                if len(self.failures) < 100:
                    self.failures.append(event)
            case Note(kind="reraised"):
                self.reraised += 1
            case Note(kind="restart"):
                # What a script did on its way to the loader in focus is no part of the run.
                self.batches_from.clear()
                self.passes.clear()
                self.script_was_cut = False
            case Note(kind="not_of_the_source"):
                # The source only used this loader on its way to those that it gave.
                self.loaders.pop(event.value, None)
            case Note(kind="dataset_length", value=(loader, length)):
                self.dataset_lengths[loader] = length
            case Note(kind="batch_from"):
                self.batches_from[event.value] += 1
            case Note(kind="caveats" | "steps" | "kept" | "died_leaving" | "opened"):
                if event.kind != "caveats" or event.value not in self.caveats:
                    getattr(self, event.kind).append(event.value)
            case Note():
                setattr(self, event.kind, event.value)
            case _:
                getattr(self, _LISTS[type(event)]).append(event)

    def _add_shm_use(self, use: ShmUse) -> None:
        if use.repeatable:
            self.shm_measured = max(self.shm_measured, use.used)
        if use.base is not None:
            self.shm_base = use.base
            self.dataset_tensors = use.tensors or self.dataset_tensors
        self.timeline.append((use.time, use.used))
        if len(self.timeline) > TIMELINE_POINTS:
            pairs = zip(self.timeline[::2], self.timeline[1::2], strict=False)
            thinned = [max(pair, key=lambda point: point[1]) for pair in pairs]
            self.timeline = [*thinned, self.timeline[-1]]


def _weight(use: MemoryUse) -> tuple[bool, int, int]:
    return bool(use.holdings), use.gained or 0, use.uss


_LISTS: dict[type, str] = {
    PassDone: "passes",
    Trained: "trained",
    ShmFull: "shm_full",
    CudaUse: "cuda",
    Samples: "samples",
    SampleIds: "ids",
    Generators: "generators",
    Attributes: "attributes",
    Delivered: "deliveries",
    Saved: "saved",
    Overlap: "overlaps",
    Overwritten: "overwritten",
    Stores: "stores",
    Hidden: "hidden",
    Counted: "counted",
    Lingering: "lingering",
    WaitedForExit: "exit_waits",
    Alive: "alive",
    Started: "started",
}
