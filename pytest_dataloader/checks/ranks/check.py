"""The checks across ranks, from the one that needs no extra run to those that need most."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.ranks import draws, fixes, shares, shuffle
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.objects.loaders.sources import purpose_of
from pytest_dataloader.protocol.progress import PassDone


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [
        ComparingCheck(
            (
                "uneven-ranks",
                "duplicate-samples",
                "missing-samples",
                "frozen-shuffle",
                "duplicate-randomness",
            ),
            compare_ranks,
            order=15,
            applies=_is_in_every_rank,
        )
    ]


def _is_in_every_rank(real: Trace) -> bool:
    has_loader = all(real.current in rank.loaders for rank in real.group)
    if "uneven-ranks" in real.plan.unsought:
        return False
    # A script's ranks have checks of their own.
    return bool(real.others and real.plan.record and not real.member) and has_loader


def _unless_evaluating(found: Finding | None, real: Trace, caveats: list[str]) -> Finding | None:
    """Healthy code often evaluates all the data on every rank, in a fixed order.

    Samples that no rank reads skew a metric too, so a loader's name does not excuse those.
    """
    evaluates = purpose_of(real.loader.label or "") != "train"
    if found and evaluates and found.code != "missing-samples":
        caveats.append(f"in {real.loader.label}, {found.first_line}")
        return None
    return found


def compare_ranks(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    for rule in (_uneven_counts, shuffle.check, shares.check, draws.check):
        if found := rule(real, extra_runs, caveats):
            found._between_ranks = True
            found.basis, found.surfaced_as = "compared", "no error"
            # These checks make no run that would show whether the workers matter.
            found.without_workers = found.without_workers or not real.loader.workers or None
        yield _unless_evaluating(found, real, caveats)


# Ranks that give different numbers of batches, so that training waits for ever at an epoch's end.
#
# The batches that came are counted, since `len()` can be equal where they are not.


def _uneven_counts(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Finding | None:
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
        fixes=[fixes.for_uneven(real)],
        notes=["A loop inside model.join() allows uneven ranks; there, ignore this finding."],
        rank=first,
        _may_be_meant=not real.loader.stream,
    )
