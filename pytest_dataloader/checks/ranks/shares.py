"""Samples that several ranks read, or none.

Together the ranks must read what the same source gives in a group of one. In a run that was cut
short, overlap proves nothing, so only equal sequences count there.

The user's ids tell samples apart exactly. Content comes next, since ranks that each hold their own
share ask for the same indices and get different rows. Indices serve where all hold one dataset.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from pytest_dataloader.checks import evidence, ledger, text
from pytest_dataloader.checks.ledger import BY_ID, BY_INDEX, Comparison, Identity, Ledger, compare
from pytest_dataloader.checks.ranks import fixes, splits
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.ledger import Process, Row
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay
from pytest_dataloader.protocol.samples import Fingerprint

#: A group of one fingerprints so many samples in full. After a cut run it reads only the least.
_LEAST_READ, _FINGERPRINTED = 256, 4096
#: Content takes two whole epochs of a group of one, so indices go first for a longer share.
_LONG_SHARE = 1024
_SOUND_WHEN_NEW = "the split between ranks that are new interpreters"
_ORDER_OF_A_SET = (
    "It shows only when each rank is a new interpreter, as under torchrun. Each then has its own "
    "order for a set of strings, and its own unseeded generators. Sort the records before "
    "the split."
)
_SENTENCE = "each rank holds its own records, and its DistributedSampler reads only a part of those"


def check(real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> Finding | None:
    if why := _why_not_comparable(real):
        caveats.append(f"the ranks' shares were not compared, since {why}")
        return None
    return _Shares(real, extra_runs, caveats).judge()


def _why_not_comparable(real: Trace) -> str | None:
    info = real.loader
    if info.sampling.reads_all and info.sampling.is_ours:
        return "the source is a dataset: give the loader, with its sampler"
    if info.sampling.reads_all and info.sampling.of_data_module:
        return "Lightning adds the sampler later: check the training script"
    for rank in real.group:
        done = rank.first_pass
        ahead = info.in_flight if done.cut_short else 0
        if len(evidence.requests_of(rank, 0)) > done.batches + ahead:
            return "a wrapper gives the loop fewer batches than its loader reads"
    return None


class _Shares:
    def __init__(self, real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> None:
        self._real, self._extra_runs, self._caveats = real, extra_runs, caveats
        self._got, self._tail = Ledger.of_group(real), splits.tail(real)
        #: Takes from a run what is counted.
        self._read: Callable[[Trace], Ledger] = Ledger.of_group
        #: How many of those the ranks may rightly drop or repeat, whatever the loader's settings.
        self._slack = 0
        self._identity = self._best_identity()

    def _turn_to_rows(self) -> bool:
        """A stream that makes its own batches makes other ones in a group, but of the same rows."""
        got = ledger.unbatched(self._real)
        if not (self._real.loader.stream and got.rows):
            return False
        first, second = map(ledger.unbatched, self._runs_alone)
        identity = Identity.of(first.rows, second.rows, whole=True)
        if not (identity.trusted and identity.tells_apart(first.rows)):
            return False
        self._read, self._got, self._identity = ledger.unbatched, got, identity
        # Each process may drop or fill its last batch, and a last round of batches may be uneven.
        self._slack = first.batch_size * len(got.shares) - 1
        return True

    def _best_identity(self) -> Identity:
        if self._got.has_ids:
            return BY_ID
        if splits.has_object_keys(self._real) and splits.hold_one_dataset(
            self._real, self._extra_runs
        ):
            return BY_INDEX
        is_short = all(len(share) < _LONG_SHARE for share in self._got.shares.values())
        if self._got.whole and is_short and self._content.trusted:
            return self._content
        return BY_INDEX if splits.hold_one_dataset(self._real, self._extra_runs) else self._content

    @functools.cached_property
    def _content(self) -> Identity:
        first, second = self._alone
        are_whole = first.whole and second.whole and len(first.rows) == len(second.rows)
        # With drop_last, two shuffles leave out different samples.
        whole = are_whole and not self._real.loader.sampling.drop_last
        identity = Identity.of(first.rows, second.rows, whole=whole)
        return identity if identity.trusted else ledger.BY_EVERY_FIELD

    @property
    def _alone(self) -> list[Ledger]:
        return list(map(self._read, self._runs_alone))

    @functools.cached_property
    def _runs_alone(self) -> list[Trace]:
        """Two runs of a group of one, which differ in all that is random."""
        ranks = self._real.group
        # Far more than the ranks gave together, since they may have lost most of the data.
        batches = 2 * len(ranks) ** 2 * (max(rank.first_pass.batches for rank in ranks) + 2)
        if not self._got.whole:
            batches = _LEAST_READ // (self._real.loader.batch_size or 1) + 2
        replays = (
            Replay((Pass(0),), Record(_FINGERPRINTED, _FINGERPRINTED), experiment)
            for experiment in (Experiment(), Experiment(seeds_apart=True, perturb=True))
        )
        run = functools.partial(self._extra_runs.run_group, batches=batches, alone=True)
        return list(map(run, replays))

    def _again(self, *, apart: bool, fresh: bool = False) -> Ledger:
        """New interpreters are slow to start, so they are spared the workers."""
        real = self._real
        replay = Replay((Pass(0),), real.plan.record, Experiment(seeds_apart=apart))
        start, batches = "main" if fresh else real.way_of_loading, real.plan.settings.batches
        run = self._extra_runs.run_group(replay, start=start, batches=batches, fresh=fresh)
        return self._read(run)

    def judge(self) -> Finding | None:
        if not self._got.whole:
            self._caveats.append("the ranks' shares were not compared to their ends")
            return self._all_read_all() or self._twins() or self._divided_twice()
        wanted = self._wanted()
        if not wanted and self._turn_to_rows():
            wanted = self._wanted()
        if not wanted:
            self._caveats.append(
                "the ranks' samples cannot be matched with one trainer's, so repeats and gaps "
                "would be missed"
            )
            return self._twins() or self._far_too_few() or self._divided_twice()
        counts = compare(self._got.rows, wanted, self._identity)
        if self._repeats(counts):
            if self._repeats(compare(self._again(apart=True).rows, wanted, self._identity)):
                return self._duplicates(self._got, counts)
            self._caveats.append("the ranks read the same samples if they are seeded alike")
            return None
        # With drop_last, the ranks may have read what the group of one left out.
        shortfall = counts.lost.total() - len(counts.strays)
        if shortfall > self._slack and not splits.is_trimming(self._real, shortfall, len(wanted)):
            return self._missing(counts)
        if padding := counts.extra.total():
            self._caveats.append(
                f"padding repeats {count(padding, 'sample')} to even out the ranks, which skews "
                "a metric that is averaged over them"
            )
        return self._in_new_interpreters(wanted, padding)

    def _wanted(self) -> list[Row] | None:
        """What the ranks should read together. None if that is random, or cannot be told."""
        if self._identity == BY_INDEX:
            once = {BY_INDEX.key(row): row for row in self._got.rows}
            has_all = len(once) == self._real.dataset_lengths.get(self._real.current)
            has_all &= not splits.has_object_keys(self._real)
            if has_all and not self._repeats(compare(self._got.rows, None, BY_INDEX)):
                return list(once.values())
        if not (self._identity.trusted and all(each.whole for each in self._alone)):
            return None
        first, second = (each.rows for each in self._alone)
        varies = compare(second, first, self._identity).lost.total() > self._tail
        has_strays = len(compare(self._got.rows, first, self._identity).strays) > self._tail
        return None if varies or has_strays or len(first) != len(second) else first

    def _repeats(self, counts: Comparison) -> bool:
        repeated, wanted = counts.extra.total(), counts.want.total()
        # Where samples look alike, the tail that one trainer drops may be among them.
        if len(counts.want) < wanted and repeated <= self._tail:
            return False
        return repeated > self._slack and not splits.is_padding(self._real, repeated, wanted)

    def _in_new_interpreters(self, wanted: list[Row], padding: int) -> Finding | None:
        """Forked ranks share a seed and the order of their sets, and a split may rely on either."""
        # That run has no workers, so it says the same for each cell of a test.
        known, digest = self._extra_runs.known, hash(frozenset(self._identity.keys(wanted)))
        if known.get(_SOUND_WHEN_NEW) == digest:
            return None
        try:
            if not self._overlaps(self._again(apart=True, fresh=True), wanted, padding):
                known[_SOUND_WHEN_NEW] = digest
                return None
            alike = self._again(apart=False, fresh=True)
        except evidence.Inconclusive as reason:
            self._caveats.append(f"the ranks were not tried as new interpreters: {reason}")
            return None
        if self._overlaps(alike, wanted, padding):
            counts = compare(alike.rows, wanted, self._identity)
            return self._duplicates(alike, counts, _ORDER_OF_A_SET)
        self._caveats.append("the ranks' shares overlap unless the script seeds them alike")
        return None

    def _overlaps(self, got: Ledger, wanted: list[Row], padding: int) -> bool:
        """New interpreters lack the test's monkeypatches, so they may read other data."""
        counts = compare(got.rows, wanted, self._identity)
        is_same_data = len(counts.strays) <= self._tail
        return is_same_data and counts.extra.total() > padding and self._repeats(counts)

    def _all_read_all(self) -> Finding | None:
        real = self._real
        if not all(rank.loader.sampling.reads_all for rank in real.group):
            return None
        if self._identity == BY_INDEX or splits.hold_one_dataset(real, self._extra_runs):
            return all_read_all(real)
        return None

    def _divided_twice(self) -> Finding | None:
        if self._identity == BY_INDEX:
            return None
        return _divided_twice(self._real, self._extra_runs, self._caveats)

    def _twins(self) -> Finding | None:
        if not any(ledger.twins(self._got, self._identity)):
            return None
        twins = next(ledger.twins(self._again(apart=True), self._identity), None)
        return twins and read_alike(self._real, self._identity, *twins)

    def _far_too_few(self) -> Finding | None:
        came, alone = len(self._got.rows), min(len(each.rows) for each in self._alone)
        is_far_shorter = self._got.is_far_shorter(*self._alone)
        if not is_far_shorter or splits.is_trimming(self._real, alone - came, alone):
            return None
        totals = f"The ranks gave {came:,} together, and one trainer at least {alone:,}."
        sentence = "no rank reads much of the data"
        return _finding("missing-samples", self._real, self._identity, sentence, totals)

    def _duplicates(self, got: Ledger, counts: Comparison, *notes: str) -> Finding:
        read = {process: set(self._identity.keys(rows)) for process, rows in got.shares.items()}
        rows = []
        for key, shown in counts.examples(counts.extra).items():
            readers = text.first_few([_process(each) for each in read if key in read[each]])
            rows.append(f"{shown}: {count(counts.have[key], 'time')}, by {readers}")
        by_rank = [
            {key for process, keys in read.items() if process[0] == rank.rank for key in keys}
            for rank in self._real.group
        ]
        is_across = any(one & other for one, other in itertools.combinations(by_rank, 2))
        who = "the ranks" if is_across else "the workers of each rank"
        sentence = f"{who} repeat {count(len(counts.extra), 'sample')}"
        found = self._counted("duplicate-samples", sentence, counts, text.block(*rows), *notes)
        # A library may divide a loader later, if it gives every rank everything.
        found._may_be_meant |= all(share == by_rank[0] for share in by_rank)
        return found

    def _missing(self, counts: Comparison) -> Finding:
        sentence = f"no rank reads {count(counts.lost.total(), 'sample')}"
        rows = counts.examples(counts.lost).values()
        return self._counted("missing-samples", sentence, counts, text.block(*rows))

    def _counted(self, code: str, sentence: str, counts: Comparison, *proof: str) -> Finding:
        came, wanted = counts.have.total(), counts.want.total()
        totals = f"The ranks gave {count(came, 'sample')}, and one trainer {wanted:,}."
        found = _finding(code, self._real, self._identity, sentence, totals, *proof)
        found.ids = counts.ids(counts.lost if code == "missing-samples" else counts.extra)
        # If one trainer's sampler repeats samples too, no count of them is the right one.
        found._may_be_meant = not self._real.loader.stream and len(counts.want) < wanted
        return found


def _finding(code: str, real: Trace, identity: Identity, sentence: str, *proof: str) -> Finding:
    """Until whole shares have been counted, what was seen may be meant."""
    return text.finding(
        code,
        real,
        sentence,
        *proof,
        fixes=[fixes.for_shares(real)],
        culprits=["dataset.__iter__" if real.loader.stream else "loader.sampler"],
        rank=None,
        _field=None if identity == BY_INDEX else identity.expression,
        _may_be_meant=True,
    )


def all_read_all(real: Trace) -> Finding:
    proof = "The ranks hold the same dataset, and the sampler of each gives all its indices."
    return _finding(
        "duplicate-samples", real, BY_INDEX, "every rank reads the whole dataset", proof
    )


def read_alike(
    real: Trace, identity: Identity, one: Process, other: Process, rows: list[Row]
) -> Finding:
    found = _finding(
        "duplicate-samples",
        real,
        identity,
        f"{_process(one)} and {_process(other)} read the same samples",
        f"Their first {len(rows):,} are equal, and in the same order:",
        text.block(*map(identity.show, rows[: evidence.EXAMPLES])),
    )
    found.ids = [row.id for row in rows[: ledger.MOST_LISTED] if row.id is not None]
    return found


def _process(process: Process) -> str:
    rank, worker = process
    return f"rank {rank}" if worker < 0 else f"rank {rank}'s worker {worker}"


# Ranks that each hold their own records, which a `DistributedSampler` then divides again.
#
# This is looked for where the samples cannot be counted: in a run that was cut short, or when a
# group of one gets only rank 0's records, as with a file for each rank.


def _divided_twice(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Finding | None:
    if not all(rank.loader.sampling.divides for rank in real.group):
        return None
    read = splits.probe(real, extra_runs)
    if not (read and _differ_by_rank(real, read)):
        return None
    field = next((name for name in read.telling if _names_records(read, name)), None)
    if field is None:
        # Made-up data and noise that is seeded by the rank look the same.
        caveats.append(f"it seems that {_SENTENCE}, but no field names the records")
        return None
    by_rank = enumerate([read.first, *read.others])
    rows = [f"rank {rank}: {evidence.show(samples[0], [field])}" for rank, samples in by_rank]
    proof = "The sampler leaves the rest to the other ranks. But for one index they have:"
    shown = text.block(*rows[: evidence.EXAMPLES])
    found = _finding("missing-samples", real, Identity([field]), _SENTENCE, proof, shown)
    found._is_divided_twice, found._may_be_meant = True, real.cut_short
    return found


def _differ_by_rank(real: Trace, read: splits.Probe) -> bool:
    """In every telling field, though each rank builds the same data every time."""
    if not read.telling or len(read.first) < evidence.FEWEST:
        return False
    if evidence.differences(evidence.samples_of(real, 0), read.first).keys() & read.telling:
        return False
    return all(
        evidence.differences(read.first, other).keys() >= set(read.telling) for other in read.others
    )


def _names_records(read: splits.Probe, field: str) -> bool:
    """Whether it is a text or a whole number, which no two samples of any ranks share."""
    samples = [sample for samples in (read.first, *read.others) for sample in samples]
    values = {sample[field] for sample in samples if field in sample}
    return len(values) == len(samples) and all(map(_is_name, values))


def _is_name(value: Fingerprint) -> bool:
    is_whole_number = value.kind == "number" and value.level is not None and value.level % 1 == 0
    return is_whole_number or value.kind == "text"
