"""Looks for samples that later reads write over. It runs in whichever process loads.

In a cell's own run it only tells whether samples of the first batches share memory. In an
experiment it fingerprints each sample as it is returned, and again when its batch is whole.
"""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.objects import aliases
from pytest_dataloader.objects.fingerprints import fingerprints_of
from pytest_dataloader.objects.graph import is_a, is_tensor
from pytest_dataloader.protocol.aliases import Form, Overlap, Overwritten
from pytest_dataloader.protocol.batches import Batch
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.samples import Fingerprints

#: The batches of each process that are looked at.
_FIRST_BATCHES = 2


class OverwriteTap:
    """For one fetcher's pass over the data."""

    def __init__(self, reporter: Reporter, dataset: Any) -> None:
        self._reporter = reporter
        self._roots = {"dataset": dataset}
        self._stream: Any = None
        self._is_experiment = reporter.plan.experiment.watch_overwrites
        is_first_pass = isinstance(reporter.plan.program, Train) and not reporter.slot.epoch
        self._is_on = is_first_pass or self._is_experiment
        self._as_returned: list[Fingerprints] = []

    def attach_to(self, fetcher: Any, stream: Any) -> None:
        self._stream = stream
        if self._is_experiment and stream is None:
            fetcher.dataset = _OneAtATime(fetcher.dataset, self)

    def add(self, sample: Any) -> None:
        """Is called before the next sample is read."""
        if self._is_experiment and len(self._as_returned) < aliases.MOST_SAMPLES:
            self._as_returned.append(fingerprints_of(sample))

    def end_batch(self, samples: list[Any], batch: Batch) -> None:
        as_returned, self._as_returned = self._as_returned, []
        if not self._is_on or len(samples) < 2 or batch.place.fetch >= _FIRST_BATCHES:
            return
        # `__getitems__` may give a list of columns.
        if len(samples) != len(batch.indices):
            return
        if not (shared := aliases.shared_parts(samples)):
            return
        self._reporter.emit(Overlap(batch.place, batch.request, len(samples)))
        told: set[str] = set()
        for index, sample, before in zip(batch.indices, samples, as_returned, strict=False):
            for change in self._changes(batch, index, sample, before, shared):
                if change.field not in told:
                    told.add(change.field)
                    self._reporter.emit(change)

    def _changes(
        self, batch: Batch, index: Any, sample: Any, before: Fingerprints, shared: list[str]
    ) -> Iterator[Overwritten]:
        now, parts = fingerprints_of(sample), aliases.writable_parts(sample)
        holders: dict[str, str | None] = {}
        for field, returned in before.items():
            later = now.get(field)
            part = next((path for path in shared if path in parts and _lies_in(field, path)), None)
            if part and (not later or later.digest != returned.digest):
                if part not in holders:
                    holders[part] = aliases.holder_of(parts[part], self._holders())
                facts = (field, returned, later, part, _form_of(parts[part]), holders[part])
                yield Overwritten(batch.place, index, batch.indices, *facts)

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
        read_many = getattr(self._dataset, "__getitems__", None)
        samples = []
        for index in indices:
            samples.append(read_many([index])[0] if read_many else self._dataset[index])
            self._tap.add(samples[-1])
        return samples
