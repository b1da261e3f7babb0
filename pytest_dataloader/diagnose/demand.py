"""How much shared memory a loader needs, and what would make it need less."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from ..model.events import Batch, LoaderInfo, TensorInfo
from ..model.trace import Trace
from ..model.units import whole_mib

#: On top of one more batch, for samples larger than any that the run met.
HEADROOM = 0.10


@dataclass(frozen=True)
class Demand:
    loader: LoaderInfo
    #: Semaphores, and the dataset's tensors.
    base: int
    typical: int
    largest: Batch | None

    @classmethod
    def of(cls, trace: Trace) -> Demand:
        unfinished = [full.batch for full in trace.shm_full if full.batch]
        batches = [*trace.batches, *unfinished, *filter(None, [trace.largest_batch])]
        largest = max(batches, key=lambda batch: batch.shared, default=None)
        sizes = [batch.shared for batch in trace.batches or unfinished]
        moving = [sum(tensor.storage_bytes for tensor in full.tensors) for full in trace.shm_full]
        base = max([trace.shm_base, *moving])
        return cls(trace.loader, base, statistics.median_high(sizes or [0]), largest)

    @property
    def most(self) -> int:
        return self.largest.shared if self.largest else 0

    @property
    def largest_field(self) -> TensorInfo | None:
        tensors = self.largest.tensors if self.largest else ()
        return max(tensors, key=lambda tensor: tensor.storage_bytes, default=None)

    def needed(self, in_flight: int) -> int:
        return self.base + self.typical * (in_flight - 1) + self.most

    def recommended(self, in_flight: int) -> int:
        """Holds even if every batch is the largest, and one more overlaps for a moment."""
        return whole_mib((self.base + self.most * (in_flight + 1)) * (1 + HEADROOM)) * 2**20

    def fitting_options(self, limit: int) -> tuple[int, int] | None:
        """The most workers, and then the most prefetch, that fit; never more than now."""
        for workers in range(self.loader.workers, 0, -1):
            for prefetch in range(self.loader.prefetch or 1, 0, -1):
                if self.needed(workers * prefetch + 1) <= limit:
                    return workers, prefetch
        return None

    def fitting_batch_size(self, limit: int, in_flight: int) -> int | None:
        samples = self.largest.samples if self.largest else 0
        if not self.most or samples < 2:
            return None
        room = max(0, limit / (1 + HEADROOM) - self.base)
        return min(samples - 1, int(room * samples / (self.most * in_flight))) or None


def describe_field(tensor: TensorInfo) -> str:
    return f"{tensor.path}, {list(tensor.shape)} {tensor.dtype.removeprefix('torch.')}"
