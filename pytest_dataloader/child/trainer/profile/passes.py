"""Turns the times at which batches arrived into a speed, and into the wait of a training step."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

#: Where a setting had only one pass, that is cut into this many parts to give the spread.
_PARTS = 4
#: A wait is a stall if it takes this many turns of the workers, and this share of its pass.
_STALL_TURNS, _STALL_SHARE = 5, 0.2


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

    def seconds_per_batch(self, epoch_batches: int | None, persistent: bool) -> float:
        """Over a whole epoch. One of unknown length counts as so long that start-up is nothing."""
        gaps, read = self._steady_gaps, len(self.arrivals)
        batches = read if self.is_whole else epoch_batches
        if not batches:
            return statistics.fmean(gaps)
        # What happened only once is not expected again in the part that was not read.
        recurring = sorted(gaps)[:-1] if self.has_lone_stall else gaps
        epoch = self.ended + max(0, batches - read) * statistics.fmean(recurring)
        return (epoch - (self.start_up if persistent else 0.0)) / max(batches, read)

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
