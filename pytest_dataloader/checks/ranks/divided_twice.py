"""Ranks that each hold their own records, which a `DistributedSampler` then divides again.

`shares` asks this where it cannot count what was read: in a run that was cut short, or when a group
of one gets only rank 0's records, as with a file for each rank.
"""

from __future__ import annotations

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.fixes import ranks as fixes
from pytest_dataloader.checks.ranks import keys
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import Fingerprint

_SENTENCE = "each rank holds its own records, and its DistributedSampler reads only a part of those"


def check(real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> Finding | None:
    if not all(rank.loader.sampling.divides for rank in real.group):
        return None
    read = keys.probe(real, extra_runs)
    if not (read and _differ_by_rank(real, read)):
        return None
    field = next((name for name in read.telling if _names_records(read, name)), None)
    if field is None:
        # Made-up data and noise that is seeded by the rank look the same.
        caveats.append(f"it seems that {_SENTENCE}, but no field names the records")
        return None
    by_rank = enumerate([read.first, *read.others])
    rows = [f"rank {rank}: {evidence.show(samples[0], [field])}" for rank, samples in by_rank]
    found = text.finding(
        "missing-samples",
        real,
        _SENTENCE,
        "The sampler leaves the rest to the other ranks. But for one index they have:",
        text.block(*rows[: evidence.EXAMPLES]),
        *fixes.for_shares(real),
        culprits=["loader.sampler"],
        rank=None,
    )
    found._field, found._is_divided_twice = field, True
    return found


def _differ_by_rank(real: Trace, read: keys.Probe) -> bool:
    """In every telling field, though each rank builds the same data every time."""
    if not read.telling or len(read.first) < evidence.FEWEST:
        return False
    if evidence.differences(evidence.samples_of(real, 0), read.first).keys() & read.telling:
        return False
    return all(
        evidence.differences(read.first, other).keys() >= set(read.telling) for other in read.others
    )


def _names_records(read: keys.Probe, field: str) -> bool:
    """Whether it is a text or a whole number, which no two samples of any ranks share."""
    samples = [sample for samples in (read.first, *read.others) for sample in samples]
    values = {sample[field] for sample in samples if field in sample}
    return len(values) == len(samples) and all(map(_is_name, values))


def _is_name(value: Fingerprint) -> bool:
    is_whole_number = value.kind == "number" and value.level is not None and value.level % 1 == 0
    return is_whole_number or value.kind == "text"
