"""Looks for samples that later reads write over. It runs in whichever process loads.

In a cell's own run it only tells whether samples of the first batches share memory, or whether a
worker's first batches may. In an experiment it fingerprints each sample as it is returned and again
when its batch is whole, and each batch before and after the next fetch.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.model import changes
from pytest_dataloader.objects import aliases
from pytest_dataloader.objects.fingerprints import fingerprints_of
from pytest_dataloader.objects.graph import is_a, is_tensor
from pytest_dataloader.objects.records import read_sample
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.samples import Fingerprints, Form, Overlap, Overwritten
from pytest_dataloader.protocol.usage import Batch

#: The batches of each process that are looked at.
_FIRST_BATCHES = 2


@changes.tap(
    "The addresses of the first batches' samples are compared. If some are shared, an extra run "
    "reads them one at a time.",
    test="test_what_is_shared_and_sound_stays_silent",
)
class OverwriteTap:
    """For one fetcher's pass over the data."""

    def __init__(self, reporter: Reporter, dataset: Any, collate: Any, batched: bool) -> None:
        self._reporter, self._batched = reporter, batched
        self._roots = {"dataset": dataset, "collate_fn": collate}
        self._stream: Any = None
        self._is_experiment = reporter.plan.experiment.watch_overwrites
        is_first_pass = isinstance(reporter.plan.program, Train) and not reporter.slot.epoch
        self._is_on = is_first_pass or self._is_experiment
        self._as_returned: list[Fingerprints] = []
        self._buffers = aliases.Buffers()
        #: Only an experiment holds on to a batch.
        self._last_batch: Any = None
        self._last_batch_was: Fingerprints = {}
        self._told: set[str] = set()

    def attach_to(self, fetcher: Any, stream: Any) -> None:
        self._stream = stream
        if self._is_experiment and self._batched and stream is None:
            fetcher.dataset = _OneAtATime(fetcher.dataset, self)

    def begin_batch(self, batch: Batch) -> None:
        self._is_on &= self._is_experiment or batch.place.fetch < _FIRST_BATCHES
        self._as_returned = []
        # The loop may have changed it in place, so it is read as late as can be.
        if self._last_batch is not None:
            self._last_batch_was = fingerprints_of(self._last_batch, "batch")

    def add(self, sample: Any) -> None:
        """Is called before the next sample is read."""
        if self._is_experiment and len(self._as_returned) < aliases.MOST_SAMPLES:
            self._as_returned.append(fingerprints_of(sample))

    def before_collate(self, samples: Any, batch: Batch) -> None:
        # `__getitems__` may give a batch in any form.
        is_list = self._batched and type(samples) is list and len(samples) == len(batch.indices)
        if not (self._is_on and is_list and (shared := aliases.shared_parts(samples))):
            return
        self._reporter.emit(Overlap(batch.place, len(samples)))
        for index, sample, before in zip(batch.indices, samples, self._as_returned, strict=False):
            self._report_changes(index, sample, "sample", before, shared)

    def after_collate(self, collated: Any, batch: Batch) -> None:
        if not self._is_on:
            return
        if self._is_experiment:
            last, self._last_batch = self._last_batch, collated
            shared = aliases.shared_parts([last, collated], "batch")
            self._report_changes(None, last, "batch", self._last_batch_was, shared)
        elif self._reporter.in_worker:
            earlier, self._buffers = self._buffers, aliases.Buffers(collated)
            if earlier.may_overlap(self._buffers):
                self._reporter.emit(Overlap(batch.place, batch.samples, of_batches=True))

    def _report_changes(
        self, index: Any, whole: Any, root: str, before: Fingerprints, shared: list[str]
    ) -> None:
        now, parts = fingerprints_of(whole, root), aliases.writable_parts(whole, root)
        holders: dict[str, str | None] = {}
        for field, returned in before.items():
            later = now.get(field)
            part = next((path for path in shared if path in parts and _lies_in(field, path)), None)
            if not part or field in self._told or (later and later.digest == returned.digest):
                continue
            self._told.add(field)
            if part not in holders:
                holders[part] = aliases.holder_of(parts[part], self._holders())
            is_array = returned.kind == "array" and _form_of(parts.get(field)) != "object"
            facts = (field, returned, later, part, _form_of(parts[part]), is_array, holders[part])
            self._reporter.emit(Overwritten(self._reporter.slot.place, index, *facts))

    def _holders(self) -> dict[str, Any]:
        """The dataset, and the variables of the generator that reads it."""
        frame = self._stream.gi_frame if is_a(self._stream, types.GeneratorType) else None
        if not frame:
            return self._roots
        function = frame.f_code.co_name
        variables = {f"{name} (in {function})": value for name, value in frame.f_locals.items()}
        return self._roots | variables


def _lies_in(field: str, part: str) -> bool:
    return field == part or field.startswith((f"{part}.", f"{part}["))


def _form_of(part: Any) -> Form:
    if is_tensor(part):
        return "tensor"
    return "array" if aliases.is_ndarray(part) else "object"


class _OneAtATime:
    """Stands in for the fetcher's dataset, so that each sample is seen before the next is read."""

    def __init__(self, dataset: Any, tap: OverwriteTap) -> None:
        self._dataset, self._tap = dataset, tap

    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        samples = []
        for index in indices:
            samples.append(read_sample(self._dataset, index))
            self._tap.add(samples[-1])
        return samples
