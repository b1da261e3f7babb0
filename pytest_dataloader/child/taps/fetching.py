"""Watches each fetch, in whichever process loads. The dataset itself is never wrapped.

torch makes a fetcher for each pass of each process, and `install` hooks that. The index is written
to the process's slot before each read, so that a crash or a hang leaves it behind. An error is
reported whole before torch flattens it, and is then raised on unchanged.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Subset, get_worker_info

from pytest_dataloader.child.taps import trail
from pytest_dataloader.child.taps.batch_samples import BatchSamples
from pytest_dataloader.child.taps.collating import CollateTap
from pytest_dataloader.child.taps.overwrites import OverwriteTap
from pytest_dataloader.child.taps.recorder import Recorder
from pytest_dataloader.child.taps.reporter import Reporter, current_reporter
from pytest_dataloader.child.taps.stand_ins import NotingIndices, NotingStream
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.indices import plain_request
from pytest_dataloader.protocol.batches import Batch
from pytest_dataloader.protocol.progress import Phase

#: Measuring a worker's memory may take at most one part in this many of its time.
_MEMORY_SHARE = 10


def install() -> None:
    torch_internals.around_create_fetcher(_create_fetcher)


def _create_fetcher(
    real: Callable[..., Any], kind: Any, dataset: Any, batched: bool, collate: Any, *rest: Any
) -> Any:
    reporter = current_reporter()
    if not _is_watched(reporter, dataset):
        return real(kind, dataset, batched, collate, *rest)
    if reporter.in_worker:
        # torch has just installed its own handlers for crashes.
        reporter.catch_crashes()
        if "collate_fn" in reporter.roots:
            # This is a persistent worker, and it makes a new fetcher for each epoch.
            reporter.slot.epoch += 1
        reporter.roots = {"dataset": dataset, "collate_fn": collate}
    reporter.slot.fetch = 0
    reporter.note_memory_baseline()
    tap = _FetchTap(reporter, dataset, batched, collate)
    # Making the fetcher of a stream calls the dataset's `__iter__`.
    with tap.starting():
        fetcher = real(kind, dataset, batched, tap.collate, *rest)
    tap.attach_to(fetcher)
    if reporter.in_worker:
        reporter.fetcher = fetcher
    return fetcher


def _is_watched(reporter: Reporter, dataset: Any) -> bool:
    """A dataset may run a loader of its own, and that one is its own business."""
    worker = get_worker_info() if reporter.in_worker else None
    watched = worker.dataset if worker else reporter.roots.get("dataset")
    return dataset is watched and reporter.slot.phase not in (Phase.FETCH, Phase.COLLATE)


def _reads_one_by_one(dataset: Any) -> bool:
    """False if `__getitems__` gets a whole batch. That of a `Subset` only passes it on."""
    while getattr(type(dataset), "__getitems__", None) is getattr(Subset, "__getitems__", 0):
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


class _FetchTap:
    """One fetcher's pass over the data."""

    def __init__(self, reporter: Reporter, dataset: Any, batched: bool, collate: Any) -> None:
        self._reporter, self._slot = reporter, reporter.slot
        self._dataset, self._batched = dataset, batched
        self._recorder = Recorder(reporter, {"dataset": dataset, "collate_fn": collate}, batched)
        self._samples = BatchSamples(reporter, dataset)
        self._overwrites = OverwriteTap(reporter, dataset, collate, batched)
        self._collating = CollateTap(reporter, self._recorder, self._samples, collate, batched)
        self._batch = Batch(self._slot.place)
        self._stream: NotingStream | None = None
        self._one_by_one = True
        self._fetches = 0
        self._next_reading_at = 0.0
        self._slot.note_request(None, ())

    def attach_to(self, fetcher: Any) -> None:
        # With a cycle, a stream's `finally` would not run when torch lets go of the fetcher.
        self._fetcher, self._real_fetch = weakref.proxy(fetcher), type(fetcher).fetch
        fetcher.fetch = self.fetch
        if (iterator := torch_internals.stream_of(fetcher)) is not None:
            self._stream = NotingStream(iterator, self._samples, self._recorder, self._overwrites)
        else:
            self._one_by_one = _reads_one_by_one(self._dataset)
        self._overwrites.attach_to(fetcher, iterator)

    def collate(self, data: Any) -> Any:
        if self._stream:
            self._batch.indices = self._stream.taken()
        self._overwrites.before_collate(data, self._batch)
        is_stream = self._stream is not None
        return self._collating.collate(data, self._batch, is_stream, self._one_by_one)

    def fetch(self, request: Any) -> Any:
        reporter = self._reporter
        request = self._begin(request)
        try:
            with self._reporting(), self._tracing():
                data = self._real_fetch(self._fetcher, request)
            self._recorder.add_batch(data)
            self._overwrites.after_collate(data, self._batch)
        finally:
            self._end()
        self._slot.warmed = True
        reporter.report_cuda(data, self._batch.indices)
        if reporter.in_worker:
            # The queue reports it, once it knows how much shared memory the batch took.
            reporter.made = self._batch
            self._watch_memory()
        else:
            reporter.emit(self._batch)
        return data

    def _begin(self, request: Any) -> Any:
        """Returns the request to pass on."""
        self._slot.fetch = self._fetches
        self._fetches += 1
        batch = self._batch = Batch(self._slot.place)
        self._reporter.sharing.thread.batch = batch
        self._samples.begin_batch()
        if self._stream:
            self._stream.begin_batch()
            torch_internals.set_stream(self._fetcher, self._stream)
        else:
            batch.request, batch.indices = plain_request(request, self._batched)
        self._slot.note_request(batch.request, batch.indices)
        self._recorder.begin(batch)
        self._overwrites.begin_batch(batch)
        return request if self._stream else self._noting(request)

    def _noting(self, request: Any) -> Any:
        if self._batched and self._one_by_one:
            return NotingIndices(request, self._samples)
        if len(self._batch.indices) == 1:
            self._samples.begin_sample(0, self._batch.indices[0])
        else:
            self._samples.trail.begin(None)
        return request

    def _end(self) -> None:
        self._reporter.sharing.thread.batch = None
        if self._stream:
            # Between fetches torchdata asks the real iterator for its state.
            torch_internals.set_stream(self._fetcher, self._stream.real)
        self._recorder.end(self._samples.ids)
        self._samples.end_batch(self._batch, self._stream is not None)

    def _tracing(self) -> contextlib.AbstractContextManager[None]:
        if self._reporter.plan.experiment.trace_errors:
            return self._reporter.hidden_errors.tracing()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        self._samples.trail.begin_item()
        try:
            with self._reporting():
                yield
        finally:
            trail.stop()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        after = Phase.IDLE if self._reporter.in_worker else Phase(self._slot.phase)
        self._slot.enter(Phase.FETCH)
        try:
            yield
        except BaseException as error:
            reads_stream = self._stream is not None and self._slot.phase == Phase.FETCH
            if not (reads_stream and isinstance(error, StopIteration)):
                self._report(error)
            raise
        finally:
            self._slot.enter(after)

    def _report(self, error: BaseException) -> None:
        phase, indices = Phase(self._slot.phase), self._batch.indices
        sample = self._collating.odd_sample
        if phase == Phase.FETCH:
            _, in_hand = self._slot.current()
            indices = in_hand or indices
            if len(indices) > 1:
                indices = self._find_failing(type(error)) or indices
            if len(indices) <= 1:
                sample = self._samples.provenance_of(error)
        self._reporter.report_cuda(None, indices)
        self._reporter.report(
            phase,
            error,
            indices=indices,
            request=self._batch.request,
            odd=self._collating.odd,
            sample=sample,
            in_hooks=self._samples.is_in_hooks,
        )

    def _find_failing(self, kind: type[BaseException]) -> tuple[Any, ...]:
        """`__getitems__` failed for a whole batch, so ask it for each index alone."""
        for index in self._batch.request or ():
            self._slot.ticks += 1
            self._samples.trail.begin(index)
            try:
                self._dataset.__getitems__([index])
            except BaseException as error:
                if type(error) is kind:
                    return (index,)
        return ()

    def _watch_memory(self) -> None:
        began = time.monotonic()
        if self._reporter.plan.settings.worker_memory and began > self._next_reading_at:
            self._reporter.report_memory()
            self._next_reading_at = began + _MEMORY_SHARE * (time.monotonic() - began)
