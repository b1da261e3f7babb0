"""Whether a script's ranks read the same samples in their first pass.

Each rank has a seed of its own, so what is alike in them is the script's doing. A split is taken
for sound only where the indices show it. Where they do not, a caveat says what would be missed.
"""

from __future__ import annotations

import itertools
from collections import Counter

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.fixes import ranks as fixes
from pytest_dataloader.checks.ranks import keys, remainders
from pytest_dataloader.checks.ranks.keys import Content, Indices, Key
from pytest_dataloader.checks.ranks.scripts.loaders import name_of, training_of
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count

_BY_HAND = "If the script itself takes each rank's part out of every batch, ignore this finding."


def check(real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> Finding | None:
    if _indices_are_divided(real):
        return None
    if found := _equal_sequences(real) or _all_read_all(real, extra_runs):
        return found
    if shared := _shared(real):
        caveats.append(f"the ranks read {count(shared, 'equal sample')} from {name_of(real)}")
    elif training_of(real):
        caveats.append(
            f"the ranks' shares of {name_of(real)} were not counted, so repeats and gaps would be "
            "missed; `check` with world_size counts them"
        )
    return None


def _indices_are_divided(real: Trace) -> bool:
    """Whether the ranks took different indices of datasets of one length, and left none out."""
    lengths = {rank.dataset_lengths.get(rank.current) for rank in real.group}
    if real.loader.stream or len(lengths) > 1:
        return False
    read = Counter(itertools.chain.from_iterable(Indices().shares(real).values()))
    repeated = read.total() - len(read)
    if not read or repeated >= len(real.group) * (real.loader.batch_size or 1):
        return False
    if repeated and 2 * repeated >= read.total():
        return False
    is_whole = all(keys.first_pass(rank).is_whole for rank in real.group) and Indices().is_whole(
        real
    )
    if not (is_whole and (length := lengths.pop())):
        return True
    return len(read) >= length or remainders.is_trimming(real, length - len(read), length)


def _equal_sequences(real: Trace) -> Finding | None:
    for (one, read), (other, also) in itertools.combinations(Content().shares(real).items(), 2):
        common = read[: len(also)]
        if one[0] != other[0] and common == also[: len(read)]:
            if len(set(common)) >= evidence.ENOUGH:
                return _finding(
                    real,
                    f"rank {one[0]} and rank {other[0]} read the same samples",
                    f"The first {len(common):,} of a process in each are equal, and in one order:",
                    text.block(*(key.shown for key in common[: evidence.EXAMPLES])),
                )
    return None


def _all_read_all(real: Trace, extra_runs: evidence.ExtraRuns) -> Finding | None:
    if not all(rank.loader.sampling.reads_all for rank in real.group):
        return None
    # The next question costs a run, which is not worth it for a caveat that is known already.
    if not training_of(real) and _shared(real):
        return None
    if not keys.hold_one_dataset(real, extra_runs):
        return None
    proof = "The ranks hold the same dataset, and the sampler of each gives all its indices."
    return _finding(real, "every rank reads the whole dataset", proof)


def _shared(real: Trace) -> int:
    """How many samples several ranks read, where that is more than padding or chance explains."""
    by_rank: list[list[Key]] = [
        [key for _, fetched in Content().fetches(rank) for key in fetched] for rank in real.group
    ]
    if any(len(set(read)) < len(read) for read in by_rank):
        return 0
    readers = Counter(itertools.chain.from_iterable(by_rank))
    shared = sum(many > 1 for many in readers.values())
    return shared if shared >= max(evidence.ENOUGH, len(by_rank)) else 0


def _finding(real: Trace, sentence: str, *proof: str) -> Finding:
    culprit = "dataset.__iter__" if real.loader.stream else "loader.sampler"
    parts = (*proof, *fixes.for_shares(real), _BY_HAND)
    return text.finding("duplicate-samples", real, sentence, *parts, culprits=[culprit], rank=None)
