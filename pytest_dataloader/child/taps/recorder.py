"""Fingerprints a pass's first samples, and gives every sample a row in the ledger.

The fetch tap calls it in whichever process loads. In an extra run it also makes the experiment's
changes to the random generators, and gives a reference the thread count of a worker: torch adds up
a long tensor in one part for each thread, so the last bits of a sum depend on that count.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.model import changes
from pytest_dataloader.model.places import Place
from pytest_dataloader.objects import fingerprints, generators, records, snapshot
from pytest_dataloader.protocol.ledger import MOST_ROWS, Rows
from pytest_dataloader.protocol.programs import Record, Train
from pytest_dataloader.protocol.progress import host_of
from pytest_dataloader.protocol.samples import (
    Attributes,
    Fingerprints,
    FirstDraws,
    Generators,
    LateDraw,
    Samples,
)
from pytest_dataloader.protocol.usage import Batch

#: Generators are read before the first fetch, and after each of this many.
_TRACKED_FETCHES = 4
#: Rows fingerprinted for each sample that may be.
_ROWS_PER_SAMPLE = 4
_PINNED_SEED = 2024
#: Each of a dataset's first parts has this many of its samples fingerprinted.
_MOST_PARTS, _SAMPLES_OF_A_PART = 8, 16
#: So many generators that have not drawn yet are read after each fetch, until so many draws.
_MOST_IDLE, _LATE_DRAWS = 16, 3


class Recorder:
    def __init__(self, reporter: Reporter, roots: Mapping[str, Any], batched: bool) -> None:
        self._reporter, self._roots, self._batched = reporter, roots, batched
        plan = reporter.plan
        # Two epochs show what differs between epochs. A reference run asks for each of its own.
        wanted = bool(plan.replay.passes) or reporter.slot.epoch < 2
        # An extra run is about one loader, and not about those that this one holds.
        wanted &= isinstance(plan.program, Train) or host_of(reporter.slot.loader) is None
        self._record = plan.record if wanted and plan.record else Record(0, 0)
        self._on = wanted and plan.record is not None
        #: The samples that were fingerprinted in full, the rows of those, and the ledger's rows.
        self._count = self._row_count = self._written = 0
        if self._record.passes is not None and reporter.slot.epoch >= self._record.passes:
            self._count = self._record.indexed
        self._ended = False
        self._stored: dict[str, Any] = {}
        self._perturbed: set[int] = set()
        self._parts: set[str] = set()
        self._has_parts = records.is_view(roots["dataset"])
        self._is_own_run = isinstance(plan.program, Train)
        #: The digests of the stored generators that have not drawn in the first fetch.
        self._idle: dict[str, int] = {}
        self._late_draws = 0
        #: Of a stream's idle generators, those that have drawn for one sample.
        self._first_draws: dict[str, FirstDraws] = {}
        #: What the stream's `__iter__` has returned.
        self.stream: Any = None
        self._homes = generators.Homes(roots)
        self._batch = Batch(reporter.slot.place)
        self._clear()
        self._trainers_threads = torch.get_num_threads()
        # A stream's `__iter__` is called next, and may compute something too.
        self._use_threads(plan.threads)
        if plan.experiment.pin_globals:
            generators.seed_globals(_PINNED_SEED)
        if self._on:
            self._read_generators(reporter.slot.place)
            # A worker may have missed what was changed for this epoch.
            if reporter.in_worker and self._is_own_run and reporter.slot.epoch == 1:
                self._read_attributes()

    @changes.experiment(
        "A reference reads on as many threads as a worker, so that long sums round alike.",
        test="test_long_sums_are_no_mismatch",
    )
    def _use_threads(self, threads: int | None) -> None:
        reporter = self._reporter
        if reporter.in_worker or not (threads and reporter.plan.threads):
            return
        if reporter.setup.lost_openmp:
            # More threads could wait for ever on the test process's pool.
            threads = min(threads, self._trainers_threads)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _read_attributes(self) -> None:
        entries = snapshot.take(self._roots)
        digests = {path: entry.digest for path, entry in entries.items()}
        shown = {path: entry.shown for path, entry in entries.items()}
        self._reporter.emit(Attributes(self._reporter.slot.place, digests, shown))

    def _clear(self) -> None:
        self._samples: list[Fingerprints] = []
        self._rows: list[Fingerprints] = []
        #: For the ledger: the fetch's samples, of which the first may be in `_samples` too.
        self._read: list[Fingerprints] = []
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
        known |= generators.local_to(self.stream, known)
        for path in self._reporter.plan.experiment.disturb:
            if place.fetch <= 1 and path in known:
                generators.move_on(known[path])
        homes = self._homes.of_new(known) if self._reporter.in_worker and not place.epoch else {}
        digests = generators.digests(known)
        self._reporter.emit(Generators(place, digests, homes))
        if place.fetch > 1:
            return
        stored = {path: digests[path] for path in self._stored}
        idle = stored.items() & self._idle.items() if place.fetch else stored.items()
        self._idle = dict(sorted(idle)[:_MOST_IDLE])

    def _idle_now(self) -> dict[str, int]:
        """A generator may belong to a part of the dataset that the first fetch did not reach."""
        place = self._batch.place
        is_wanted = self._is_own_run and self._reporter.in_worker and not place.epoch
        if not (is_wanted and place.fetch and self._idle):
            return {}
        paths = self._idle.keys() & self._stored.keys()
        return generators.digests({path: self._stored[path] for path in paths})

    def _note_first_draws(self) -> None:
        for path, state in self._idle_now().items():
            if state == self._idle[path]:
                continue
            self._idle[path] = state
            if first := self._first_draws.get(path):
                self._reporter.emit(replace(first, states=(*first.states, state)))
                del self._idle[path]
            else:
                self._first_draws[path] = FirstDraws(self._batch.place, path, self._count, (state,))

    def _note_late_draws(self) -> None:
        batch = self._batch
        now = {} if self.stream is not None or batch.request is None else self._idle_now()
        if paths := tuple(path for path in now if now[path] != self._idle[path]):
            fetch = Samples(batch.place, batch.request, batch.indices, ({},) * len(batch.indices))
            self._reporter.emit(LateDraw(fetch, paths))
            self._late_draws += 1
            self._idle = now if self._late_draws < _LATE_DRAWS else {}

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._use_threads(self._reporter.plan.threads)
        experiment = self._reporter.plan.experiment
        if experiment.pin_draws:
            generators.seed_globals(_PINNED_SEED + zlib.crc32(repr(batch.indices).encode()))
            for path in self._stored.keys() & experiment.generators.keys():
                generators.restore(self._stored[path], experiment.generators[path])

    def add_indexed(self, samples: list[Any], whole: bool) -> None:
        """`whole` is a batch that `__getitems__` returned in one piece."""
        indices = self._batch.indices
        if not self._record.indexed or self._written >= MOST_ROWS:
            return
        if self._has_parts and self._is_own_run and indices:
            self._make_room_for_a_new_part(indices[0])
        if self._count < self._record.indexed and self._batch.request is not None:
            first = samples[: self._record.indexed - self._count]
            self._samples = [fingerprints.fingerprints_of(sample) for sample in first]
            self._indices = (indices,) if whole else indices[: len(first)]
            self._count += len(indices)
        rest = samples[len(self._samples) :]
        self._read = self._samples + [fingerprints.fingerprints_of(s, brief=True) for s in rest]
        if whole:
            self._read *= len(indices)

    def _make_room_for_a_new_part(self, index: Any) -> None:
        part, _ = records.innermost(self._roots["dataset"], index)
        if part not in self._parts and len(self._parts) < _MOST_PARTS:
            self._parts.add(part)
            self._count = min(self._count, self._record.indexed - _SAMPLES_OF_A_PART)

    def add_streamed(self, sample: Any) -> None:
        if not self._record.streamed or self._written >= MOST_ROWS:
            return
        self._note_first_draws()
        self._count += 1
        is_brief = self._count > self._record.streamed
        self._read.append(fingerprints.fingerprints_of(sample, brief=is_brief))
        if is_brief:
            return
        self._samples.append(self._read[-1])
        if not self._batched and self._row_count < _ROWS_PER_SAMPLE * self._record.streamed:
            rows = fingerprints.rows_of(sample)
            self._rows += rows
            self._row_count += len(rows)

    def add_batch(self, data: Any) -> None:
        if self._record.batches:
            self._collated = fingerprints.fingerprints_of(data, "batch")

    def stream_ended(self) -> None:
        self._ended = bool(self._record.streamed) and self._written < MOST_ROWS

    def _write_rows(self, ids: Sequence[str]) -> None:
        batch, read = self._batch, self._read
        if not (read or batch.place.epoch) and self._written < MOST_ROWS:
            # Even where nothing is compared, a finding about an index names its id.
            read = [{}] * len(ids)
        if not (read or self._ended):
            return
        is_indexed = self.stream is None and len(batch.indices) == len(read)
        rows = Rows.of(batch.place, read)
        rows.indices = list(batch.indices) if is_indexed else []
        rows.ids = list(ids) if len(ids) == len(read) else []
        rows.ended = self._ended
        self._written += len(read)
        self._reporter.emit(rows)

    def end(self, ids: Sequence[str]) -> None:
        place = self._batch.place
        self._write_rows(ids)
        if self._samples:
            request, samples, rows = self._batch.request, tuple(self._samples), tuple(self._rows)
            named = tuple(ids) if self._collated else ()
            threads = torch.get_num_threads()
            self._reporter.emit(
                Samples(
                    place, request, self._indices, samples, rows, self._collated, named, threads
                )
            )
        self._clear()
        self._use_threads(self._trainers_threads)
        if self._on and place.fetch < _TRACKED_FETCHES:
            self._read_generators(replace(place, fetch=place.fetch + 1))
        if self._on:
            self._note_late_draws()
