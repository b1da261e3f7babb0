"""Iterates the user's loader as plain torch would, under one setting at a time, and times it.

The loader keeps its own sampler. What that asks for is noted in the trainer, so that the batches
that came late can be read again, sample by sample.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.child.trainer import cell_loader, conditions
from pytest_dataloader.child.trainer.referee import PlainPass
from pytest_dataloader.compat import loader_hooks, torch_internals
from pytest_dataloader.features.profile.messages import Tune
from pytest_dataloader.features.profile.result import Trial
from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Request

#: A pass may take this many times the time for a setting, to finish an epoch or to read as far as
#: the first pass did.
_OVERTIME = 3
#: A pass lasts for at least this many times the batches that are ordered ahead.
_LEAST_REFILLS = 3
#: This many of the batches that came latest are kept.
_SUSPECTS = 4
#: Where a setting had only one pass, that is cut into this many parts to give the spread.
_PARTS = 4
#: A wait is a stall if it takes this many turns of the workers, and this share of its pass.
_STALL_TURNS, _STALL_SHARE = 5, 0.2


@changes.tap(
    "The sampler's requests are noted, so that a slow batch can be read again.",
    test="test_a_slow_sample_is_named_by_its_record_and_its_file",
)
class Stopwatch:
    def __init__(self, loader: sources.Loader, plan: Plan, channel: Channel) -> None:
        assert isinstance(plan.program, Tune)
        self._outer, self._inner = loader.outer, loader.inner
        self._plan, self._program, self._channel = plan, plan.program, channel
        #: Whether a later epoch was seen to use the first one's workers.
        self.persistent = False
        self._asks_to_persist = bool(self._inner.persistent_workers)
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
        with self._set_to(untried):
            passes = self._time_epochs(untried)
        if untried.workers and all(each.has_stall for each in passes):
            self.has_stalls = True
        times = [each.seconds_per_batch(self.epoch_batches) for each in passes]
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
            with loader_hooks.in_process_for_now(self._inner):
                yield
            return
        cell = replace(
            self._plan.cell,
            workers=trial.workers,
            prefetch=trial.prefetch,
            persistent=self._asks_to_persist,
        )
        conditions.vary(self._inner, replace(self._plan, cell=cell), default_workers=0)
        yield

    def _time_epochs(self, trial: Trial) -> list[TimedPass]:
        """The passes that stand for training's epochs, of which nearly all are later ones."""
        others = set(multiprocessing.active_children())
        PlainPass(self._plan, self._channel, number=0, epoch=0).start(self._drop_old_workers)
        passes = [self._time_pass(trial)]
        # Workers that outlive a pass may serve the next, whatever `persistent_workers` says.
        left = set(multiprocessing.active_children()) - others if trial.workers else set()
        if left:
            passes.append(self._time_pass(trial, may_go_on=True))
            self.persistent = any(worker.is_alive() for worker in left)
        while wants_another(passes, self._program.seconds):
            passes.append(self._time_pass(trial, may_go_on=bool(left)))
        return passes[1:] if left else passes

    def _drop_old_workers(self) -> None:
        """Those of the setting before, which the loader or its wrapper may have kept."""
        torch_internals.take_live_iterator(self._inner)
        self._requests.clear()
        cell_loader.restart_kept_iterators(self._outer, self._inner)

    def _time_pass(self, trial: Trial, may_go_on: bool = False) -> TimedPass:
        """With `may_go_on`, its first batches may have been asked for in the pass before."""
        depth = trial.workers * (trial.prefetch or 0)
        one_pass = PlainPass(self._plan, self._channel, number=0, epoch=0)
        arrivals: list[float] = []
        began = time.perf_counter()
        iterator = one_pass.start(lambda: iter(self._outer))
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
        if not may_go_on:
            self._learn_from(timed)
        self._requests.clear()
        return timed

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


# Turns the times at which batches arrived into a speed, and into the wait of a training step.


@dataclass(frozen=True)
class TimedPass:
    workers: int
    #: The batches that are ordered ahead: workers x prefetch.
    depth: int
    #: From the call of `iter()`, to each batch and to the end of the workers.
    arrivals: list[float]
    ended: float
    is_whole: bool

    @property
    def gaps(self) -> list[float]:
        """The wait for each batch."""
        return [later - earlier for earlier, later in itertools.pairwise([0.0, *self.arrivals])]

    @property
    def _early(self) -> int:
        """Workers make their first batches while others start, so those show no steady speed."""
        return min(max(1, self.depth), len(self.arrivals) // 2)

    @property
    def _steady_gaps(self) -> list[float]:
        return self.gaps[self._early :]

    @property
    def start_up(self) -> float:
        """The time outside the batches' own: before the first is begun, and after the last."""
        # The workers take turns, so one of them needs this long for a batch.
        one_batch = max(1, self.workers) * statistics.fmean(self._steady_gaps)
        return max(0.0, self.arrivals[0] - one_batch) + self.ended - self.arrivals[-1]

    @property
    def has_stall(self) -> bool:
        """Whether one batch held up the loop, and so all the workers, for long."""
        *others, longest = sorted(self._steady_gaps)
        turn = max(1, self.workers) * statistics.fmean(others or [longest])
        return longest > max(_STALL_TURNS * turn, _STALL_SHARE * self.ended)

    @property
    def has_lone_stall(self) -> bool:
        """Whether there was a stall, and no second wait of even half its length."""
        longest, *others = sorted(self._steady_gaps, reverse=True)
        return self.has_stall and others[0] < longest / 2

    def seconds_per_batch(self, epoch_batches: int | None) -> float:
        """Over a whole epoch. One of unknown length counts as so long that start-up is nothing."""
        gaps, read = self._steady_gaps, len(self.arrivals)
        batches = read if self.is_whole else epoch_batches
        if not batches:
            return statistics.fmean(gaps)
        # What happened only once is not expected again in the part that was not read.
        recurring = sorted(gaps)[:-1] if self.has_lone_stall else gaps
        epoch = self.ended + max(0, batches - read) * statistics.fmean(recurring)
        return epoch / max(batches, read)

    def hidden_by(self, step: float) -> float:
        """The time of each batch that passes during a step, so that the loop does not wait it."""
        gaps = self._steady_gaps
        return statistics.fmean(gaps) - mean_wait(gaps, self.depth, step)

    def part_times(self) -> list[float]:
        """The time of a batch in each part. A part holds whole turns of the workers."""
        gaps, turn = self._steady_gaps, max(1, self.workers)
        size = turn * max(1, len(gaps) // (_PARTS * turn))
        starts = range(0, len(gaps) - size + 1, size)
        return [statistics.fmean(gaps[start : start + size]) for start in starts]


def wants_another(passes: Sequence[TimedPass], seconds: float) -> bool:
    """Whether one more pass would bring the time for a setting nearer to `seconds`."""
    if not passes:
        return True
    spent = sum(each.ended for each in passes)
    return spent + passes[-1].ended / 2 < seconds


def mean_wait(gaps: Sequence[float], depth: int, step: float) -> float:
    """Plays a training loop whose batches take `gaps` to make, with `depth` ordered ahead."""
    taken: list[float] = []
    ready = step_ends = waited = 0.0
    for number, gap in enumerate(gaps):
        if not depth:
            ordered = step_ends
        elif number >= depth:
            ordered = taken[number - depth]
        else:
            ordered = 0.0
        ready = max(ready, ordered) + gap
        waited += max(0.0, ready - step_ends)
        taken.append(max(ready, step_ends))
        step_ends = taken[-1] + step
    return waited / len(gaps)


def spread(times: Sequence[float]) -> float | None:
    return statistics.stdev(times) / statistics.fmean(times) if len(times) > 1 else None
