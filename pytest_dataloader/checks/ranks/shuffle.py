"""A shuffle that is the same in every epoch, as a rule because nothing calls `set_epoch`.

One order is a fault only where a shuffle was asked for. A sampler says so itself. A stream does
not, so an extra run calls its `set_epoch` and sees whether the order then changes.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.evidence import mostly_distinct, values
from pytest_dataloader.checks.ranks import fixes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay

_STREAMED = 256


def check(real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> Finding | None:
    if real.plan.settings.epochs < 2:
        return None
    if real.loader.stream:
        return _of_stream(real, extra_runs)
    return of_sampler(real, [0, 1])


def of_sampler(real: Trace, epochs: list[int]) -> Finding | None:
    sampling = real.loader.sampling
    orders = {rank.rank: _repeated_order(rank, epochs) for rank in real.group}
    if not (sampling.shuffler and all(orders.values())):
        return None
    if sum(map(len, orders.values())) < evidence.ENOUGH or all(map(_ascends, orders.values())):
        return None
    path, kind = sampling.shuffler
    indices = text.listed(orders[real.rank], 8)
    begins = f"Epochs {epochs[0]} and {epochs[1]} both begin with the indices {indices}."
    return _finding(real, f"{path} ({kind})", path, begins)


def _repeated_order(rank: Trace, epochs: list[int]) -> list[object]:
    """Empty if the order of any of these epochs is another."""
    first, *later = (evidence.requests_of(rank, epoch) for epoch in epochs)
    if any(first[place] != other[place] for other in later for place in other.keys() & first):
        return []
    return [index for place in first if place in later[0] for index in first[place]]


def _ascends(order: list[object]) -> bool:
    numbers = [index for index in order if isinstance(index, int)]
    return numbers == order and numbers == sorted(numbers)


def _of_stream(real: Trace, extra_runs: evidence.ExtraRuns) -> Finding | None:
    if not real.loader.sampling.takes_epoch:
        return None
    first, second = (evidence.samples_of(real, epoch) for epoch in (0, 1))
    if min(len(first), len(second)) < evidence.ENOUGH:
        return None
    changed = evidence.differences(first, second)
    frozen = [name for name in first[0] if name not in changed]
    if not (frozen := [name for name in frozen if mostly_distinct(values(first, name))]):
        return None
    replay = Replay((Pass(0), Pass(1)), Record(0, _STREAMED))
    batches = _STREAMED // (real.loader.batch_size or 1) + 1
    told, untold = (
        _changes(extra_runs.run_group(replace(replay, experiment=each), batches=batches))
        for each in (Experiment(sets_epoch=True), Experiment())
    )
    # Where the order changes with no workers anyway, it is the workers' copies that are stale.
    if not (field := next((name for name in frozen if name in told - untold), None)):
        return None
    proof = f"{field} comes in one order in epochs 0 and 1, and in two when set_epoch is called."
    found = _finding(real, "loader.dataset", "loader.dataset", proof)
    found._field = field
    return found


def _changes(run: Trace) -> set[str]:
    first, second = (evidence.samples_of(run, epoch) for epoch in (0, 1))
    return set(evidence.differences(first, second))


def _finding(real: Trace, name: str, path: str, proof: str) -> Finding:
    return text.finding(
        "frozen-shuffle",
        real,
        f"{name} shuffles alike in every epoch",
        proof,
        fixes=[fixes.for_frozen_shuffle(real.loader.sampling)],
        culprits=[path],
        without_workers=True,
        rank=None,
    )
