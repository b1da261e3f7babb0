"""Random draws of a stream that repeat between workers, or between epochs.

A stream cannot be asked for one sample twice, so the generators' states give the suspects. Each is
then disturbed in an extra run, to see whether it decides a field's content or only the order.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_dataloader.checks import evidence, ledger
from pytest_dataloader.checks.data import randomness
from pytest_dataloader.checks.data.stream_runs import StreamRuns
from pytest_dataloader.checks.evidence import FEWEST, Differences, History, overlap, values
from pytest_dataloader.checks.ledger import Ledger
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import Fingerprints, FirstDraws

#: Telling generators apart takes extra runs for each, so it is done for no more than this many.
_MOST_TOLD_APART = 6
#: A disturbed run that shares less than this of a field's values has drawn new ones.
_NEW_VALUES = 0.25


def between_workers(runs: StreamRuns) -> Finding | None:
    generators = [
        path
        for path, copies in evidence.histories(runs.real, 0, local=True).items()
        if any(draw_alike(*pair) for pair in itertools.combinations(copies.values(), 2))
    ]
    late = _late_and_alike(runs)
    generators = list(dict.fromkeys([*generators, *(each.path for each in late)]))
    if not generators or not (field := drawn_field(runs, generators, late)):
        return None
    if 1 < len(generators) <= _MOST_TOLD_APART:
        generators = _without_shuffles(runs, generators, field) or generators
    proof = f"It goes through the same states in each worker, and it decides {field}."
    return randomness.duplicated(runs.real, generators, field, proof)


def draw_alike(one: History, other: History) -> bool:
    """Whether two copies agree after the first fetch and after the second, and drew in between."""
    if 2 not in one or one.get(1) == one[2]:
        return False
    return one.get(1) == other.get(1) and one[2] == other.get(2)


def _late_and_alike(runs: StreamRuns) -> list[FirstDraws]:
    """The copies of generators that draw only in a later part of the stream, as in a chain."""
    draws = runs.real.all(FirstDraws)
    copies = Counter((each.path, each.states) for each in draws)
    return [each for each in draws if copies[each.path, each.states] > 1]


def _heads(runs: StreamRuns, late: Sequence[FirstDraws]) -> list[Fingerprints]:
    """Each worker's first samples, from where these generators began to draw."""
    begin = {each.place.worker: each.samples_before for each in reversed(late)}
    shares = runs.got.shares.items()
    return [row for (_, worker), rows in shares for row in rows[begin.get(worker, 0) :][:FEWEST]]


def _without_shuffles(runs: StreamRuns, generators: list[str], field: str) -> list[str]:
    """One that shuffles is rightly alike in all workers. Seeding it apart would spoil the split."""
    kept = []
    stays_close = {}
    for path in generators:
        shaken = Ledger.of(runs.again(replace(runs.same, disturb=(path,)))).rows
        if _is_reordered(runs.first.rows, shaken):
            continue
        kept.append(path)
        if field in evidence.differences(runs.first.rows, shaken):
            stays_close[path] = evidence.stays_near(
                list(zip(runs.first.rows, shaken, strict=False)), field
            )
    if any(stays_close.values()):
        # Where every field is noisy, a shuffle shows only in how far it moves the values.
        return [path for path in kept if stays_close.get(path, True)]
    return kept


def _is_reordered(one: Sequence[Fingerprints], other: Sequence[Fingerprints]) -> bool:
    """Whether some field has the same values in other places."""
    for field, places in evidence.differences(one, other).items():
        before, after = (values([run[n] for n in places], field) for run in (one, other))
        if evidence.is_reordering(before, after):
            return True
    return False


def drawn_field(
    runs: StreamRuns, generators: list[str], late: Sequence[FirstDraws] = ()
) -> str | None:
    """A field whose content, and not just whose order, these generators decide."""
    disturbed = runs.again(replace(runs.same, disturb=tuple(generators)))
    noise = evidence.differences_in_epoch(runs.reference, runs.again(runs.same), 0)
    shaken = Ledger.of(disturbed).rows
    changed = _without(noise, evidence.differences(runs.first.rows, shaken))
    if not changed:
        # The generator may belong to collate_fn, and then it shows only in the batches.
        collated = _without(noise, evidence.differences_in_epoch(runs.reference, disturbed, 0))
        return next((field for field, places in collated.items() if len(places) >= FEWEST), None)
    pairs = list(zip(runs.first.rows, shaken, strict=False))
    varying = ledger.varying([row.fields for row in runs.first.rows])
    keeps_order = any(field not in changed and field not in noise for field in varying)
    heads = _heads(runs, late)
    for field in evidence.often(changed):
        ours = values(runs.first.rows, field)
        # Workers that take turns at one shared stream give main's own samples.
        by_turns = overlap(values(heads, field), ours) > evidence.MOSTLY and not runs.twins
        if evidence.mostly_distinct(ours) and not evidence.mostly_distinct(values(heads, field)):
            by_turns = False
        is_content = (
            runs.first.whole or keeps_order or evidence.stays_near(pairs, field) or runs.twins
        )
        drawn = slice(changed[field][0], changed[field][-1] + 1)
        is_new = overlap(ours[drawn], values(shaken[drawn], field)) < _NEW_VALUES
        if is_new and is_content and not by_turns:
            return field
    return None


def _without(noise: Differences, found: Differences) -> Differences:
    return {field: places for field, places in found.items() if field not in noise}


def between_epochs(runs: StreamRuns) -> Finding | None:
    later = Ledger.of(runs.real, 1).rows
    if min(len(later), len(runs.got.rows)) < evidence.ENOUGH:
        if later:
            runs.caveats.append("the stream has too few samples to compare epochs")
        return None
    with_workers = evidence.differences(runs.got.rows, later)
    again = Ledger.of(runs.reference, 1).rows
    varying = evidence.differences(runs.first.rows, again)
    generators = evidence.replayed_each_epoch(runs.real)
    for field in evidence.often(varying):
        reordered = ledger.is_stable(runs.first.rows, again, field, whole=True)
        is_data = reordered or evidence.is_array(again, field)
        # A stream that we cut short may rightly resume where it stopped.
        if field not in with_workers and (generators or (is_data and runs.first.whole)):
            alike = _alike_in_workers(runs, generators, reordered)
            found = randomness.frozen(runs.real, generators, field, len(varying[field]), alike)
            found._may_be_meant = not (reordered or _is_reordered(runs.first.rows, again))
            return found
    return None


def _alike_in_workers(runs: StreamRuns, generators: list[str], reordered: bool) -> list[str]:
    """Those that the split may rely on. Had they decided content, that would have been found."""
    if runs.workers == 1:
        return generators if reordered else []
    histories = evidence.histories(runs.real, 0)
    return [
        path
        for path in generators
        if len({history.get(1) for history in histories[path].values()}) == 1
    ]
