"""Repeats and gaps in a stream whose samples the user names with `sample_id`.

Ids need no guess at which fields identify a sample, and are small enough to keep for a whole
epoch. So the counts are exact, however noisy the samples are.
"""

from __future__ import annotations

import itertools
from collections import Counter

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.fixes import sharding
from pytest_dataloader.checks.streams.runs import Runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count

#: A finding lists no more ids than this, and counts the rest.
_MOST_LISTED = 1000


def _counts(trace: Trace) -> Counter[str]:
    return Counter(name for event in trace.ids for name in event.ids)


def _has_ended(trace: Trace) -> bool:
    ended = {event.place.worker for event in trace.ids if event.ended}
    return len(ended) == max(1, trace.loader.workers)


def repeats_and_gaps(runs: Runs) -> Finding | None:
    have, first = _counts(runs.real), runs.whole_epoch()
    want = _counts(first)
    ended = _has_ended(runs.real)
    if not (ended and _has_ended(first)):
        runs.caveats.append("the stream was not compared to its end, so gaps would be missed")
    elif have == want:
        return None
    again = _counts(runs.whole_epoch(shaken=True))
    if _has_ended(first) and want == again:
        if not have.keys() <= want.keys():
            runs.caveats.append("workers give other ids than main, so gaps would be missed")
            return _repeats(runs, have, want, again)
        return _finding(runs, have, want, have - want, want - have if ended else Counter())
    if _has_ended(first):
        runs.caveats.append("the ids differ between runs with no workers, so gaps would be missed")
    elif ended:
        # Main is still going, long after the workers have ended.
        lost = (want & again) - have
        return _repeats(runs, have, want, again) or _finding(runs, have, want, Counter(), lost)
    return _repeats(runs, have, want, again)


def _repeats(runs: Runs, have: Counter[str], *alone: Counter[str]) -> Finding | None:
    """Without a whole epoch to count against, a repeat is a fault only if main makes none."""
    if any(len(each) < each.total() for each in alone):
        return None
    once = Counter(have.keys())
    return _finding(runs, have, once, have - once, Counter())


def _finding(
    runs: Runs, have: Counter[str], want: Counter[str], extra: Counter[str], lost: Counter[str]
) -> Finding | None:
    if not (extra or lost):
        return None
    code, sentence = "duplicate-samples", f"the workers repeat {count(len(extra), 'sample')}"
    if not extra:
        code = "missing-samples"
        sentence = f"{count(lost.total(), 'sample')} of the stream never arrived"
    elif lost:
        sentence += f", and {lost.total():,} never arrived"
    ids = list(itertools.islice(extra or lost, _MOST_LISTED))
    rows = [
        f"id {name}: {count(have[name], 'time')}, not {want[name]}"
        for name in ids[: evidence.EXAMPLES]
    ]
    shared_files = list(runs.real.shared_offsets)
    return text.finding(
        code,
        runs.real,
        sentence,
        text.block(*rows),
        *sharding.for_stream(shared_files),
        culprits=shared_files or ["dataset.__iter__"],
        ids=ids,
        _field="sample_id(sample)",
    )
