"""Everything that is known about one run, in bounded space.

The monitor adds each event as it arrives, and the checks read the result. Most kinds of event are
kept as they came, and are asked for by class. A field holds what is summed up, what must be
bounded, and what the monitor or a second run may correct.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pytest_dataloader.model.statuses import BUS_ERROR
from pytest_dataloader.protocol.descendants import Member
from pytest_dataloader.protocol.faults import (
    Failure,
    ProcessState,
    Reraised,
    Surfaced,
)
from pytest_dataloader.protocol.ledger import Rows
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import (
    Caveat,
    DatasetLength,
    Finished,
    LoaderInfo,
    NotOfTheSource,
    PassDone,
    Received,
    Refused,
    Restarted,
    StoppedPacing,
    Turned,
    host_of,
)
from pytest_dataloader.protocol.samples import (
    Attributes,
    FirstDraws,
    Generators,
    LateDraw,
    Samples,
    SharedOffsets,
)
from pytest_dataloader.protocol.scripts import ScriptCut
from pytest_dataloader.protocol.usage import (
    Batch,
    MemoryTotal,
    MemoryUse,
    ShmFull,
    ShmUse,
    TensorInfo,
)
from pytest_dataloader.protocol.warm_requests import Spawned

#: The batches kept. A fault's cause is among the last ones, and a run may have millions.
RECENT_BATCHES = 2000
#: A process's next rows are joined to its earlier ones, if those are among this many last blocks.
_RECENT_BLOCKS = 64
#: More points than this add nothing to a plot.
TIMELINE_POINTS = 400

_Event = TypeVar("_Event")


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
    #: Several processes build this loader, so a rerun cannot target it.
    has_twin: bool = False
    #: The loader that was iterated last, or the one at fault.
    current: int = 0
    passes: list[PassDone] = field(default_factory=list)
    #: Batches that reached the loop, by loader.
    batches_from: Counter[int] = field(default_factory=Counter)
    #: The samples in each map-style dataset, by loader, where that may be asked.
    dataset_lengths: dict[int, int] = field(default_factory=dict)
    finished: bool = False
    seconds: float = 0.0
    longest_wait: float = 0.0

    failures: list[Failure] = field(default_factory=list)
    #: What the training loop caught.
    surfaced: Failure | None = None
    #: Workers' errors that torch raised again in the trainer.
    reraised: int = 0
    crashed: list[ProcessState] = field(default_factory=list)
    stuck: list[ProcessState] = field(default_factory=list)
    stalled_for: float | None = None
    #: The stalled process was still moving bytes, and had run out of the time that this gets.
    was_transferring: bool = False
    #: Why the cell could not run as asked.
    refusal: str | None = None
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
    dataset_tensors: tuple[TensorInfo, ...] = ()
    timeline: list[tuple[float, int]] = field(default_factory=list)

    samples: list[Samples] = field(default_factory=list)
    shared_offsets: tuple[str, ...] = ()

    memory: dict[int, MemoryUse] = field(default_factory=dict)
    memory_peak: MemoryTotal | None = None

    #: The events that no field takes, by their class.
    events: dict[type, list[Any]] = field(default_factory=dict)

    def all(self, kind: type[_Event]) -> list[_Event]:
        return self.events.get(kind, [])

    def last(self, kind: type[_Event]) -> _Event | None:
        return self.all(kind)[-1] if self.has(kind) else None

    def has(self, kind: type) -> bool:
        return bool(self.events.get(kind))

    def having(self, kind: type[_Event], events: Iterable[_Event]) -> Trace:
        """A copy with these events in place of those of their kind."""
        return replace(self, events={**self.events, kind: list(events)})

    @property
    def group(self) -> list[Trace]:
        """The trace of each rank, in order."""
        return sorted([self, *self.others], key=lambda each: each.rank)

    @property
    def delivered(self) -> int:
        """The batches that reached the training loop, and not only a host."""
        return sum(many for number, many in self.batches_from.items() if host_of(number) is None)

    @property
    def is_host(self) -> bool:
        """Whether the current loader's batches come from other loaders of this run."""
        return self.loader.owns_workers or self.current in map(host_of, self.loaders)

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
    def had_warm_workers(self) -> bool:
        return any(not each.why_cold for rank in self.group for each in rank.all(Spawned))

    @property
    def way_of_loading(self) -> str:
        """What an extra run's `start` must be, to load as this run did."""
        return self.start if self.loader.any_workers or self.loader.start else "main"

    @property
    def cut_short(self) -> bool:
        return self.has(ScriptCut) or any(each.cut_short for each in self.passes)

    @property
    def own_passes(self) -> list[PassDone]:
        """Those of the current loader."""
        return [each for each in self.passes if each.loader == self.current]

    @property
    def first_pass(self) -> PassDone:
        return next(iter(self.own_passes), PassDone(self.current, 0, 0, cut_short=True))

    @property
    def over_memory(self) -> bool:
        limit = self.plan.memory_limit
        return bool(limit and self.memory_peak and self.memory_peak.total > limit)

    @property
    def peak_is_measured(self) -> bool:
        stopped = any(each.has(StoppedPacing) for each in self.group)
        # A pin thread races the workers, so a reading shows only how far it happened to be.
        races = any(info.has_pin_thread for info in self.loaders.values())
        return self.plan.paced and self.plan.backend != "estimated" and not (stopped or races)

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
        waiting = [self.fullest_window(info, info.in_shm - 1) for info in loaders]
        turning = [self.fullest_window(info, info.in_shm) for info in loaders]
        return sum(waiting) + max(more - less for more, less in zip(turning, waiting, strict=True))

    def fullest_window(self, loader: LoaderInfo, width: int) -> int:
        """The most that this many consecutive batches of one loader take."""
        by_epoch: dict[int, list[int]] = {}
        own = (batch for batch in self.batches if batch.place.loader == loader.number)
        for batch in sorted(own, key=lambda each: each.place):
            by_epoch.setdefault(batch.place.epoch, []).append(batch.shared)
        carried = loader.carried_in_shm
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

        def own(events: list[Any]) -> list[Any]:
            return [e for e in events if e.place.loader == loader and e.place.epoch < epochs]

        recorded: dict[type, list[Any]] = {
            kind: own(self.all(kind)) for kind in (Rows, Generators, FirstDraws, Attributes)
        }
        recorded[LateDraw] = [e for e in self.all(LateDraw) if e.fetch.place.loader == loader]
        return replace(
            self,
            current=loader,
            others=[other.part_of(other.number_of(self, loader), epochs) for other in self.others],
            samples=own(self.samples),
            events=self.events | recorded,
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
            case SharedOffsets():
                self.shared_offsets = event.paths
            case Failure():
                # A wrapper that swallows errors can produce one for every batch.
                if len(self.failures) < 100:
                    self.failures.append(event)
            case Samples():
                self.samples.append(event)
            case Rows():
                self._add_rows(event)
            case ShmFull():
                self.shm_full.append(event)
            case PassDone():
                self.passes.append(event)
            case Member():
                self.member = event
            case Turned():
                self.current = event.loader
            case Received():
                self.batches_from[event.loader] += 1
            case DatasetLength():
                self.dataset_lengths[event.loader] = event.length
            case NotOfTheSource():
                self.loaders.pop(event.loader, None)
            case Restarted():
                self.batches_from.clear()
                self.passes.clear()
                self.events.pop(ScriptCut, None)
            case Reraised():
                self.reraised += 1
            case Surfaced():
                self.surfaced = event.failure
            case Refused():
                self.refusal = event.reason
            case Finished():
                self.finished = True
            case Caveat():
                if event.sentence not in self.caveats:
                    self.caveats.append(event.sentence)
            case _:
                self.events.setdefault(type(event), []).append(event)

    def _add_rows(self, rows: Rows) -> None:
        blocks = self.events.setdefault(Rows, [])
        own = (each for each in reversed(blocks[-_RECENT_BLOCKS:]) if each.writer == rows.writer)
        if not ((earlier := next(own, None)) and earlier.join(rows)):
            blocks.append(rows)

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
