"""A script's sampler that shuffles alike in every epoch.

Only passes that train are compared, where there are any. One that takes the data's mean rightly
has the order of the first epoch.
"""

from __future__ import annotations

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.ranks.scripts.loaders import name_of, requests_of, training_of
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def check(real: Trace, caveats: list[str]) -> Finding | None:
    sampling, training = real.loader.sampling, training_of(real)
    if real.loader.stream and sampling.takes_epoch and training:
        caveats.append(f"a frozen shuffle in the stream of {name_of(real)} would be missed")
    if real.loader.stream or not sampling.shuffler:
        return None
    epochs = [each.epoch for each in training] or [each.epoch for each in real.own_passes]
    epochs = [epoch for epoch in epochs if requests_of(real, epoch)]
    if len(epochs) < 2:
        if training and sampling.takes_epoch:
            caveats.append(
                f"{name_of(real)} trained for one epoch, so a frozen shuffle would be missed"
            )
        return None
    orders = [_repeated_order(rank, epochs) for rank in real.group]
    if not all(orders) or sum(map(len, orders)) < evidence.ENOUGH or all(map(_ascends, orders)):
        return None
    path, kind = sampling.shuffler
    own = text.listed(_repeated_order(real, epochs), 8)
    return text.finding(
        "frozen-shuffle",
        real,
        f"{path} ({kind}) shuffles alike in every epoch",
        f"Passes {epochs[0]} and {epochs[1]} both give rank {real.rank} the indices {own}.",
        *_fix(sampling.takes_epoch),
        culprits=[path],
        without_workers=True,
        rank=None,
    )


def _repeated_order(rank: Trace, epochs: list[int]) -> list[object]:
    """Empty if the order of any of these epochs is another."""
    first, *later = (requests_of(rank, epoch) for epoch in epochs)
    pairs = [(first[place], other[place]) for other in later for place in other if place in first]
    if any(one != other for one, other in pairs):
        return []
    return [index for place in first if place in later[0] for index in first[place]]


def _ascends(order: list[object]) -> bool:
    numbers = [index for index in order if isinstance(index, int)]
    return numbers == order and numbers == sorted(numbers)


def _fix(takes_epoch: str | None) -> tuple[str, ...]:
    if not takes_epoch:
        return ("Fix: Seed the shuffle with the epoch's number, and with the same on every rank.",)
    return (
        "Fix: Call this before each epoch, on every rank:",
        text.code(f"{takes_epoch}.set_epoch(epoch)"),
        "If the script does, then the seed of the shuffle does not depend on the epoch.",
    )
