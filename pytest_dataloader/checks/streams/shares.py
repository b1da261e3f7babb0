"""Samples of a stream that the workers repeat, lose or change.

Workers may rightly give a stream in another order, so samples are matched by their `Identity` and
counted. Where that cannot be done, a caveat says what would be missed.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from pytest_dataloader.checks import evidence, mismatch, text
from pytest_dataloader.checks.evidence import EXAMPLES, FEWEST
from pytest_dataloader.checks.fixes import sharding
from pytest_dataloader.checks.streams.identity import (
    SAME_DATA,
    Identity,
    Key,
    mostly_distinct,
    overlap,
    values,
)
from pytest_dataloader.checks.streams.runs import LEAST_READ, Runs, has_ended
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.samples import Fingerprints, Samples

#: A stream's length may be random, so it must be this many times as long with no workers.
_MUCH_LONGER = 1.5

#: Takes from fetches what is to be counted: their samples, or the rows of those.
_Unpack = Callable[[Sequence[Samples]], list[Fingerprints]]


def _rows(events: Sequence[Samples]) -> list[Fingerprints]:
    return [row for event in events for row in event.rows]


def _multiset(samples: Sequence[Fingerprints]) -> Counter[frozenset[tuple[str, int]]]:
    return Counter(
        frozenset((field, each.digest) for field, each in sample.items()) for sample in samples
    )


def repeats_and_gaps(runs: Runs) -> Finding | None:
    if runs.ended and has_ended(runs.first) and _multiset(runs.got) == _multiset(runs.expected):
        return None
    if not runs.ended:
        runs.caveats.append("the stream was not compared to its end, so gaps would be missed")
    whole = has_ended(runs.first) and has_ended(runs.second)
    identity = Identity.of(runs.expected, evidence.samples(runs.second), whole=whole)
    if not identity.trusted:
        runs.caveats.append(
            "no field identifies a sample of the stream, so repeats and gaps would be missed"
        )
        return None
    if not whole:
        return _by_first_samples(runs, identity)
    if set(identity.keys(runs.got)) <= set(identity.keys(runs.expected)):
        return _by_counts(runs, identity, evidence.samples, slack=0)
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


def _by_counts(runs: Runs, identity: Identity, unpack: _Unpack, slack: int) -> Finding | None:
    """`slack` is how many samples the workers may rightly lose."""
    expected = unpack(runs.first)
    keys = identity.keys(expected)
    have, want = Counter(identity.keys(unpack(runs.events))), Counter(keys)
    extra, lost = _extra_and_lost(runs, have, want, are_distinct=mostly_distinct(keys))
    if not extra and lost.total() <= slack:
        return None
    wrong = extra.total() + lost.total()
    if wrong < evidence.ENOUGH:
        # A stream may drop or repeat a sample by chance, and main's runs may have been spared.
        again = Counter(identity.keys(unpack(runs.shaken(runs.real.start))))
        wrong_again = (again - want).total() + (want - again).total()
        often = min(wrong, wrong_again) >= FEWEST
        by_design = again.total() == have.total() and (
            again == have or not evidence.moved(runs.real)
        )
        if not (often or by_design or runs.real.shared_offsets):
            return None
    by_key = dict(zip(keys, expected, strict=True))
    rows = []
    for key in itertools.islice(extra or lost, EXAMPLES):
        sample = evidence.show(by_key[key], identity.fields)
        rows.append(f"{sample}: {count(have[key], 'time')}, not {want[key]}")
    counts = f"{count(have.total(), 'sample')} arrived, and {want.total():,} with no workers."
    if extra:
        code = "duplicate-samples"
        sentence = f"the workers repeat {count(len(extra), 'sample')}"
        if lost.total() > slack:
            counts += f" {lost.total():,} never arrived."
    else:
        code = "missing-samples"
        sentence = f"{count(lost.total(), 'sample')} of the stream never arrived"
    return _finding(runs, code, sentence, identity, counts, text.block(*rows))


def _extra_and_lost(
    runs: Runs, have: Counter[Key], want: Counter[Key], *, are_distinct: bool
) -> tuple[Counter[Key], Counter[Key]]:
    extra = Counter({key: times for key, times in (have - want).items() if key in want})
    # What has not come yet is lost only if the workers reached their ends.
    lost = want - have if runs.ended else Counter()
    if are_distinct or not extra:
        return extra, lost
    # Where main has repeats too, workers may rightly draw other ones. Only whole copies count.
    copies = Counter({key: times * runs.workers for key, times in want.items()})
    if have == copies:
        return extra, Counter()
    return Counter(), Counter()


def _finding(runs: Runs, code: str, sentence: str, identity: Identity, *proof: str) -> Finding:
    shared_files = list(runs.real.shared_offsets)
    return text.finding(
        code,
        runs.real,
        sentence,
        *proof,
        *sharding.for_stream(shared_files),
        culprits=shared_files or ["dataset.__iter__"],
        _field=identity.fields[0],
    )


def _other_content(runs: Runs, identity: Identity) -> Finding | None:
    """Samples that main never gave. Workers may rightly pack or number them differently."""
    known, start = set(identity.keys(runs.expected)), runs.real.start

    def agrees(start: str) -> bool:
        return set(identity.keys(evidence.samples(runs.again(runs.same, start)))) <= known

    def needs_a_fork() -> bool:
        return start != "fork" and agrees("fork") and not agrees(start)

    if not (runs.real.shared_offsets or needs_a_fork()):
        rows = _rows(runs.first)
        if not rows or _multiset(rows) != _multiset(_rows(runs.events)):
            runs.caveats.append("workers give other samples than main, so gaps would be missed")
        return None
    strays = [sample for sample in runs.got if identity.keys([sample])[0] not in known]
    # The fields that differ go first, so that the examples show them.
    fields = sorted(
        identity.fields,
        key=lambda field: Counter(values(runs.got, field)) == Counter(values(runs.expected, field)),
    )
    return mismatch.finding(
        runs.real,
        f"{len(strays)} of {count(len(runs.got), 'sample')} do not occur with no workers",
        text.block(*(evidence.show(sample, fields) for sample in strays[:EXAMPLES])),
        fields[0],
    )


def _by_first_samples(runs: Runs, identity: Identity) -> Finding | None:
    """What can be told when the stream is longer than a reference run reads."""
    alone = min(len(runs.expected), len(evidence.samples(runs.second)))
    if runs.ended and alone >= _MUCH_LONGER * len(runs.got) + FEWEST:
        counts = (
            f"{count(len(runs.got), 'sample')} arrived, and at least {alone:,} with no workers."
        )
        return _finding(runs, "missing-samples", "the stream ends early", identity, counts)
    unique = len(set(identity.keys(runs.expected))) == len(runs.expected)
    for share, other_share in itertools.combinations(runs.shares, 2):
        one, other = identity.keys(share[:LEAST_READ]), identity.keys(other_share[:LEAST_READ])
        size, common = min(len(one), len(other)), set(one) & set(other)
        mixed_alike = unique and size >= evidence.ENOUGH and overlap(one, other) >= SAME_DATA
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
        text.block(*(evidence.show(sample, identity.fields) for sample in both[:EXAMPLES])),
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
