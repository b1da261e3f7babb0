"""Samples of a stream that the workers repeat, lose or change."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from pytest_dataloader.checks import evidence as ev
from pytest_dataloader.checks import mismatch, text
from pytest_dataloader.checks.streams.identity import (
    Identity,
    Key,
    mostly_distinct,
    overlap,
    values,
)
from pytest_dataloader.checks.streams.runs import FEWEST, LEAST, Runs, has_ended
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.samples import Fingerprints, Samples

_SHARDING = (
    "info = torch.utils.data.get_worker_info()",
    "start, step = (info.id, info.num_workers) if info else (0, 1)",
    "yield from itertools.islice(records, start, None, step)",
)


def _rows(events: Sequence[Samples]) -> list[Fingerprints]:
    return [row for event in events for row in event.rows]


def _multiset(samples: Sequence[Fingerprints]) -> Counter[frozenset[tuple[str, int]]]:
    return Counter(frozenset((f, each.digest) for f, each in sample.items()) for sample in samples)


def repeats_and_gaps(runs: Runs) -> Finding | None:
    if runs.ended and has_ended(runs.first) and _multiset(runs.got) == _multiset(runs.expected):
        return None
    if not runs.ended:
        runs.caveats.append("the stream was not compared to its end, so gaps would be missed")
    whole = has_ended(runs.first) and has_ended(runs.second)
    identity = Identity.of(runs.expected, ev.samples(runs.second), whole=whole)
    if not identity.trusted:
        runs.caveats.append(
            "no field identifies a sample of the stream, so repeats and gaps would be missed"
        )
        return None
    if not whole:
        return _from_the_start(runs, identity)
    if set(identity.keys(runs.got)) <= set(identity.keys(runs.expected)):
        return _by_counts(runs, identity, ev.samples, slack=0)
    return _regrouped(runs) or _other_content(runs, identity)


def _regrouped(runs: Runs) -> Finding | None:
    """For a stream that packs its own batches, and may drop each worker's last one."""
    identity = Identity.of(_rows(runs.first), _rows(runs.second), whole=True)
    known = identity.keys(_rows(runs.first))
    complete = all(event.rows for event in [*runs.events, *runs.first] if event.samples)
    if not (complete and identity.trusted and mostly_distinct(known)):
        return None
    size = max(len(event.rows) for event in runs.first)
    if len(set(identity.keys(_rows(runs.events))) - set(known)) >= size:
        return None
    return _by_counts(runs, identity, _rows, slack=(size - 1) * runs.workers)


def _by_counts(
    runs: Runs,
    identity: Identity,
    unpack: Callable[[Sequence[Samples]], list[Fingerprints]],
    slack: int,
) -> Finding | None:
    expected = unpack(runs.first)
    have, want = Counter(identity.keys(unpack(runs.events))), Counter(identity.keys(expected))
    extra = Counter({key: n for key, n in (have - want).items() if key in want})
    lost = want - have if runs.ended else Counter()
    if not mostly_distinct(identity.keys(expected)):
        # Where main has repeats too, workers may rightly draw other ones.
        copies = have == Counter({key: n * runs.workers for key, n in want.items()})
        extra, lost = extra if copies else Counter(), Counter() if extra else lost
    if not extra and lost.total() <= slack:
        return None
    if (extra + lost).total() < ev.ENOUGH:
        # A stream may drop or repeat a sample by chance, and main's runs may have been spared.
        again = Counter(identity.keys(unpack(runs.shaken(runs.real.start))))
        often = min((extra + lost).total(), ((again - want) + (want - again)).total()) >= FEWEST
        by_design = again.total() == have.total() and (again == have or not ev.moved(runs.real))
        if not (often or by_design or runs.real.shared_offsets):
            return None
    examples = dict(zip(identity.keys(expected), expected, strict=True))
    rows = [
        f"{ev.show(examples[key], identity.fields)}: {count(have[key], 'time')}, not {want[key]}"
        for key in itertools.islice(extra or lost, 3)
    ]
    counts = f"{count(have.total(), 'sample')} arrived, and {want.total():,} with no workers."
    code, sentence = (
        "missing-samples",
        f"{count(lost.total(), 'sample')} of the stream never arrived",
    )
    if extra:
        code, sentence = "duplicate-samples", f"the workers repeat {count(len(extra), 'sample')}"
        counts += f" {lost.total():,} never arrived." if lost.total() > slack else ""
    return _finding(runs, code, sentence, identity, counts, text.block(*rows))


def _finding(runs: Runs, code: str, sentence: str, identity: Identity, *evidence: str) -> Finding:
    handles = list(runs.real.shared_offsets)
    shared = (
        f"{', '.join(handles)} was open before the fork, so the workers share its position. "
        "Open it in __iter__."
    )
    return text.finding(
        code,
        runs.real,
        sentence,
        *evidence,
        shared if handles else None,
        "Fix: Every worker runs __iter__, so split the records between them exactly once. Use "
        "this in place of any split that is there, with records that are whole and in the same "
        "order in every worker:",
        text.code(*_SHARDING),
        "Shuffle after the split, and sort a set before it. If the records come from a dataset "
        "that splits itself by worker, yield them all instead.",
        culprits=handles or ["dataset.__iter__"],
        _field=identity.fields[0],
    )


def _other_content(runs: Runs, identity: Identity) -> Finding | None:
    """Samples that main never gave. Workers may rightly pack or number them differently."""
    known, start = set(identity.keys(runs.expected)), runs.real.start

    def agrees(start: str) -> bool:
        return set(identity.keys(ev.samples(runs.again(runs.same, start)))) <= known

    if not (runs.real.shared_offsets or (start != "fork" and agrees("fork") and not agrees(start))):
        rows = _rows(runs.first)
        if not rows or _multiset(rows) != _multiset(_rows(runs.events)):
            runs.caveats.append("workers give other samples than main, so gaps would be missed")
        return None
    strays = [sample for sample in runs.got if identity.keys([sample])[0] not in known]
    fields = sorted(
        identity.fields,
        key=lambda field: Counter(values(runs.got, field)) == Counter(values(runs.expected, field)),
    )
    return mismatch.finding(
        runs.real,
        f"{len(strays)} of {count(len(runs.got), 'sample')} do not occur with no workers",
        text.block(*(ev.show(sample, fields) for sample in strays[:3])),
        fields[0],
    )


def _from_the_start(runs: Runs, identity: Identity) -> Finding | None:
    """What can be told when the stream is longer than a reference run reads."""
    alone = min(len(runs.expected), len(ev.samples(runs.second)))
    if runs.ended and alone >= 1.5 * len(runs.got) + FEWEST:
        counts = (
            f"{count(len(runs.got), 'sample')} arrived, and at least {alone:,} with no workers."
        )
        return _finding(runs, "missing-samples", "the stream ends early", identity, counts)
    unique = len(set(identity.keys(runs.expected))) == len(runs.expected)
    for share, other_share in itertools.combinations(runs.shares, 2):
        one, other = identity.keys(share[:LEAST]), identity.keys(other_share[:LEAST])
        size, common = min(len(one), len(other)), set(one) & set(other)
        mixed_alike = unique and size >= ev.ENOUGH and overlap(one, other) >= 0.5
        if (one[:size] == other[:size] or mixed_alike) and len(common) >= FEWEST:
            return _repeated(runs, identity, share, common)
    return None


def _repeated(
    runs: Runs, identity: Identity, share: list[Fingerprints], common: set[Key]
) -> Finding:
    both = [sample for sample in share if identity.keys([sample])[0] in common]
    return _finding(
        runs,
        "duplicate-samples",
        "the workers yield the same samples",
        identity,
        f"Two workers share {len(common):,} of their first samples, which main yields once:",
        text.block(*(ev.show(sample, identity.fields) for sample in both[:3])),
    )


def identical_workers(runs: Runs) -> Finding | None:
    """Catches a stream that is shuffled alike in each worker, where no field looks stable."""
    if not runs.twins or _multiset(runs.got) == _multiset(runs.expected):
        return None
    share, fields = runs.twins
    identity = Identity(fields, [], trusted=True)
    # Shards may hold equal data, and then main repeats it too.
    no_more = has_ended(runs.first) and len(runs.got) <= len(runs.expected)
    if no_more and not mostly_distinct(identity.keys(runs.expected)):
        return None
    return _repeated(runs, identity, share, set(identity.keys(share)))
