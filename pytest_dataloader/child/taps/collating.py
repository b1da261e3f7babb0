"""Watches `collate_fn` for the fetch tap. This is where the samples of a batch can be seen."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps import odd_sample
from pytest_dataloader.child.taps.batch_samples import BatchSamples
from pytest_dataloader.child.taps.recorder import Recorder
from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.objects import structure
from pytest_dataloader.protocol.batches import Batch, TensorInfo
from pytest_dataloader.protocol.faults import Provenance
from pytest_dataloader.protocol.progress import Phase


class CollateTap:
    def __init__(
        self,
        reporter: Reporter,
        recorder: Recorder,
        samples: BatchSamples,
        collate: Callable[[Any], Any],
        batched: bool,
    ) -> None:
        self._reporter, self._recorder, self._samples = reporter, recorder, samples
        self._collate, self._batched = collate, batched
        #: The outline of a sample that did collate, to settle a tie between two that differ.
        self._known_good: odd_sample.Outline | None = None
        #: After a failure: a sentence on how one sample differs from the others.
        self.odd: str | None = None
        self.odd_sample: Provenance | None = None

    def collate(self, data: Any, batch: Batch, is_stream: bool, one_by_one: bool) -> Any:
        reporter = self._reporter
        reporter.slot.enter(Phase.COLLATE)
        batch.samples = len(batch.indices)
        if not one_by_one and self._batched and type(data) is list:
            batch.returned = len(data)
        samples = self._samples_in(data, batch)
        if not is_stream:
            self._recorder.add_indexed(samples or [data], whole=not samples)
            self._samples.add_indexed(samples, batch)
        # A run that is only watched is not slowed for this, and its first batch stands for all.
        weighs = reporter.plan.paced or not batch.place.fetch
        if samples and reporter.in_worker and reporter.plan.shm_limit and weighs:
            _weigh(samples, batch)
        try:
            collated = self._collate(data)
        except Exception:
            if samples and self._batched and not reporter.sharing.overflowed:
                self._blame(samples, batch, is_stream)
            raise
        if samples and self._known_good is None:
            self._known_good = odd_sample.outline(samples[0])
        return collated

    def _samples_in(self, data: Any, batch: Batch) -> list[Any]:
        """One for each index, or none: `__getitems__` may return a batch in any form."""
        samples = data if self._batched else [data]
        if type(samples) is list and len(samples) == len(batch.indices):
            return samples
        return []

    def _blame(self, samples: list[Any], batch: Batch, is_stream: bool) -> None:
        # What the trials allocate is no part of the batch.
        self._reporter.sharing.thread.batch = None
        with contextlib.suppress(Exception):
            if found := odd_sample.find_odd(samples, self._collate, self._known_good):
                position, difference = found
                if position is None:
                    self.odd = f"The samples differ from each other: {difference}."
                    return
                index = batch.indices[position]
                self.odd_sample = self._samples.provenance_at(position)
                name = f"Item {index}" if is_stream else f"dataset[{index!r}]"
                self.odd = f"{name} differs from the rest: {difference}."


def _weigh(samples: list[Any], batch: Batch) -> None:
    """Works out the batch's size beforehand, in case collating it overflows /dev/shm."""
    sizes = [structure.nbytes(sample) for sample in samples]
    position = sizes.index(max(sizes))
    batch.largest = (position, sizes[position], statistics.median_low(sizes))
    tensors = structure.tensors_among(structure.leaves(samples[position], "batch"))
    batch.tensors = tuple(_stacked(tensor, len(samples)) for tensor in tensors)


def _stacked(tensor: TensorInfo, many: int) -> TensorInfo:
    size = many * tensor.bytes
    return tensor._replace(shape=(many, *tensor.shape), bytes=size, storage_bytes=size)
