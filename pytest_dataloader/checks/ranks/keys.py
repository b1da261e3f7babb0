"""Says which samples each rank read in its first epoch, by whatever tells samples apart best.

The user's ids are exact. Content comes next, since ranks that each hold their own share ask for the
same indices and get different rows. Indices serve only where all ranks hold the same dataset.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from pytest_dataloader.checks import evidence
from pytest_dataloader.checks.indexed import requests
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Pass, Replay
from pytest_dataloader.protocol.progress import PassDone
from pytest_dataloader.protocol.samples import Fingerprints

_PROBED_SAMPLES = 16


@dataclass(frozen=True)
class Key:
    """One sample."""

    value: Hashable
    shown: str = field(compare=False)


#: The samples that each loading process read, in order, by its rank and worker.
Shares = dict[tuple[int, int], list[Key]]


def first_pass(rank: Trace) -> PassDone:
    own = (done for done in rank.passes if done.loader == rank.current)
    return next(own, PassDone(rank.current, 0, 0, cut_short=True))


class Keys:
    """A way to tell samples apart."""

    #: Whether two equal keys are surely the same sample, and two others surely not.
    is_trusted = True

    def fetches(self, rank: Trace) -> list[tuple[int, list[Key]]]:
        """The worker and the samples of each fetch that is known."""
        raise NotImplementedError

    def shares(self, trace: Trace) -> Shares:
        shares: Shares = {}
        for rank in trace.group:
            for worker, keys in self.fetches(rank):
                shares.setdefault((rank.rank, worker), []).extend(keys)
        return shares

    def is_whole(self, trace: Trace) -> bool:
        """Whether every rank reached its epoch's end, and all that it read is known."""
        return all(
            not first_pass(rank).cut_short and len(self.fetches(rank)) >= first_pass(rank).batches
            for rank in trace.group
        )


class Ids(Keys):
    def fetches(self, rank: Trace) -> list[tuple[int, list[Key]]]:
        events = sorted((each for each in rank.ids if each.ids), key=lambda each: each.place)
        return [(e.place.worker, [Key(name, f"id {name}") for name in e.ids]) for e in events]


class Indices(Keys):
    def fetches(self, rank: Trace) -> list[tuple[int, list[Key]]]:
        own = (b for b in rank.batches if (b.place.loader, b.place.epoch) == (rank.current, 0))
        return [
            (batch.place.worker, [self.key(index) for index in batch.indices])
            for batch in sorted(own, key=lambda each: each.place)
        ]

    @staticmethod
    def key(index: object) -> Key:
        return Key(repr(index), f"dataset[{index!r}]")


class Content(Keys):
    def __init__(self, fields: list[str] | None = None) -> None:
        """Without the fields that identify a sample, all are used, and are not trusted."""
        self.fields, self.is_trusted = fields, fields is not None

    def fetches(self, rank: Trace) -> list[tuple[int, list[Key]]]:
        events = [each for each in evidence.fetches(rank, 0) if each.samples]
        return [(each.place.worker, list(map(self._key, each.samples))) for each in events]

    def _key(self, sample: Fingerprints) -> Key:
        fields = self.fields or list(sample)
        digests = tuple(evidence.digest(sample, name) for name in fields)
        return Key(digests, evidence.show(sample, fields) if fields else "an empty sample")

    def is_whole(self, trace: Trace) -> bool:
        """The last fetch that was recorded may be only a part of its batch."""
        record = trace.plan.record
        most = (record.streamed if trace.loader.stream else record.indexed) if record else 0
        return super().is_whole(trace) and all(len(k) < most for k in self.shares(trace).values())


@dataclass(frozen=True)
class Probe:
    """What each rank gave when all read rank 0's first indices, with one seed."""

    first: list[Fingerprints]
    others: list[list[Fingerprints]]
    #: The fields that follow the index and no seed. A dataset that draws its records has none.
    telling: list[str]


def probe(real: Trace, extra_runs: evidence.ExtraRuns) -> Probe | None:
    fetches = evidence.fetches(real, 0)
    if real.loader.stream or not fetches:
        return None
    order = []
    for fetch in fetches:
        order.append(requests.for_samples(real, fetch))
        if len(order) * len(fetch.samples) >= _PROBED_SAMPLES:
            break
    seed = real.plan.settings.seed
    passes = tuple(Pass(0, tuple(order), each) for each in (seed, seed + evidence.OTHER_SEED))
    try:
        run = extra_runs.run_group(Replay(passes, requests.RECORD_ALL))
    except evidence.Inconclusive:
        return None
    first, reseeded = evidence.samples_of(run, 0), evidence.samples_of(run, 1)
    noisy = evidence.differences(first, reseeded)
    stable = [name for name in next(iter(first), ()) if name not in noisy]
    telling = [name for name in stable if len({evidence.digest(s, name) for s in first}) > 1]
    return Probe(first, [evidence.samples_of(rank, 0) for rank in run.others], telling)


def hold_one_dataset(real: Trace, extra_runs: evidence.ExtraRuns) -> bool:
    """Whether an index stands for one record, and for the same one on every rank."""
    lengths = {rank.dataset_lengths.get(rank.current) for rank in real.group}
    if len(lengths) > 1 or not (read := probe(real, extra_runs)):
        return False
    are_alike = not any(evidence.differences(read.first, other) for other in read.others)
    return are_alike and bool(read.telling)
