"""Iterates the user's loader as plain torch would, under one setting at a time, and times it.

The loader keeps its own sampler. What that asks for is noted in the trainer, so that the batches
that came late can be read again, sample by sample.
"""

from __future__ import annotations

import contextlib
import heapq
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.trainer import conditions, kept_iterators
from pytest_dataloader.child.trainer.profile.passes import TimedPass, spread, wants_another
from pytest_dataloader.child.trainer.referee import PlainPass
from pytest_dataloader.compat import loader_options, torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.profile import Trial
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Request, Tune

#: A pass may take this many times the time for a setting, to finish an epoch or to read as far as
#: the first pass did.
_OVERTIME = 3
#: A pass lasts for at least this many times the batches that are ordered ahead.
_LEAST_REFILLS = 3
#: This many of the batches that came latest are kept.
_SUSPECTS = 4


class Stopwatch:
    def __init__(self, loader: sources.Loader, plan: Plan, channel: Channel) -> None:
        assert isinstance(plan.program, Tune)
        self._outer, self._inner = loader.outer, loader.inner
        self._plan, self._program, self._channel = plan, plan.program, channel
        self.persistent = bool(self._inner.persistent_workers)
        self.epoch_batches: int | None = None
        with contextlib.suppress(Exception):
            self.epoch_batches = len(self._outer)
        self.batches_read = 0
        #: Every pass reads as far as the first, or a slow sample would count against only some.
        self._first_read: int | None = None
        #: A first pass with one stall uses its overtime, to see whether that comes again.
        self._is_reading_on = False
        self.samples_per_batch = float(self._inner.batch_size or 1)
        #: The longest wait of any pass for each place in the epoch, with its request.
        self._waits: dict[int, tuple[float, Request]] = {}
        self._requests: list[Request] = []
        #: Whether every pass of some setting with workers had a stall.
        self.has_stalls = False
        torch_internals.around_next_index(self._note_request)
        # torch's advice would be about a number that the user did not choose.
        warnings.filterwarnings("ignore", "This DataLoader will create")

    @property
    def suspects(self) -> list[Request]:
        latest = heapq.nlargest(_SUSPECTS, self._waits.values(), key=lambda each: each[0])
        return [request for _, request in latest]

    def _note_request(self, next_index: Callable[[Any], Request], iterator: Any) -> Request:
        request = next_index(iterator)
        # A loader that the dataset uses within itself has its own.
        if torch_internals.dataset_of(iterator) is self._inner.dataset:
            self._requests.append(request)
        return request

    def measure(self, untried: Trial) -> Trial:
        passes: list[TimedPass] = []
        with self._set_to(untried):
            while wants_another(passes, self._program.seconds):
                passes.append(self._time_pass(untried))
        if untried.workers and all(each.has_stall for each in passes):
            self.has_stalls = True
        persistent = self.persistent and bool(untried.workers)
        times = [each.seconds_per_batch(self.epoch_batches, persistent) for each in passes]
        per_batch = statistics.fmean(times)
        hidden = statistics.fmean(each.hidden_by(self._program.step_seconds) for each in passes)
        return replace(
            untried,
            samples_per_second=self.samples_per_batch / per_batch,
            spread=spread(times if len(times) > 1 else passes[0].part_times()),
            wait=max(0.0, per_batch - hidden),
            start_up=statistics.fmean(each.start_up for each in passes) if untried.workers else 0.0,
        )

    @contextlib.contextmanager
    def _set_to(self, trial: Trial) -> Iterator[None]:
        if not trial.workers:
            with loader_options.in_process_for_now(self._inner):
                yield
            return
        # Each pass starts its own workers, so that their start-up is seen.
        cell = replace(
            self._plan.cell, workers=trial.workers, prefetch=trial.prefetch, persistent=False
        )
        conditions.vary(self._inner, replace(self._plan, cell=cell), default_workers=0)
        yield

    def _time_pass(self, trial: Trial) -> TimedPass:
        depth = trial.workers * (trial.prefetch or 0)
        one_pass = PlainPass(self._plan, self._channel, number=0, epoch=0)
        self._requests.clear()
        arrivals: list[float] = []
        began = time.perf_counter()
        iterator = one_pass.start(self._begin_epoch)
        is_whole = False
        while not (is_whole or self._has_read_enough(arrivals, trial.workers, depth)):
            try:
                one_pass.next(iterator)
                arrivals.append(time.perf_counter() - began)
            except StopIteration:
                is_whole = True
        if not arrivals:
            raise UsageError("the loader gave no batch, so there is nothing to time")
        # Workers that are cut short finish their batches first, which an epoch's end does not need.
        ended = time.perf_counter() - began if is_whole else arrivals[-1]
        timed = TimedPass(trial.workers, depth, arrivals, ended, is_whole)
        self._learn_from(timed)
        return timed

    def _begin_epoch(self) -> Any:
        torch_internals.take_live_iterator(self._inner)
        kept_iterators.restart(self._outer, self._inner)
        return iter(self._outer)

    def _has_read_enough(self, arrivals: list[float], workers: int, depth: int) -> bool:
        read, seconds = len(arrivals), self._program.seconds
        if read < _LEAST_REFILLS * max(1, depth) or read % max(1, workers):
            return False
        if read == self.epoch_batches:
            # One more is asked for, so that the end is seen.
            return False
        taken = arrivals[-1] - arrivals[0]
        if taken > _OVERTIME * seconds:
            return True
        if self._first_read:
            return read >= self._first_read
        whole_epoch = taken * (self.epoch_batches or math.inf) / read
        if self._is_reading_on or taken <= seconds or whole_epoch <= _OVERTIME * seconds:
            return False
        so_far = TimedPass(workers, depth, arrivals, arrivals[-1], is_whole=False)
        self._is_reading_on = so_far.has_lone_stall
        return not self._is_reading_on

    def _learn_from(self, timed: TimedPass) -> None:
        if not self._first_read:
            # A stream's length may be unknown, so one more than a whole epoch finds its end again.
            self._first_read = len(timed.arrivals) + timed.is_whole
        self.batches_read = max(self.batches_read, len(timed.arrivals))
        if timed.is_whole:
            self.epoch_batches = len(timed.arrivals)
        if not (sources.is_indexed(self._inner.dataset) and self._requests):
            return
        if self._inner.batch_sampler is not None:
            self.samples_per_batch = statistics.fmean(map(len, self._requests))
        # The first batch is late in every pass, since it waits for the workers to start.
        for place, (wait, request) in enumerate(zip(timed.gaps, self._requests, strict=False)):
            if place and wait > self._waits.get(place, (0.0,))[0]:
                self._waits[place] = wait, request
