"""Watches each fetch, in whichever process loads. The dataset itself is never wrapped."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Subset, get_worker_info

from pytest_dataloader.child.taps import odd_sample
from pytest_dataloader.child.taps.recorder import Recorder
from pytest_dataloader.child.taps.reporter import Reporter, current_reporter
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects import structure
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
    info = get_worker_info() if reporter.in_worker else None
    watched = info.dataset if info else reporter.roots.get("dataset")
    # A dataset may run a loader of its own.
    if dataset is not watched or reporter.slot.phase in (Phase.FETCH, Phase.COLLATE):
        return real(kind, dataset, batched, collate, *rest)
    if reporter.in_worker:
        reporter.catch_crashes()
        # Persistent workers make a new fetcher for each epoch.
        reporter.slot.epoch += "collate_fn" in reporter.roots
        reporter.roots = {"dataset": dataset, "collate_fn": collate}
    reporter.slot.fetch = 0
    reporter.note_memory_baseline()
    watch = _Watch(reporter, dataset, batched, collate)
    with watch.reporting():
        return watch.adopt(real(kind, dataset, batched, watch.collate, *rest))


def _reads_one_by_one(dataset: Any) -> bool:
    while getattr(type(dataset), "__getitems__", None) is getattr(Subset, "__getitems__", 0):
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


class _Noting(list[Any]):
    """A batch's indices, which notes each one as torch takes it."""

    def __init__(self, indices: Any, note: Callable[[int, Any], None]) -> None:
        super().__init__(indices)
        self._note = note

    def __iter__(self) -> Iterator[Any]:
        for position, index in enumerate(super().__iter__()):
            self._note(position, index)
            yield index


class _Watch:
    """One fetcher's pass over the data."""

    def __init__(self, reporter: Reporter, dataset: Any, batched: bool, collate: Any) -> None:
        self._reporter, self._slot = reporter, reporter.slot
        self._dataset, self._batched, self._collate = dataset, batched, collate
        self._recorder = Recorder(reporter, {"dataset": dataset, "collate_fn": collate}, batched)
        self._batch = Batch(self._slot.place)
        self._known_good: odd_sample.Outline | None = None
        self._odd: str | None = None
        self._stream: Any = None
        self._streamed = self._fetches = 0
        self._one_by_one = True
        self._measure_after = 0.0
        self._slot.note_request(None, ())

    def adopt(self, fetcher: Any) -> Any:
        self._real_fetch, fetcher.fetch = fetcher.fetch, self.fetch
        self._fetcher, self._stream = fetcher, torch_internals.stream_of(fetcher)
        self._one_by_one = self._stream is not None or _reads_one_by_one(self._dataset)
        return fetcher

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Reports an error whole, before torch flattens it."""
        outer = self._slot.phase if not self._reporter.in_worker else Phase.IDLE
        self._slot.enter(Phase.FETCH)
        try:
            yield
        except BaseException as error:
            ended = self._stream is not None and self._slot.phase == Phase.FETCH
            if not (ended and isinstance(error, StopIteration)):
                self._report(error)
            raise
        finally:
            self._slot.enter(Phase(outer))

    def _report(self, error: BaseException) -> None:
        phase, indices = Phase(self._slot.phase), self._batch.indices
        if phase == Phase.FETCH:
            indices = self._slot.current()[1] or indices
            if len(indices) > 1:
                indices = self._find_failing(type(error)) or indices
        self._reporter.report_cuda(None, indices)
        self._reporter.report(
            phase, error, indices=indices, request=self._batch.request, odd=self._odd
        )

    def _find_failing(self, kind: type[BaseException]) -> tuple[Any, ...]:
        """`__getitems__` failed for a whole batch, so ask it for each index alone."""
        for index in self._batch.request or ():
            try:
                self._slot.ticks += 1
                self._dataset.__getitems__([index])
            except BaseException as error:
                if type(error) is kind:
                    return (index,)
        return ()

    def _note(self, position: int, index: Any) -> None:
        slot = self._slot
        slot.position = position
        slot.has_index = type(index) is int and abs(index) < 2**63
        if slot.has_index:
            slot.index = index
        slot.warmed |= position > 0
        slot.ticks += 1

    def __iter__(self) -> _Watch:
        return self

    def __next__(self) -> Any:
        """Stands in for a stream's iterator during a fetch. An index is a position in it."""
        self._note(self._streamed, self._streamed)
        try:
            sample = next(self._stream)
        except StopIteration:
            self._recorder.stream_ended()
            raise
        self._batch.indices += (self._streamed,)
        self._streamed += 1
        self._recorder.add_streamed(sample)
        return sample

    def fetch(self, request: Any) -> Any:
        reporter, slot = self._reporter, self._slot
        slot.fetch, self._fetches = self._fetches, self._fetches + 1
        batch = self._batch = reporter.sharing.thread.batch = Batch(slot.place)
        if self._stream is None:
            batch.request, batch.indices = plain_request(request, self._batched)
            if self._batched and self._one_by_one:
                request = _Noting(request, self._note)
        else:
            torch_internals.set_stream(self._fetcher, self)
        slot.note_request(batch.request, batch.indices)
        self._recorder.begin(batch)
        try:
            with self.reporting():
                data = self._real_fetch(request)
            self._recorder.add_batch(data)
        finally:
            reporter.sharing.thread.batch = None
            if self._stream is not None:
                torch_internals.set_stream(self._fetcher, self._stream)
            self._recorder.end()
        slot.warmed = True
        reporter.report_cuda(data, batch.indices)
        if reporter.in_worker:
            reporter.made = batch
            self._watch_memory()
        else:
            reporter.emit(batch)
        return data

    def _watch_memory(self) -> None:
        if self._reporter.plan.settings.worker_memory and time.monotonic() > self._measure_after:
            began = time.monotonic()
            self._reporter.report_memory()
            self._measure_after = began + _MEMORY_SHARE * (time.monotonic() - began)

    def collate(self, data: Any) -> Any:
        batch = self._batch
        self._slot.enter(Phase.COLLATE)
        samples = data if self._batched else [data]
        listed = type(samples) is list
        batch.samples = len(batch.indices)
        if not self._one_by_one and listed:
            batch.returned = len(samples)
        listed = listed and len(samples) == len(batch.indices) > 0
        if self._stream is None:
            self._recorder.add_indexed(samples if listed else [data], whole=not listed)
        if listed and self._reporter.in_worker and self._reporter.plan.shm_limit:
            self._weigh(samples)
        try:
            collated = self._collate(data)
        except Exception:
            if listed and self._batched and not self._reporter.sharing.overflowed:
                self._blame(samples)
            raise
        if listed and samples and self._known_good is None:
            self._known_good = odd_sample.outline(samples[0])
        return collated

    def _weigh(self, samples: list[Any]) -> None:
        """Works out the batch's size beforehand, in case collating it overflows /dev/shm."""
        sizes = [structure.nbytes(sample) for sample in samples]
        position = sizes.index(max(sizes))
        self._batch.largest = (position, sizes[position], statistics.median_low(sizes))
        many = len(samples)
        self._batch.tensors = tuple(
            each._replace(
                shape=(many, *each.shape), bytes=many * each.bytes, storage_bytes=many * each.bytes
            )
            for each in structure.tensors_among(structure.leaves(samples[position], "batch"))
        )

    def _blame(self, samples: list[Any]) -> None:
        self._reporter.sharing.thread.batch = None  # the trials are no part of it
        with contextlib.suppress(Exception):
            if found := odd_sample.find_odd(samples, self._collate, self._known_good):
                position, difference = found
                if position is None:
                    self._odd = f"The samples differ from each other: {difference}."
                else:
                    index = self._batch.indices[position]
                    name = f"dataset[{index!r}]" if self._stream is None else f"Item {index}"
                    self._odd = f"{name} differs from the rest: {difference}."
