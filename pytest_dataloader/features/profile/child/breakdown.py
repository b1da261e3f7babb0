"""Does a worker's work in the trainer, part by part, to learn where its time goes.

It comes after every pass with workers, since they would inherit whatever it opens or caches.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import pickle
import resource
import statistics
import time
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import psutil
import torch

from pytest_dataloader.compat import opened_files, torch_internals
from pytest_dataloader.features.profile.child import line_sampler
from pytest_dataloader.features.profile.messages import Breakdown
from pytest_dataloader.features.profile.result import SlowSample
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects import records, structure
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.objects.records import plain_request
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.programs import Request
from pytest_dataloader.protocol.progress import Phase

_LEAST_BATCHES = 3
#: This many of the slowest batches are read again, and this many of their samples are listed.
_REREAD, _LISTED = 2, 5
#: A sample is slow if it takes this many times as long as the typical one, and at least this long.
_SLOW, _SLOW_SECONDS = 5, 0.005
#: Another thread counts as busy if it uses this share of the processor time that the first does.
_BUSY = 0.1


@changes.experiment(
    "A slow sample is read again, and the files that it opens are noted.",
    test="test_a_slow_sample_is_named_by_its_record_and_its_file",
)
class Timekeeper:
    def __init__(self, loader: Any, channel: Channel) -> None:
        self._loader, self._dataset, self._channel = loader, loader.dataset, channel
        self._is_indexed = sources.is_indexed(self._dataset)
        self._is_batched = loader.batch_sampler is not None
        self._sums = Breakdown()
        #: The seconds of each fetch, with its request; for a stream, of each item, with its place.
        self._fetches: list[tuple[float, Request]] = []
        self._others_computing = 0.0

    def run(self, seconds: float, suspects: list[Request], caveats: list[str]) -> Breakdown:
        self._become_worker()
        batches = self._batches()
        # The first batch pays for imports and lazy set-up, which an epoch pays only once.
        next(batches, None)
        first, self._sums, self._others_computing = self._sums, Breakdown(), 0.0
        del self._fetches[:1]
        before = _thread_times()
        with line_sampler.sampling(self._channel.folder, caveats) as lines:
            ends = time.perf_counter() + seconds
            for _ in batches:
                if self._sums.batches >= _LEAST_BATCHES and time.perf_counter() > ends:
                    break
        sums = self._sums if self._sums.batches else first
        sums.lines = lines
        sums.threads = self._busy_threads(before)
        sums.bare_copy = _bare_copy(sums.batch_bytes)
        self._find_slow_samples(sums, suspects)
        return sums

    def _tick(self) -> None:
        """Tells the controller that there is progress."""
        self._channel.slot(TRAINER).enter(Phase.LOOP)

    def _become_worker(self) -> None:
        torch.set_num_threads(1)
        torch_internals.pretend_to_be_worker(
            id=0, num_workers=1, seed=torch.initial_seed(), dataset=self._dataset
        )
        if self._loader.worker_init_fn:
            self._loader.worker_init_fn(0)

    @contextlib.contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        setattr(self._sums, part, getattr(self._sums, part) + time.perf_counter() - began)

    def _batches(self) -> Iterator[None]:
        """Makes one batch at each step, as torch's fetchers and its queue do."""
        requests = iter(self._loader.batch_sampler if self._is_batched else self._loader.sampler)
        stream = None if self._is_indexed else self._timed_items()
        while True:
            with self._timing("sampler"):
                taken = list(itertools.islice(requests, 1))
            others_before = time.process_time() - time.thread_time()
            samples = self._timed_fetch(taken[0], stream) if taken else []
            if not samples:
                return
            moved_before = self._sums.collate + self._sums.transfer
            with self._timing("collate"):
                batch = self._loader.collate_fn(samples if self._is_batched else samples[0])
            self._others_computing += time.process_time() - time.thread_time() - others_before
            size = structure.nbytes(batch)
            with self._timing("transfer"):
                pickle.loads(ForkingPickler.dumps(batch))
                del batch
            self._note_move(size, self._sums.collate + self._sums.transfer - moved_before)
            self._sums.batches += 1
            self._tick()
            yield

    def _note_move(self, size: int, seconds: float) -> None:
        sums = self._sums
        is_quicker = size == sums.batch_bytes and seconds < sums.quickest_move
        if size > sums.batch_bytes or is_quicker or not sums.batches:
            sums.batch_bytes, sums.quickest_move = size, seconds

    def _timed_fetch(self, request: Request, stream: Iterator[Any] | None) -> Any:
        began, computed, slept = time.perf_counter(), time.thread_time(), _sleeps()
        if stream:
            samples = list(itertools.islice(stream, len(request) if self._is_batched else 1))
        else:
            samples = records.read_samples(self._dataset, request, self._is_batched)
            self._fetches.append((time.perf_counter() - began, request))
        self._sums.fetch += time.perf_counter() - began
        self._sums.computing += time.thread_time() - computed
        self._sums.sleeps += _sleeps() - slept
        return samples

    def _timed_items(self) -> Iterator[Any]:
        began = time.perf_counter()
        for place, item in enumerate(self._dataset):
            self._fetches.append((time.perf_counter() - began, place))
            yield item
            began = time.perf_counter()

    def _busy_threads(self, before: dict[int, float]) -> int:
        used = [seconds - before.get(thread, 0.0) for thread, seconds in _thread_times().items()]
        # The thread that hands descriptors over works only in the transfer, and does not count.
        if self._others_computing < _BUSY * max(used):
            return 1
        return sum(seconds > _BUSY * max(used) for seconds in used) or 1

    def _find_slow_samples(self, sums: Breakdown, suspects: list[Request]) -> None:
        if self._is_indexed:
            slowest = heapq.nlargest(_REREAD, self._fetches, key=lambda each: each[0])
            samples = self._reread([*suspects, *(request for _, request in slowest)])
        else:
            samples = [
                SlowSample(f"item {place} of the stream", seconds)
                for seconds, place in self._fetches
            ]
        if not samples:
            return
        sums.typical_sample = statistics.median(each.seconds for each in samples)
        least = max(_SLOW * sums.typical_sample, _SLOW_SECONDS)
        slowest_first = heapq.nlargest(_LISTED, samples, key=lambda each: each.seconds)
        sums.slow_samples = [each for each in slowest_first if each.seconds > least]

    def _reread(self, requests: list[Request]) -> list[SlowSample]:
        opened: list[str] = []

        def note_open(path: str, flags: int) -> None:
            if origin_of(path) == "user":
                opened.append(os.path.relpath(path))

        opened_files.listen(type(self), note_open)
        indices: dict[str, Any] = {}
        for request in requests:
            for index in request if self._is_batched else [request]:
                _, (shown,) = plain_request(index, batched=False)
                indices[repr(shown)] = index
        samples = []
        for shown_index, index in indices.items():
            opened.clear()
            # A pause of the machine seldom strikes the same sample twice.
            seconds = self._time_one(index)
            if seconds > _SLOW_SECONDS:
                seconds = min(seconds, self._time_one(index))
            name = records.record_of(self._dataset, index) or f"dataset[{shown_index}]"
            samples.append(SlowSample(name, seconds, tuple(dict.fromkeys(opened))))
        opened_files.stop(type(self))
        return samples

    def _time_one(self, index: Any) -> float:
        began = time.perf_counter()
        records.read_sample(self._dataset, index, self._is_batched)
        self._tick()
        return time.perf_counter() - began


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _thread_times() -> dict[int, float]:
    return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}


def _bare_copy(size: int) -> float:
    source = torch.ones(size, dtype=torch.uint8)
    began = time.perf_counter()
    source.share_memory_()
    del source
    return time.perf_counter() - began
