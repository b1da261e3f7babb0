"""Ranks that give different numbers of batches, so that training waits for ever at an epoch's end.

The batches that came are counted, since `len()` can be equal where they are not.
"""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.fixes import ranks as fixes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.progress import PassDone


def check(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Finding | None:
    by_rank = [[done for done in rank.passes if done.loader == real.current] for rank in real.group]
    for passes in zip(*by_rank, strict=False):
        counts = [_batches(rank, done) for rank, done in zip(real.group, passes, strict=True)]
        ended = [batches for batches, is_exact in counts if is_exact]
        if ended and max(batches for batches, _ in counts) > min(ended):
            return _finding(real, passes[0].epoch, counts)
    return None


def _batches(rank: Trace, done: PassDone) -> tuple[int, bool]:
    """And whether there are no more. Only the length of torch's own samplers is trusted."""
    if done.cut_short and rank.loader.length and not rank.loader.stream:
        return rank.loader.length, True
    return done.batches, not done.cut_short


def _finding(real: Trace, epoch: int, counts: list[tuple[int, bool]]) -> Finding:
    shown = [
        f"{batches:,}" if is_exact else f"at least {batches:,}" for batches, is_exact in counts
    ]
    first = min(range(len(counts)), key=lambda rank: counts[rank][0])
    return text.finding(
        "uneven-ranks",
        real,
        f"rank {first} runs out of batches before the others, so training would hang",
        text.block(*(f"rank {rank}: {many} batches" for rank, many in enumerate(shown))),
        f"That is in epoch {epoch}. A rank that still has a batch waits in its all-reduce for the "
        "one that has none.",
        *fixes.for_uneven(real),
        rank=first,
    )
