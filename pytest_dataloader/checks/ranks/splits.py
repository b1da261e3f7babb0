"""What is known of the way that ranks divide their data: whether they hold one dataset, and how
many samples a healthy split may repeat or drop to give every rank the same number.
"""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dataloader.checks import evidence, ledger
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Pass, Replay, keys_in
from pytest_dataloader.protocol.samples import Fingerprints

_PROBED_SAMPLES = 16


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
        order.append(evidence.request_for(real, fetch))
        if len(order) * len(fetch.samples) >= _PROBED_SAMPLES:
            break
    seed = real.plan.settings.seed
    passes = tuple(Pass(0, tuple(order), each) for each in (seed, seed + evidence.OTHER_SEED))
    try:
        run = extra_runs.run_group(Replay(passes, evidence.RECORD_ALL))
    except evidence.Inconclusive:
        return None
    first, reseeded = evidence.samples_of(run, 0), evidence.samples_of(run, 1)
    noisy = evidence.differences(first, reseeded)
    telling = [name for name in ledger.varying(first) if name not in noisy]
    return Probe(first, [evidence.samples_of(rank, 0) for rank in run.others], telling)


def hold_one_dataset(real: Trace, extra_runs: evidence.ExtraRuns) -> bool:
    """Whether an index stands for one record, and for the same one on every rank."""
    lengths = {rank.dataset_lengths.get(rank.current) for rank in real.group}
    if len(lengths) > 1 or not (read := probe(real, extra_runs)):
        return False
    are_alike = not any(evidence.differences(read.first, other) for other in read.others)
    # An object carries its record's name with it, so it needs no field that follows it.
    return are_alike and (bool(read.telling) or has_object_keys(real))


def has_object_keys(real: Trace) -> bool:
    return any(keys_in(fetch.request) for fetch in evidence.fetches(real, 0))


def _multiples(real: Trace) -> list[int]:
    """A split rounds the data to one of these."""
    ranks, info = len(real.group), real.loader
    shards = [ranks, ranks * max(1, info.workers)] if info.stream else [ranks]
    return [*shards, *(each * (info.batch_size or 1) for each in shards)]


def _spare_batches(real: Trace) -> int:
    """A batch sampler evens out a last round of batches, whose sizes only it knows."""
    batches = [batch for rank in real.group for batch in rank.batches]
    sizes = [len(key.members) for batch in batches for key in keys_in(list(batch.indices))]
    if real.loader.batch_size is None and real.loader.batched:
        sizes += [len(batch.indices) for batch in batches]
    return max(0, len(real.group) * max(sizes, default=0) - 1)


def tail(real: Trace) -> int:
    """The most that one trainer with no workers leaves unread, because of drop_last."""
    return (real.loader.batch_size or 1) - 1 if real.loader.sampling.drop_last else 0


def is_padding(real: Trace, repeated: int, total: int) -> bool:
    if real.loader.sampling.drop_last:
        # `total` is then not known exactly.
        return repeated < len(real.group)
    return repeated <= _spare_batches(real) or any(repeated == -total % n for n in _multiples(real))


def is_trimming(real: Trace, lost: int, total: int) -> bool:
    if real.loader.sampling.drop_last:
        return lost < max(_multiples(real)) + len(real.group)
    return lost <= _spare_batches(real) or any(lost == total % n for n in _multiples(real))
