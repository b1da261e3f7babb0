"""Samples that several ranks read, or none.

Together the ranks must read what the same source gives in a group of one. In a run that was cut
short, overlap proves nothing, so only equal sequences count there.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.fixes import ranks as fixes
from pytest_dataloader.checks.ranks import divided_twice, keys, remainders
from pytest_dataloader.checks.ranks.keys import Content, Ids, Indices, Key, Keys, Shares
from pytest_dataloader.checks.streams.identity import Identity
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay

#: A group of one fingerprints at most this many samples. After a cut run it reads only the least.
_LEAST_READ, _MOST_READ = 256, 16_384
#: A length may be random, so then a group of one must give this many times as much.
_MUCH_LONGER = 1.5
_MOST_LISTED = 1000
_ORDER_OF_A_SET = (
    "It shows only when each rank is a new interpreter, as under torchrun. Each then has its own "
    "order for a set of strings, and its own unseeded generators. Sort the records before "
    "the split."
)


def check(real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> Finding | None:
    if why := _why_not_comparable(real):
        caveats.append(f"the ranks' shares were not compared, since {why}")
        return None
    return _Comparison(real, extra_runs, caveats).judge()


def _why_not_comparable(real: Trace) -> str | None:
    info = real.loader
    if info.sampling.reads_all and info.sampling.is_ours:
        return "the source is a dataset: give the loader, with its sampler"
    if info.sampling.reads_all and info.sampling.of_data_module:
        return "Lightning adds the sampler later: check the training script"
    for rank in real.group:
        done = keys.first_pass(rank)
        ahead = info.in_flight if done.cut_short else 0
        if len(Indices().fetches(rank)) > done.batches + ahead:
            return "a wrapper gives the loop fewer batches than its loader reads"
    return None


def _counted(shares: Shares) -> Counter[Key]:
    return Counter(itertools.chain.from_iterable(shares.values()))


class _Comparison:
    def __init__(self, real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> None:
        self._real, self._extra_runs, self._caveats = real, extra_runs, caveats
        self._batches = max(keys.first_pass(rank).batches for rank in real.group)
        self._keys = self._best_keys()

    def _best_keys(self) -> Keys:
        real = self._real
        if real.ids:
            return Ids()
        if Content().is_whole(real) and self._content.is_trusted:
            return self._content
        if keys.hold_one_dataset(real, self._extra_runs):
            return Indices()
        return self._content

    @functools.cached_property
    def _content(self) -> Content:
        first, second = (evidence.samples_of(run, 0) for run in self._alone)
        are_whole = all(map(Content().is_whole, self._alone)) and len(first) == len(second)
        # With drop_last, two shuffles leave out different samples.
        whole = are_whole and not self._real.loader.sampling.drop_last
        identity = Identity.of(first, second, whole=whole)
        return Content(identity.fields if identity.trusted else None)

    @functools.cached_property
    def _alone(self) -> list[Trace]:
        """Two runs of a group of one, which differ in all that is random."""
        real, ranks = self._real, len(self._real.group)
        # Far more than the ranks gave together, since they may have lost most of the data.
        batches = 2 * ranks * ranks * (self._batches + 2)
        if any(keys.first_pass(rank).cut_short for rank in real.group):
            batches = _LEAST_READ // (real.loader.batch_size or 1) + 2
        return [
            self._extra_runs.run_group(
                Replay((Pass(0),), Record(_MOST_READ, _MOST_READ), experiment),
                batches=batches,
                alone=True,
            )
            for experiment in (Experiment(), Experiment(seeds_apart=True, perturb=True))
        ]

    def _again(self, *, apart: bool, fresh: bool = False) -> Shares:
        """New interpreters are slow to start, so they are spared the workers."""
        real = self._real
        replay = Replay((Pass(0),), real.plan.record, Experiment(seeds_apart=apart))
        start = real.start if real.loader.workers and not fresh else "main"
        batches = real.plan.settings.batches
        run = self._extra_runs.run_group(replay, start=start, batches=batches, fresh=fresh)
        return self._keys.shares(run)

    def judge(self) -> Finding | None:
        shares = self._keys.shares(self._real)
        if not self._keys.is_whole(self._real):
            self._caveats.append("the ranks' shares were not compared to their ends")
            return self._all_read_all() or self._twins(shares) or self._divided_twice()
        have = _counted(shares)
        if not (want := self._wanted(have)):
            self._caveats.append(
                "the ranks' samples cannot be matched with one trainer's, so repeats and gaps "
                "would be missed"
            )
            return self._twins(shares) or self._far_too_few(have) or self._divided_twice()
        if self._repeats(have, want):
            if self._repeats(_counted(self._again(apart=True)), want):
                return self._duplicates(shares, want)
            self._caveats.append("the ranks read the same samples if they are seeded alike")
            return None
        lost = want - have
        # With drop_last, the ranks may have read what the group of one left out.
        shortfall = lost.total() - len(have.keys() - want.keys())
        if shortfall > 0 and not remainders.is_trimming(self._real, shortfall, want.total()):
            return self._missing(have, want)
        if padding := _extra(have, want).total():
            self._caveats.append(
                f"padding repeats {count(padding, 'sample')} to even out the ranks, which skews "
                "a metric that is averaged over them"
            )
        return self._in_new_interpreters(want)

    def _wanted(self, have: Counter[Key]) -> Counter[Key] | None:
        """What the ranks should read together. None if that is random, or cannot be told."""
        length = self._real.dataset_lengths.get(self._real.current)
        if isinstance(self._keys, Indices) and length and len(have) == length:
            once = Counter(have.keys())
            if not self._repeats(have, once):
                return once
        if not (self._keys.is_trusted and all(map(self._keys.is_whole, self._alone))):
            return None
        first, second = (_counted(self._keys.shares(run)) for run in self._alone)
        tail = remainders.tail(self._real)
        is_stable = (first - second).total() <= tail and first.total() == second.total()
        return first if is_stable and len(have.keys() - first.keys()) <= tail else None

    def _repeats(self, have: Counter[Key], want: Counter[Key]) -> bool:
        repeated = _extra(have, want).total()
        # Where samples look alike, the tail that one trainer drops may be among them.
        if len(want) < want.total() and repeated <= remainders.tail(self._real):
            return False
        return bool(repeated) and not remainders.is_padding(self._real, repeated, want.total())

    def _in_new_interpreters(self, want: Counter[Key]) -> Finding | None:
        """Forked ranks share a seed and the order of their sets, and a split may rely on either."""
        try:
            if not self._overlaps(self._again(apart=True, fresh=True), want):
                return None
            alike = self._again(apart=False, fresh=True)
        except evidence.Inconclusive as reason:
            self._caveats.append(f"the ranks were not tried as new interpreters: {reason}")
            return None
        if self._overlaps(alike, want):
            return self._duplicates(alike, want, _ORDER_OF_A_SET)
        self._caveats.append("the ranks' shares overlap unless the script seeds them alike")
        return None

    def _overlaps(self, shares: Shares, want: Counter[Key]) -> bool:
        """New interpreters lack the test's monkeypatches, so they may read other data."""
        have = _counted(shares)
        is_same_data = len(have.keys() - want.keys()) <= remainders.tail(self._real)
        is_more = _extra(have, want).total() > self._padding(want)
        return is_same_data and is_more and self._repeats(have, want)

    def _padding(self, want: Counter[Key]) -> int:
        return _extra(_counted(self._keys.shares(self._real)), want).total()

    def _all_read_all(self) -> Finding | None:
        real = self._real
        if not all(rank.loader.sampling.reads_all for rank in real.group):
            return None
        if not (isinstance(self._keys, Indices) or keys.hold_one_dataset(real, self._extra_runs)):
            return None
        proof = "The ranks hold the same dataset, and the sampler of each gives all its indices."
        return self._finding("duplicate-samples", "every rank reads the whole dataset", [], proof)

    def _divided_twice(self) -> Finding | None:
        if isinstance(self._keys, Indices):
            return None
        return divided_twice.check(self._real, self._extra_runs, self._caveats)

    def _twins(self, shares: Shares) -> Finding | None:
        if not (_equal_sequences(shares) and (twins := _equal_sequences(self._again(apart=True)))):
            return None
        one, other, common = twins
        return self._finding(
            "duplicate-samples",
            f"{_process(one)} and {_process(other)} read the same samples",
            common,
            f"Their first {len(common):,} are equal, and in the same order:",
            text.block(*(key.shown for key in common[: evidence.EXAMPLES])),
        )

    def _far_too_few(self, have: Counter[Key]) -> Finding | None:
        alone = min(_counted(self._keys.shares(run)).total() for run in self._alone)
        if alone < _MUCH_LONGER * have.total() + evidence.FEWEST:
            return None
        if remainders.is_trimming(self._real, alone - have.total(), alone):
            return None
        counts = f"The ranks gave {have.total():,} together, and one trainer at least {alone:,}."
        return self._finding("missing-samples", "no rank reads much of the data", [], counts)

    def _duplicates(self, shares: Shares, want: Counter[Key], *notes: str) -> Finding:
        have = _counted(shares)
        extra = _extra(have, want)
        rows = []
        for key in itertools.islice(extra, evidence.EXAMPLES):
            readers = [_process(process) for process, read in shares.items() if key in read]
            rows.append(f"{key.shown}: {count(have[key], 'time')}, by {text.first_few(readers)}")
        by_rank = [set(_counted(_of_rank(shares, rank.rank))) for rank in self._real.group]
        is_across = any(one & other for one, other in itertools.combinations(by_rank, 2))
        who = "the ranks" if is_across else "the workers of each rank"
        sentence = f"{who} repeat {count(len(extra), 'sample')}"
        counts = _counts(have, want)
        return self._finding(
            "duplicate-samples", sentence, extra, counts, text.block(*rows), *notes
        )

    def _missing(self, have: Counter[Key], want: Counter[Key]) -> Finding:
        lost = want - have
        rows = [key.shown for key in itertools.islice(lost, evidence.EXAMPLES)]
        sentence = f"no rank reads {count(lost.total(), 'sample')}"
        counts = _counts(have, want)
        return self._finding("missing-samples", sentence, lost, counts, text.block(*rows))

    def _finding(self, code: str, sentence: str, at_fault: Iterable[Key], *proof: str) -> Finding:
        real = self._real
        culprit = "dataset.__iter__" if real.loader.stream else "loader.sampler"
        found = text.finding(
            code, real, sentence, *proof, *fixes.for_shares(real), culprits=[culprit], rank=None
        )
        if isinstance(self._keys, Ids):
            found.ids = [str(key.value) for key in itertools.islice(at_fault, _MOST_LISTED)]
            found._field = "sample_id(sample)"
        if isinstance(self._keys, Content):
            found._field = self._keys.fields[0] if self._keys.fields else "sample"
        return found


def _extra(have: Counter[Key], want: Counter[Key]) -> Counter[Key]:
    return have - (want | Counter(have.keys()))


def _counts(have: Counter[Key], want: Counter[Key]) -> str:
    return f"The ranks gave {count(have.total(), 'sample')}, and one trainer {want.total():,}."


def _of_rank(shares: Shares, rank: int) -> Shares:
    return {process: read for process, read in shares.items() if process[0] == rank}


def _process(process: tuple[int, int]) -> str:
    rank, worker = process
    return f"rank {rank}" if worker < 0 else f"rank {rank}'s worker {worker}"


def _equal_sequences(shares: Shares) -> tuple[tuple[int, int], tuple[int, int], list[Key]] | None:
    for (one, read), (other, also_read) in itertools.combinations(shares.items(), 2):
        common = read[: len(also_read)]
        if common == also_read[: len(read)] and len(set(common)) >= evidence.ENOUGH:
            return one, other, common
    return None
