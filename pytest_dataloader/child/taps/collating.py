"""Watches `collate_fn` for the fetch tap. This is where the samples of a batch can be seen."""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pytest_dataloader.child.taps.batch_samples import BatchSamples
from pytest_dataloader.child.taps.recorder import Recorder
from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.model import changes
from pytest_dataloader.objects import structure
from pytest_dataloader.objects.graph import is_a, is_array, is_tensor
from pytest_dataloader.objects.structure import leaves
from pytest_dataloader.protocol.faults import Provenance
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.usage import Batch, TensorInfo

#: Each field's type, element type and shape.
Outline = dict[str, tuple[str, str, str]]
_ABSENT = ("missing", "", "")
#: Each trial collates the whole batch again.
_TRIALS = 64


class CollateTap:
    def __init__(
        self,
        reporter: Reporter,
        recorder: Recorder,
        samples: BatchSamples,
        batched: bool,
    ) -> None:
        self._reporter, self._recorder, self._samples = reporter, recorder, samples
        self._batched = batched
        #: The outline of a sample that did collate, to settle a tie between two that differ.
        self._known_good: Outline | None = None
        #: After a failure: a sentence on how one sample differs from the others.
        self.odd: str | None = None
        self.odd_sample: Provenance | None = None

    def collate(
        self, real: Callable[[Any], Any], data: Any, batch: Batch, is_stream: bool, one_by_one: bool
    ) -> Any:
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
            collated = real(data)
        except Exception:
            if samples and self._batched and not reporter.sharing.overflowed:
                self._blame(real, samples, batch, is_stream)
            raise
        if samples and self._known_good is None:
            self._known_good = outline(samples[0])
        return collated

    def _samples_in(self, data: Any, batch: Batch) -> list[Any]:
        """One for each index, or none: `__getitems__` may return a batch in any form."""
        samples = data if self._batched else [data]
        if type(samples) is list and len(samples) == len(batch.indices):
            return samples
        return []

    def _blame(
        self, collate: Callable[[Any], Any], samples: list[Any], batch: Batch, is_stream: bool
    ) -> None:
        # What the trials allocate is no part of the batch.
        self._reporter.sharing.thread.batch = None
        # A watched job may catch the error and go on, so none of its code is run again.
        trial = None if self._reporter.plan.only_watches else collate
        with contextlib.suppress(Exception):
            if found := find_odd(samples, trial, self._known_good):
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


# Finds the sample that made a batch fail to collate.


def outline(sample: Any) -> Outline:
    fields = {}
    for path, value in leaves(sample, "sample", 256):
        kind = type(value).__name__
        if (is_tensor(value) and not value.is_nested) or is_array(value):
            fields[path] = (kind, str(value.dtype), f"of shape {list(value.shape)}")
        else:
            fields[path] = (kind, "", f"of length {len(value)}" if is_a(value, list) else "")
    return fields


def _say(description: tuple[str, str, str]) -> str:
    kind, dtype, shape = description
    return " ".join(part for part in (dtype.removeprefix("torch."), kind, shape) if part)


def _minority(
    outlines: list[Outline], known_good: Outline | None, detail: int
) -> tuple[int, int, str] | None:
    """A sample that differs in the first `detail` parts, how many do, and the difference."""
    keys = [frozenset((path, d[:detail]) for path, d in each.items()) for each in outlines]
    votes = Counter(keys * 2)
    if known_good:  # settles a tie, as in a batch of two
        votes[frozenset((path, d[:detail]) for path, d in known_good.items())] += 1
    usual_key = votes.most_common(1)[0][0]
    odd = [position for position, key in enumerate(keys) if key != usual_key]
    if not odd:
        return None
    differing, usual = outlines[odd[0]], outlines[keys.index(usual_key)]
    path = next(
        path
        for path in [*differing, *usual]
        if differing.get(path, _ABSENT)[:detail] != usual.get(path, _ABSENT)[:detail]
    )
    if path not in usual and path == "sample":
        return (
            odd[0],
            len(odd),
            f"it is {_say(differing[path])}, and the others have {', '.join(usual)}",
        )
    mine, theirs = _say(differing.get(path, _ABSENT)), _say(usual.get(path, _ABSENT))
    return odd[0], len(odd), f"{path} is {mine} there, and {theirs} in the others"


@changes.experiment(
    "After a batch has failed, its samples are read or collated again to find the one at fault. "
    "Not under `watch`, whose job may go on.",
    test="test_collate_error_names_the_odd_sample",
)
def find_odd(
    samples: Sequence[Any], collate: Callable[[Any], Any] | None, known_good: Outline | None
) -> tuple[int | None, str] | None:
    """The odd sample's position, or None if many differ; and how it differs."""
    outlines = [outline(sample) for sample in samples]
    by_shape = None
    for detail in (1, 2, 3):
        if found := _minority(outlines, known_good, detail):
            position, many, difference = found
            if 2 * many <= len(samples) and (detail == 1 or many == 1):
                return position, difference
            by_shape = (position if 2 * many <= len(samples) else None, difference)
    if collate is not None and 2 < len(samples) <= _TRIALS:
        for position in range(len(samples)):
            try:
                collate([*samples[:position], *samples[position + 1 :]])
            except Exception:
                continue
            return position, "the batch collates without it"
    return by_shape
