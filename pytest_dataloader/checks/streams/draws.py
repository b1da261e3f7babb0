"""Random draws of a stream that repeat between workers, or between epochs."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from pytest_dataloader.checks import evidence as ev
from pytest_dataloader.checks import randomness
from pytest_dataloader.checks.streams.identity import mostly_distinct, overlap, stays_near, values
from pytest_dataloader.checks.streams.runs import FEWEST, Runs, has_ended
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import Fingerprints

#: Telling generators apart takes extra runs for each, so it is done for no more than this many.
_MOST_TOLD_APART = 6


def between_workers(runs: Runs) -> Finding | None:
    generators = [
        path
        for path, copies in ev.histories(runs.real, 0).items()
        if any(
            one.get(1) == other.get(1) != one.get(2) == other.get(2) and 2 in one
            for one, other in itertools.combinations(copies.values(), 2)
        )
    ]
    if not generators or not (field := _drawn_field(runs, generators)):
        return None
    if 1 < len(generators) <= _MOST_TOLD_APART:
        generators = _without_shuffles(runs, generators, field) or generators
    evidence = f"It is in the same state in each worker after every batch, and it decides {field}."
    return randomness.duplicated(runs.real, generators, field, evidence)


def _without_shuffles(runs: Runs, generators: list[str], field: str) -> list[str]:
    """One that shuffles is rightly alike in all workers. Seeding it apart would spoil the split."""
    kept = []
    stays_close = {}
    for path in generators:
        shaken = ev.samples(runs.again(replace(runs.same, disturb=(path,))))
        if _is_reordered(runs.expected, shaken):
            continue
        kept.append(path)
        if field in ev.differences(runs.expected, shaken):
            stays_close[path] = stays_near(list(zip(runs.expected, shaken, strict=False)), field)
    if any(stays_close.values()):
        # Where every field is noisy, a shuffle shows only in how far it moves the values.
        return [path for path in kept if stays_close.get(path, True)]
    return kept


def _is_reordered(one: list[Fingerprints], other: list[Fingerprints]) -> bool:
    """Whether some field has the same values in other places."""
    for field, places in ev.differences(one, other).items():
        before, after = (values([run[n] for n in places], field) for run in (one, other))
        if mostly_distinct(before) and overlap(before, after) >= 0.5:
            return True
    return False


def _drawn_field(runs: Runs, generators: list[str]) -> str | None:
    """A field whose content, and not just whose order, these generators decide."""
    events = runs.again(replace(runs.same, disturb=tuple(generators)))
    noise = ev.differences(ev.with_batches(runs.first), ev.with_batches(runs.again(runs.same)))
    shaken = ev.samples(events)
    changed = {f: n for f, n in ev.differences(runs.expected, shaken).items() if f not in noise}
    if not changed:
        collated = ev.differences(ev.with_batches(runs.first), ev.with_batches(events))
        return next((f for f, n in collated.items() if f not in noise and len(n) >= FEWEST), None)
    pairs = list(zip(runs.expected, shaken, strict=False))
    varying = [field for field in runs.expected[0] if len(set(values(runs.expected, field))) > 1]
    keeps_order = any(field not in changed and field not in noise for field in varying)
    heads = [sample for share in runs.shares for sample in share[:FEWEST]]
    for field in ev.often(changed):
        ours = values(runs.expected, field)
        # Workers that take turns at one shared stream give main's own samples.
        by_turns = overlap(values(heads, field), ours) > 0.9 and not runs.twins
        is_content = has_ended(runs.first) or keeps_order or stays_near(pairs, field) or runs.twins
        since = changed[field][0]
        is_new = overlap(ours[since:], values(shaken[since:], field)) < 0.25
        if is_new and is_content and not by_turns:
            return field
    return None


def between_epochs(runs: Runs) -> Finding | None:
    later = ev.samples(ev.fetches(runs.real, 1))
    if min(len(later), len(runs.got)) < ev.ENOUGH:
        if later:
            runs.caveats.append("the stream has too few samples to compare epochs")
        return None
    with_workers = ev.differences(runs.got, later)
    again = ev.samples(ev.fetches(runs.reference, 1))
    varying = ev.differences(runs.expected, again)
    generators = ev.replayed_each_epoch(runs.real)
    for field in ev.often(varying):
        reordered = Counter(values(runs.expected, field)) == Counter(values(again, field))
        is_data = reordered or any(each[field].kind == "array" for each in again if field in each)
        # A stream that we cut short may rightly resume where it stopped.
        if field not in with_workers and (generators or (is_data and has_ended(runs.first))):
            alike = _alike_in_workers(runs, generators, reordered)
            return randomness.frozen(runs.real, generators, field, len(varying[field]), alike)
    return None


def _alike_in_workers(runs: Runs, generators: list[str], reordered: bool) -> list[str]:
    """Those that the split may rely on. Had they decided content, that would have been found."""
    if runs.workers == 1:
        return generators if reordered else []
    histories = ev.histories(runs.real, 0)
    return [
        path
        for path in generators
        if len({history.get(1) for history in histories[path].values()}) == 1
    ]
