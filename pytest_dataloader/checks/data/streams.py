"""The check for streams, which tries its rules from the likeliest fault on."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from pytest_dataloader.checks import evidence, ledger, text
from pytest_dataloader.checks.data import mismatch, stale, stream_draws
from pytest_dataloader.checks.data.stream_runs import StreamRuns
from pytest_dataloader.checks.evidence import EXAMPLES, FEWEST, ExtraRuns, mostly_distinct
from pytest_dataloader.checks.ledger import BY_ID, Comparison, Identity, Ledger, compare
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.samples import Fingerprints

#: Each sample that is matched by its values is held against all of main's.
_MOST_MATCHED = 64
#: Takes from a run what is to be counted: its samples, or the rows of those.
_Unpack = Callable[[Trace], Sequence[Fingerprints]]
_SPLIT_ONCE = text.fix(
    "Every worker runs __iter__, so split the records between them exactly once. Use "
    "this in place of any split that is there, with records that are whole and in the same "
    "order in every worker:",
    text.code(
        "info = torch.utils.data.get_worker_info()",
        "start, step = (info.id, info.num_workers) if info else (0, 1)",
        "yield from itertools.islice(records, start, None, step)",
    ),
    "Shuffle after the split, and sort a set before it. If the records come from a dataset "
    "that splits itself by worker, yield them all instead.",
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [
        ComparingCheck(
            (
                "stale-worker-state",
                "duplicate-samples",
                "missing-samples",
                "duplicate-randomness",
                "frozen-randomness",
                "data-mismatch",
            ),
            compare_stream,
            order=30,
            applies=_has_streaming_workers,
        )
    ]


def _has_streaming_workers(real: Trace) -> bool:
    return evidence.compares_workers(real) and real.loader.stream


def compare_stream(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    runs = StreamRuns(real, extra_runs)
    yield stale.check(real, runs.reference, extra_runs)
    if not real.plan.unsought:
        yield from _within_an_epoch(runs)
    yield stream_draws.between_epochs(runs)
    caveats += runs.caveats


def _within_an_epoch(runs: StreamRuns) -> Iterator[Finding | None]:
    # A rank's share may rightly change with its workers, so in a group all shares are counted.
    if not runs.real.others:
        yield repeats_and_gaps(runs)
    yield stream_draws.between_workers(runs)
    yield identical_workers(runs)


# Samples of a stream that the workers repeat, lose or change.
#
# Workers may rightly give a stream in another order, so samples are matched by their `Identity` and
# counted. Where that cannot be done, a caveat says what would be missed.


def _samples(run: Trace) -> Sequence[Fingerprints]:
    return Ledger.of(run).rows


def _rows(run: Trace) -> Sequence[Fingerprints]:
    return ledger.unbatched(run).rows


def are_alike(runs: StreamRuns) -> bool:
    """Whether a whole epoch has the same samples with workers and without, in any order."""
    got, first = runs.got, runs.first
    if not (got.whole and first.whole):
        return False
    plainly = compare(got.rows, first.rows, BY_ID if got.has_ids else ledger.BY_EVERY_FIELD)
    return plainly.have == plainly.want


def repeats_and_gaps(runs: StreamRuns) -> Finding | None:
    got, first = runs.got, runs.first
    if are_alike(runs):
        return None
    if not got.whole:
        runs.caveats.append("the stream was not compared to its end, so gaps would be missed")
    second = Ledger.of(runs.second)
    whole = first.whole and second.whole
    identity = Identity.of(first.rows, second.rows, whole=whole)
    if not (identity.trusted or identity.countable):
        # A stream that shuffles and then batches gives other samples in each run, of the same rows.
        if got.whole and whole and (rows := _count_rows(runs)):
            return _by_rows(runs, rows)
        caveat = "no field identifies a sample of the stream, so repeats and gaps would be missed"
        came, alone = len(got.rows), len(first.rows)
        if got.whole and whole and came != alone:
            code = "duplicate-samples" if came > alone else "missing-samples"
            caveat += f"; workers gave {came:,} and main {alone:,}, which may be {code}"
        runs.caveats.append(caveat)
        return None
    counts = compare(got.rows, first.rows, identity)
    if identity == BY_ID and (counts.strays or not whole or _ids_vary(first, second)):
        return _by_ids_alone(runs, second, whole)
    if not whole:
        return _ends_early(runs, identity, second) or _by_first_samples(runs, identity)
    if not counts.strays:
        return _by_counts(runs, counts, _samples, slack=0)
    rows = _count_rows(runs)
    return (_by_rows(runs, rows) if rows else None) or _other_content(runs, counts)


def _ids_vary(first: Ledger, second: Ledger) -> bool:
    return not ledger.is_stable(first.rows, second.rows, *BY_ID.fields, whole=True)


def _by_ids_alone(runs: StreamRuns, second: Ledger, whole: bool) -> Finding | None:
    """Without a whole epoch to count against, a repeat is a fault only if main makes none."""
    if whole and _ids_vary(runs.first, second):
        runs.caveats.append("the ids differ between runs with no workers, so gaps would be missed")
    elif whole:
        runs.caveats.append("workers give other ids than main, so gaps would be missed")
    counts = compare(runs.got.rows, None, BY_ID)
    main_repeats = any(compare(each.rows, None, BY_ID).extra for each in (runs.first, second))
    if counts.extra and not main_repeats:
        return _counted_finding(runs, counts, counts.extra, Counter(), None)
    return None if whole else _ends_early(runs, BY_ID, second)


def _count_rows(runs: StreamRuns) -> Comparison | None:
    """For a stream that makes its own batches. None if its rows cannot be matched with main's."""
    got, expected = ledger.unbatched(runs.real), ledger.unbatched(runs.reference)
    if not (got.rows and expected.rows):
        return None
    identity = Identity.of(expected.rows, _rows(runs.second), whole=True)
    if not (identity.trusted and identity.tells_apart(expected.rows)):
        return None
    counts = compare(got.rows, expected.rows, identity)
    return counts if len(counts.strays) < expected.batch_size else None


def _by_rows(runs: StreamRuns, counts: Comparison) -> Finding | None:
    """Each worker may drop its last batch, if that is not full."""
    slack = (ledger.unbatched(runs.reference).batch_size - 1) * runs.workers
    return _by_counts(runs, counts, _rows, slack)


def _are_distinct(counts: Comparison) -> bool:
    return counts.identity == BY_ID or mostly_distinct(list(counts.want.elements()))


def _are_whole_copies(counts: Comparison, workers: int) -> bool:
    """Whether each worker gave all of the stream, or all of one of its parts.

    Where main has repeats too, workers may rightly draw other ones, so nothing less counts.
    """
    is_exact = all(counts.have[key] in (n, n * workers) for key, n in counts.want.items())
    return is_exact and len(counts.extra) >= min(evidence.ENOUGH, len(counts.want))


def _by_counts(runs: StreamRuns, counts: Comparison, unpack: _Unpack, slack: int) -> Finding | None:
    """`slack` is how many samples the workers may rightly lose."""
    have, want = counts.have, counts.want
    # What has not come yet is lost only if the workers reached their ends.
    extra, lost = counts.extra, counts.lost if runs.got.whole else Counter[int]()
    if extra and not (_are_distinct(counts) or _are_whole_copies(counts, runs.workers)):
        return None
    if not extra and lost.total() <= slack:
        return None
    wrong = extra.total() + lost.total()
    if wrong < evidence.ENOUGH:
        # A stream may drop or repeat a sample by chance, and main's runs may have been spared.
        again = Counter(counts.identity.keys(unpack(runs.shaken(runs.real.start))))
        often = min(wrong, (again - want).total() + (want - again).total()) >= FEWEST
        by_design = again.total() == have.total() and (
            again == have or counts.identity == BY_ID or not evidence.moved(runs.real)
        )
        if not (often or by_design or runs.real.shared_offsets):
            return None
    totals = f"{count(have.total(), 'sample')} arrived, and {want.total():,} with no workers."
    return _counted_finding(
        runs, counts, extra, lost if lost.total() > slack else Counter(), totals
    )


def _counted_finding(
    runs: StreamRuns,
    counts: Comparison,
    extra: Counter[int],
    lost: Counter[int],
    totals: str | None,
) -> Finding:
    have, want = counts.have, counts.want
    rows = [
        f"{shown}: {count(have[key], 'time')}, not {want[key]}"
        for key, shown in counts.examples(extra or lost).items()
    ]
    code, sentence = (
        "missing-samples",
        f"{count(lost.total(), 'sample')} of the stream never arrived",
    )
    if extra:
        # Where samples share a label, only their number is known.
        repeated = len(extra) if _are_distinct(counts) else have.total() - want.total()
        code, sentence = "duplicate-samples", f"the workers repeat {count(repeated, 'sample')}"
        sentence += f", and {lost.total():,} never arrived" if lost else ""
    found = _finding(runs, code, sentence, counts.identity, totals, text.block(*rows))
    found.ids = counts.ids(extra or lost)
    return found


def _finding(
    runs: StreamRuns, code: str, sentence: str, identity: Identity, *proof: str | None
) -> Finding:
    files = list(runs.real.shared_offsets)
    shared_position = (
        f"{', '.join(files)} was open before the fork, so the workers share its position. Open it "
        "in __iter__."
    )
    return text.finding(
        code,
        runs.real,
        sentence,
        *proof,
        shared_position if files else None,
        fixes=[_SPLIT_ONCE],
        culprits=files or ["dataset.__iter__"],
        _field=identity.expression,
    )


def _other_content(runs: StreamRuns, counts: Comparison) -> Finding | None:
    """Samples that main never gave. Workers may rightly pack or number them differently."""
    got, expected, identity = runs.got.rows, runs.first.rows, counts.identity

    def agrees(start: str) -> bool:
        return not compare(_samples(runs.again(runs.same, start)), expected, identity).strays

    def needs_a_fork() -> bool:
        return runs.real.start != "fork" and agrees("fork") and not agrees(runs.real.start)

    strays = [row for row in got if identity.key(row) not in counts.want]
    if _are_rounded(runs, counts) or not (runs.real.shared_offsets or needs_a_fork()):
        rows = _rows(runs.reference)
        if not (rows and ledger.are_equal(_rows(runs.real), rows)):
            runs.caveats.append("workers give other samples than main, so gaps would be missed")
        return None
    # The fields that differ go first, so that the examples show them.
    fields = sorted(identity.fields, key=lambda f: ledger.is_stable(got, expected, f, whole=True))
    return mismatch.finding(
        runs.real,
        f"{len(strays)} of {count(len(got), 'sample')} do not occur with no workers",
        text.block(*(evidence.show(sample, fields) for sample in strays[:EXAMPLES])),
        fields[0],
    )


def _are_rounded(runs: StreamRuns, counts: Comparison) -> bool:
    """Whether each of a spread of the strays is one of main's samples, but for its last bits."""

    def is_near(one: Fingerprints, other: Fingerprints) -> bool:
        return all(
            evidence.digest(one, field) == evidence.digest(other, field)
            or evidence.differ_by_rounding(one, other, field)
            for field in counts.identity.fields
        )

    # Only the first samples have values to compare, so in a long stream one match must do.
    known, wanted = (evidence.samples_of(run, 0) for run in (runs.real, runs.reference))
    enough = all if len(known) + len(wanted) == counts.have.total() + counts.want.total() else any
    strays = [sample for sample in known if counts.identity.key(sample) not in counts.want]
    spread = strays[:: 1 + len(strays) // _MOST_MATCHED]
    return enough(any(is_near(stray, sample) for sample in wanted) for stray in spread)


def _ends_early(runs: StreamRuns, identity: Identity, second: Ledger) -> Finding | None:
    if not runs.got.is_far_shorter(runs.first, second):
        return None
    alone = min(len(runs.first.rows), len(second.rows))
    totals = (
        f"{count(len(runs.got.rows), 'sample')} arrived, and at least {alone:,} with no workers."
    )
    return _finding(runs, "missing-samples", "the stream ends early", identity, totals)


def _by_first_samples(runs: StreamRuns, identity: Identity) -> Finding | None:
    """What can be told when the stream is longer than a reference run reads."""
    for process, _, _ in ledger.twins(runs.got, identity, FEWEST):
        if _is_beyond_main(runs, identity, share := runs.got.shares[process]):
            return _repeated(runs, identity, share)
    if compare(runs.first.rows, None, identity).extra:
        return None
    # A shuffle buffer mixes the same samples differently in each worker.
    heads = [share[: len(runs.first.rows)] for share in runs.shares]
    for one, other in itertools.combinations(heads, 2):
        keys, others = identity.keys(one), set(identity.keys(other))
        both = [row for row, key in zip(one, keys, strict=True) if key in others]
        is_enough = min(len(one), len(other)) >= evidence.ENOUGH and len(others & {*keys}) >= FEWEST
        if is_enough and evidence.overlap(keys, list(others)) >= evidence.SAME_DATA:
            return _repeated(runs, identity, both)
    return None


def _is_beyond_main(runs: StreamRuns, identity: Identity, share: Sequence[Fingerprints]) -> bool:
    """Whether two workers that both give this share repeat more than the data itself does."""
    counts = compare(share[: len(runs.first.rows)], runs.first.rows, identity)
    more = [2 * counts.have[key] > n for key, n in counts.want.items() if key in counts.have]
    return 2 * sum(more) >= len(more)


def _repeated(runs: StreamRuns, identity: Identity, both: Sequence[Fingerprints]) -> Finding:
    shared = len(set(identity.keys(both)))
    return _finding(
        runs,
        "duplicate-samples",
        "the workers yield the same samples",
        identity,
        f"Two workers share {shared:,} of their first samples, which main yields once:",
        text.block(*map(identity.show, both[:EXAMPLES])),
    )


def identical_workers(runs: StreamRuns) -> Finding | None:
    """Catches a stream that is shuffled alike in each worker, where no field looks stable."""
    got, expected = runs.got.rows, runs.first.rows
    if not runs.twins or ledger.are_equal(got, expected):
        return None
    share, identity = runs.twins
    # Shards may hold equal data, and then main repeats it too.
    if runs.first.whole and len(got) <= len(expected) and not identity.tells_apart(expected):
        return None
    return _repeated(runs, identity, share) if _is_beyond_main(runs, identity, share) else None
