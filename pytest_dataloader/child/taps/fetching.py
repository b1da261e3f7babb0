"""Watches each fetch, in whichever process loads. The dataset itself is never wrapped.

torch makes a fetcher for each pass of each process, and `install` hooks that. The index is written
to the process's slot before each read, so that a crash or a hang leaves it behind. An error is
reported whole before torch flattens it, and is then raised on unchanged.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Subset, get_worker_info

from pytest_dataloader.child.taps import provenance
from pytest_dataloader.child.taps.batch_samples import BatchSamples
from pytest_dataloader.child.taps.collating import CollateTap
from pytest_dataloader.child.taps.growth import GrowthMeter
from pytest_dataloader.child.taps.overwrites import OverwriteTap
from pytest_dataloader.child.taps.recorder import Recorder
from pytest_dataloader.child.taps.reporter import Reporter, current_reporter
from pytest_dataloader.compat import patches, torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.objects.records import KeyMaker, plain_request, read_sample, restored
from pytest_dataloader.protocol.programs import can_replay
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.usage import Batch

#: Measuring a worker's memory may take at most one part in this many of its time.
_MEMORY_SHARE = 10


@changes.tap(
    "The index is noted before each read, so that a crash leaves it behind.",
    test="dataset_with_a_loader_of_its_own",
)
def install() -> None:
    torch_internals.around_create_fetcher(_create_fetcher)


def _create_fetcher(
    real: Callable[..., Any],
    /,
    kind: Any,
    dataset: Any,
    auto_collation: bool,
    collate_fn: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    reporter = current_reporter()
    if not _is_watched(reporter, dataset):
        return real(kind, dataset, auto_collation, collate_fn, *args, **kwargs)
    if reporter.in_worker:
        # torch has just installed its own handlers for crashes.
        reporter.catch_crashes()
        if "collate_fn" in reporter.roots:
            # This is a persistent worker, and it makes a new fetcher for each epoch.
            reporter.slot.epoch += 1
        reporter.roots = {"dataset": dataset, "collate_fn": collate_fn}
    reporter.slot.fetch = 0
    reporter.note_memory_baseline()
    tap = _FetchTap(reporter, dataset, auto_collation, collate_fn)
    collate = functools.partial(patches.call, tap.collate, collate_fn)
    # Making the fetcher of a stream calls the dataset's `__iter__`.
    fetcher = tap.start(lambda: real(kind, dataset, auto_collation, collate, *args, **kwargs))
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
        self._collating = CollateTap(reporter, self._recorder, self._samples, batched)
        self._batch = Batch(self._slot.place)
        self._stream: NotingStream | None = None
        self._one_by_one = True
        self._fetches = 0
        self._next_reading_at = 0.0
        self._growth = GrowthMeter(reporter)
        # Making a key pickles the index, which may run code that a watched job would not.
        self._describe = plain_request if reporter.plan.only_watches else KeyMaker().request_of
        self._slot.note_request(None, ())

    def attach_to(self, fetcher: Any) -> None:
        # With a cycle, a stream's `finally` would not run when torch lets go of the fetcher.
        self._fetcher = weakref.proxy(fetcher)
        real_fetch = functools.partial(type(fetcher).fetch, self._fetcher)
        fetcher.fetch = functools.partial(patches.call, self._fetch, real_fetch)
        if (iterator := torch_internals.stream_of(fetcher)) is not None:
            self._recorder.stream = iterator
            self._stream = NotingStream(iterator, self._samples, self._recorder, self._overwrites)
        else:
            self._one_by_one = _reads_one_by_one(self._dataset)
        self._overwrites.attach_to(fetcher, iterator)

    def collate(self, real: Callable[[Any], Any], data: Any) -> Any:
        if self._stream:
            self._batch.indices = self._stream.taken()
        self._overwrites.before_collate(data, self._batch)
        is_stream = self._stream is not None
        return self._collating.collate(real, data, self._batch, is_stream, self._one_by_one)

    def _fetch(self, real: Callable[[Any], Any], possibly_batched_index: Any) -> Any:
        reporter = self._reporter
        try:
            request = self._begin(possibly_batched_index)
            data = self._reporting(lambda: self._tracing(real, request))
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
            self._growth.note_fetches(self._fetches)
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
            described, batch.indices = self._describe(request, self._batched)
            batch.request = described if can_replay(described) else None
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
            self._samples.origin.begin(None)
        return request

    def _end(self) -> None:
        self._reporter.sharing.thread.batch = None
        if self._stream:
            # Between fetches torchdata asks the real iterator for its state.
            torch_internals.set_stream(self._fetcher, self._stream.real)
        self._recorder.end(self._samples.ids)
        provenance.stop()

    def _tracing(self, fetch: Callable[[Any], Any], request: Any) -> Any:
        if not self._reporter.plan.experiment.trace_errors:
            return fetch(request)
        hidden_errors, stream = self._reporter.hidden_errors, self._stream
        try:
            with hidden_errors.tracing(self._samples.origin, stream is not None):
                return fetch(request)
        finally:
            hidden_errors.report_fetch(len(stream.taken() if stream else self._batch.indices))

    def start(self, create: Callable[[], Any]) -> Any:
        self._samples.origin.begin_item()
        try:
            return self._reporting(create)
        finally:
            provenance.stop()

    def _reporting(self, work: Callable[[], Any]) -> Any:
        # `contextmanager` would assign to the error, which a frozen dataclass refuses.
        after = Phase.IDLE if self._reporter.in_worker else Phase(self._slot.phase)
        self._slot.enter(Phase.FETCH)
        self._reporter.is_passing_error_on = False
        try:
            return work()
        except BaseException as error:
            reads_stream = self._stream is not None and self._slot.phase == Phase.FETCH
            is_its_end = reads_stream and isinstance(error, StopIteration)
            if not (is_its_end or self._reporter.is_passing_error_on):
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
            # A watched job may catch the error and go on, so nothing is read again.
            if len(indices) > 1 and not self._reporter.plan.only_watches:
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
            self._samples.origin.begin(index)
            try:
                read_sample(self._dataset, restored(index))
            except BaseException as error:
                if type(error) is kind:
                    return (index,)
        return ()

    def _watch_memory(self) -> None:
        began = time.monotonic()
        if self._reporter.plan.settings.worker_memory and began > self._next_reading_at:
            self._reporter.report_memory()
            self._next_reading_at = began + _MEMORY_SHARE * (time.monotonic() - began)


# What torch's fetcher iterates during a watched fetch. Each notes the sample about to be read.


class NotingIndices:
    """A batch's indices. A sampler may give them as a generator, so each is drawn when needed."""

    def __init__(self, indices: Any, samples: BatchSamples) -> None:
        self._indices, self._samples = indices, samples

    def __iter__(self) -> Iterator[Any]:
        for position, index in enumerate(self._indices):
            patches.attempt(self._samples.begin_sample, position, index)
            yield index


class NotingStream:
    """A stream's iterator. A sample's index is its position in this process's share."""

    def __init__(
        self,
        real: Iterator[Any],
        samples: BatchSamples,
        recorder: Recorder,
        overwrites: OverwriteTap,
    ) -> None:
        self.real, self._samples, self._recorder = real, samples, recorder
        self._overwrites = overwrites
        self._position = self._batch_start = 0

    def begin_batch(self) -> None:
        self._batch_start = self._position

    def taken(self) -> tuple[int, ...]:
        """The positions of this batch's samples."""
        return tuple(range(self._batch_start, self._position))

    def __iter__(self) -> NotingStream:
        return self

    def __next__(self) -> Any:
        return patches.call(self._note_item, next, self.real)

    def _note_item(self, real: Callable[[Any], Any], stream: Any) -> Any:
        self._samples.begin_item(self._position)
        try:
            sample = real(stream)
        except StopIteration:
            self._recorder.stream_ended()
            raise
        self._position += 1
        self._recorder.add_streamed(sample)
        self._samples.add_item(sample)
        self._overwrites.add(sample)
        return sample
