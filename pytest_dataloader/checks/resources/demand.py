"""How much shared memory a run needs, and what would make it need less.

The check for a full /dev/shm, the `size` command and the reproducers all take their figures from
here, so that their advice agrees.
"""

from __future__ import annotations

import bisect
import statistics
from dataclasses import dataclass, replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import KIB, MIB, whole_mib
from pytest_dataloader.protocol.progress import LoaderInfo, StoppedPacing
from pytest_dataloader.protocol.usage import Batch, TensorInfo

#: Room to spare, for samples larger than any that the run met.
HEADROOM = 0.10
#: A container has this much already, so less is no advice.
DOCKER_DEFAULT = 64 * MIB
NCCL_NOTE = "With several GPUs, NCCL needs room of its own in /dev/shm, on top of this."
_WITHOUT_PIN_THREAD = (
    "With no GPU, pin_memory=True started no pin thread. On a GPU that thread copies batches out "
    "of /dev/shm early, which may lower the need. cuda=simulate runs it."
)
_WITH_PIN_THREAD = (
    "torch's pin thread copies batches out of /dev/shm. The need is lower while that thread "
    "keeps up. These figures are for when it falls behind by the whole prefetch."
)
#: The semaphores are only estimated, so a difference this small is not another batch.
_SLACK = 64 * KIB


@dataclass(frozen=True)
class Demand:
    """Of the loader that needs most. The others count as a constant."""

    loader: LoaderInfo
    #: Semaphores, and the dataset's tensors.
    base: int
    #: The bytes of its median batch.
    typical: int
    largest: Batch | None
    #: Its batches that are alive at the peak.
    in_flight: int
    #: What the run needed, as far as it got.
    peak: int = 0
    #: The most that the other loaders take beside it.
    beside: int = 0
    #: The most that any other loader takes, at whatever time.
    elsewhere: int = 0
    #: The batches that a second epoch's workers would keep alive, where none was run.
    carried: int = 0
    #: The demands of the other ranks. With any, `peak` is that of all together.
    others: tuple[Demand, ...] = ()

    @classmethod
    def of(cls, trace: Trace) -> Demand:
        trace = trace.with_room or trace
        if not trace.others:
            return cls._of_trainer(trace)
        each = [cls._of_trainer(_by_sums(rank)) for rank in trace.group]
        *others, main = sorted(each, key=lambda demand: demand.at_worst)
        peak = max([trace.shm_peak, *(full.used + full.asked for full in trace.shm_full)])
        if trace.shm_full:
            # A rank that was late may not have shown its batches yet.
            peak = max(peak, sum(demand.peak if demand.most else main.peak for demand in each))
        return replace(main, peak=peak, others=tuple(others))

    @classmethod
    def _of_trainer(cls, trace: Trace) -> Demand:
        loaders = trace.loaders.values() or [trace.loader]
        demands = [cls._of_loader(trace, info) for info in loaders]
        *others, main = sorted(demands, key=lambda demand: demand.at_worst)
        others = [other for other in others if other.most]
        if not others:
            main = main._with_measured_hold(trace)
        peak = main._peak_in(trace)
        beside = main._growth_beside(others)
        if not trace.shm_full:
            own = trace.fullest_window(main.loader, main.in_flight)
            beside += max(0, peak - main.base - own)
        elsewhere = max((other.at_worst for other in others), default=0)
        return replace(main, peak=peak, beside=beside, elsewhere=elsewhere)

    def _peak_in(self, trace: Trace) -> int:
        if not trace.shm_full:
            return trace.shm_peak
        # An overflow ends the run before the prefetch is full, so the rest is added up.
        refused = max(full.used + full.asked for full in trace.shm_full)
        filled = self.base + self.typical * (self.in_flight - 1) + self.most
        return max(trace.shm_peak, refused, filled)

    def _growth_beside(self, others: list[Demand]) -> int:
        """What may come on top of the measured peak because of the other loaders."""
        # Their batches may not have been their largest at the peak.
        growth = max((each.in_flight * (each.most - each.typical) for each in others), default=0)
        if any(each.loader.persistent and each.loader.start == "fork" for each in others):
            # Those workers keep for good the batches that had arrived out of turn at their fork.
            growth += self.most * (self.loader.prefetched - (self.loader.prefetch or 0))
        return growth

    @classmethod
    def _of_loader(cls, trace: Trace, info: LoaderInfo) -> Demand:
        def own(batches: list[Batch | None]) -> list[Batch]:
            return [batch for batch in batches if batch and batch.place.loader == info.number]

        unfinished = own([full.batch for full in trace.shm_full])
        made = own([*trace.batches])
        known = [*made, *unfinished, *own([trace.largest_batch])]
        # Only the total is known of a loader whose workers are not torch's.
        largest = max([] if info.foreign else known, key=lambda batch: batch.shared, default=None)
        typical = statistics.median_high([batch.shared for batch in made or unfinished] or [0])
        moving = [sum(tensor.storage_bytes for tensor in full.tensors) for full in trace.shm_full]
        in_flight = info.in_shm
        if info.length:
            carried = info.carried_in_shm if trace.plan.settings.epochs > 1 else 0
            in_flight = min(in_flight, info.length + carried)
        # Only a fork keeps them, but advice changes the loader for every start method.
        forks_again = bool(info.workers) and not info.persistent
        kept = info.carried_in_shm if forks_again and "epochs" in trace.plan.settings.unset else 0
        return cls(info, max([trace.shm_base, *moving]), typical, largest, in_flight, carried=kept)

    def _with_measured_hold(self, trace: Trace) -> Demand:
        """A wrapper may read ahead, and a script may gather batches before it steps."""
        if trace.shm_full or not self.most:
            return self
        widths = range(self.in_flight, max(self.in_flight, len(trace.batches)) + 1)
        whole = trace.fullest_window(self.loader, widths[-1])
        wanted = min(whole, trace.shm_measured - self.base - _SLACK)
        found = bisect.bisect_left(
            widths, wanted, key=lambda width: trace.fullest_window(self.loader, width)
        )
        return replace(self, in_flight=widths[found])

    @property
    def most(self) -> int:
        """The bytes of the largest batch."""
        return self.largest.shared if self.largest else 0

    @property
    def held(self) -> int:
        """The batches in flight that are not prefetched."""
        return max(self.loader.held_in_shm, self.in_flight - self.loader.prefetched)

    @property
    def at_worst(self) -> int:
        return self.most * self.in_flight

    @property
    def largest_field(self) -> TensorInfo | None:
        tensors = self.largest.tensors if self.largest else ()
        return max(tensors, key=lambda tensor: tensor.storage_bytes, default=None)

    @property
    def pin_note(self) -> str | None:
        if self.loader.has_pin_thread:
            return _WITH_PIN_THREAD
        return _WITHOUT_PIN_THREAD if self.loader.pin_memory and self.loader.workers else None

    def recommended(self, ranks: int) -> int:
        """Holds even if every batch is the largest.

        One more batch is for later epochs: their forked workers keep alive the batch that the loop
        held when they started.
        """
        group = [self, *self.others]
        worst = max(self.peak, sum(each.base + each.at_worst + each.beside for each in group))
        enough = worst * (1 + HEADROOM) + sum(each.most for each in group)
        return max(DOCKER_DEFAULT, whole_mib(enough * ranks) * MIB)

    def _room_for_batches(self, limit: int) -> int:
        return limit // (1 + len(self.others)) - self.base - max(self.beside, self.elsewhere)

    def fitting_options(self, limit: int) -> tuple[int, int] | None:
        """The most workers, and then the most prefetch, that fit; never more than now."""
        room = self._room_for_batches(limit)
        for workers in range(self.loader.workers, 0, -1):
            for prefetch in range(self.loader.prefetch or 1, 0, -1):
                is_less = workers * prefetch < self.loader.prefetched
                if is_less and self.most * (workers * prefetch + self.held + self.carried) <= room:
                    return workers, prefetch
        return None

    def fitting_batch_size(self, limit: int, prefetched: int) -> int | None:
        batch = self.largest
        if not batch or not self.most or batch.samples < 2:
            return None
        per_sample = self.most / batch.samples
        if batch.largest:
            # A batch that is not padded may consist of its largest samples alone.
            _, largest_sample, _ = batch.largest
            per_sample = max(per_sample, largest_sample)
        room = max(0, self._room_for_batches(limit) / (1 + HEADROOM))
        fitting = int(room / (per_sample * (prefetched + self.held + self.carried)))
        return min(batch.samples - 1, fitting) or None


def _by_sums(rank: Trace) -> Trace:
    """One rank's trace without the meter's readings, which are of all ranks together."""
    refused = [replace(full, used=0) for full in rank.shm_full]
    unpaced = rank.having(StoppedPacing, [StoppedPacing()])
    return replace(unpaced, others=[], shm_measured=0, shm_full=refused)


def describe_field(tensor: TensorInfo) -> str:
    return f"{tensor.path}, {list(tensor.shape)} {tensor.dtype.removeprefix('torch.')}"
