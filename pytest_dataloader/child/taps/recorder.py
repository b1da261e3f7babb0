"""Fingerprints the first samples of a pass, for the checks that compare runs.

The fetch tap calls it in whichever process loads. In an extra run it also makes the experiment's
changes to the random generators.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.model.places import Place
from pytest_dataloader.objects import fingerprints, generators, snapshot
from pytest_dataloader.protocol.batches import Batch
from pytest_dataloader.protocol.programs import Record
from pytest_dataloader.protocol.samples import Attributes, Fingerprints, Generators, Samples

#: Generators are read before the first fetch, and after each of this many.
_TRACKED_FETCHES = 4
#: Rows fingerprinted for each sample that may be.
_ROWS_PER_SAMPLE = 4
_PINNED_SEED = 2024


class Recorder:
    def __init__(self, reporter: Reporter, roots: Mapping[str, Any], batched: bool) -> None:
        self._reporter, self._roots, self._batched = reporter, roots, batched
        plan = reporter.plan
        # Two epochs show what differs between epochs. A reference run asks for each of its own.
        wanted = bool(plan.replay.passes) or reporter.slot.epoch < 2
        self._record = plan.record if wanted and plan.record else Record(0, 0)
        self._on = wanted and plan.record is not None
        self._count = self._row_count = 0
        self._complete = True
        self._ended = False
        self._stored: dict[str, Any] = {}
        self._perturbed: set[int] = set()
        self._homes = generators.Homes(roots)
        self._batch = Batch(reporter.slot.place)
        self._clear()
        if plan.experiment.pin_globals:
            generators.seed_globals(_PINNED_SEED)
        if self._on:
            self._read_generators(reporter.slot.place)
            # A persistent worker may have missed what `before_epoch` changed.
            may_be_stale = reporter.in_worker and reporter.setup.has_before_epoch
            if may_be_stale and reporter.slot.epoch == 1:
                self._read_attributes()

    def _read_attributes(self) -> None:
        entries = snapshot.take(self._roots)
        digests = {path: entry.digest for path, entry in entries.items()}
        shown = {path: entry.shown for path, entry in entries.items()}
        self._reporter.emit(Attributes(self._reporter.slot.place, digests, shown))

    def _clear(self) -> None:
        self._samples: list[Fingerprints] = []
        self._rows: list[Fingerprints] = []
        self._indices: tuple[Any, ...] = ()
        self._collated: Fingerprints | None = None

    def _read_generators(self, place: Place) -> None:
        # A generator may be made, or replaced, when the first sample is read.
        if place.fetch <= 1 or self._stored:
            self._stored = generators.stored_in(self._roots)
        if self._reporter.plan.experiment.perturb:
            for generator in self._stored.values():
                if id(generator) not in self._perturbed:
                    self._perturbed.add(id(generator))
                    generators.move_on(generator)
        known = generators.global_ones() | self._stored
        for path in self._reporter.plan.experiment.disturb:
            if place.fetch <= 1 and path in known:
                generators.move_on(known[path])
        homes = self._homes.of_new(known) if self._reporter.in_worker and not place.epoch else {}
        self._reporter.emit(Generators(place, generators.digests(known), homes))

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    def add_indexed(self, samples: list[Any], whole: bool) -> None:
        """`whole` is a batch that `__getitems__` returned in one piece."""
        if self._count < self._record.indexed and self._batch.request is not None:
            samples = samples[: self._record.indexed - self._count]
            self._samples = [fingerprints.fingerprints_of(sample) for sample in samples]
            indices = self._batch.indices
            self._indices = (indices,) if whole else indices[: len(samples)]
            self._count += len(indices)

    def add_streamed(self, sample: Any) -> None:
        if self._count >= self._record.streamed:
            self._complete = False
            return
        self._count += 1
        self._samples.append(fingerprints.fingerprints_of(sample))
        if not self._batched and self._row_count < _ROWS_PER_SAMPLE * self._record.streamed:
            rows = fingerprints.rows_of(sample)
            self._rows += rows
            self._row_count += len(rows)

    def add_batch(self, data: Any) -> None:
        if self._record.batches:
            self._collated = fingerprints.fingerprints_of(data, "batch")

    def stream_ended(self) -> None:
        self._ended = self._on and self._complete

    def end(self, ids: Sequence[str]) -> None:
        place = self._batch.place
        if self._samples or self._ended:
            request, samples, rows = self._batch.request, tuple(self._samples), tuple(self._rows)
            made = Samples(
                place, request, self._indices, samples, rows, self._collated, self._ended
            )
            self._reporter.emit(replace(made, ids=tuple(ids)) if self._collated else made)
        self._clear()
        if self._on and place.fetch < _TRACKED_FETCHES:
            self._read_generators(replace(place, fetch=place.fetch + 1))
