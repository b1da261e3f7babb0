"""How many samples a healthy split may repeat or drop, to give every rank the same number."""

from __future__ import annotations

from pytest_dataloader.checks.trace import Trace


def _multiples(real: Trace) -> list[int]:
    """A split rounds the data to one of these."""
    ranks, info = len(real.group), real.loader
    seats = [ranks, ranks * max(1, info.workers)] if info.stream else [ranks]
    return [*seats, *(each * (info.batch_size or 1) for each in seats)]


def _spare_batches(real: Trace) -> int:
    """A batch sampler evens out a last round of batches, whose sizes only it knows."""
    if real.loader.batch_size is not None or not real.loader.batched:
        return 0
    sizes = (len(batch.indices) for rank in real.group for batch in rank.batches)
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
