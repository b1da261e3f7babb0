"""The check for map-style datasets, which tries its rules from the likeliest fault on.

Every rule starts from one reference: a run with no workers that reads the recorded indices again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks import evidence, mutation, stale
from pytest_dataloader.checks.indexed import requests
from pytest_dataloader.checks.indexed.comparison import Comparison
from pytest_dataloader.checks.indexed.twins import Twins
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass

#: Of each worker's epoch. More are recorded only for the checks across ranks.
_MOST_COMPARED = 64


def _has_indexed_workers(real: Trace) -> bool:
    return bool(real.plan.record and real.loader.workers) and not real.loader.stream


@on_extra_runs(
    20,
    "stale-worker-state",
    "duplicate-randomness",
    "frozen-randomness",
    "data-mismatch",
    applies=_has_indexed_workers,
)
def compare_indexed(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    real = evidence.cut_to(real, _MOST_COMPARED)
    epochs = evidence.epochs_of(real)
    if not epochs:
        if real.delivered:
            caveats.append("the sampler's indices are not plain data, so samples were not compared")
        return
    if _matches_an_earlier_cell(real, extra_runs):
        return
    reference = _run_reference(real, extra_runs)
    extra_runs.known.update(evidence.by_index(reference, 0))
    yield stale.check(real, reference, extra_runs)
    suspects = _suspect_generators(real)
    if _may_repeat_draws(real, reference, suspects):
        yield _unless_mutated(Twins(real, extra_runs, suspects).check(), real, extra_runs)
    # A later epoch can bring a new mismatch only if something changes the dataset in between.
    if not extra_runs.has_before_epoch:
        epochs = epochs[:1]
    for epoch in epochs:
        yield Comparison(real, reference, extra_runs, epoch).check(caveats)


def _unless_mutated(
    found: Finding | None, real: Trace, extra_runs: evidence.ExtraRuns
) -> Finding | None:
    """Data that reading spoils also changes between epochs only where there are no workers."""
    if found and found.code == "frozen-randomness" and not found._generators:
        return mutation.find(real, extra_runs) or found
    return found


def _matches_an_earlier_cell(real: Trace, extra_runs: evidence.ExtraRuns) -> bool:
    if evidence.epochs_of(real) != [0] or evidence.moved(real):
        return False
    return evidence.by_index(real, 0).items() <= extra_runs.known.items()


def _run_reference(real: Trace, extra_runs: evidence.ExtraRuns) -> Trace:
    passes = []
    for epoch in evidence.epochs_of(real):
        order = [requests.for_samples(real, fetch) for fetch in evidence.fetches(real, epoch)]
        passes.append(Pass(epoch, tuple(order)))
    # A stale attribute may show only in what the user's collate_fn makes.
    with_batches = real.loader.custom_collate and bool(real.attributes)
    record = replace(requests.RECORD_ALL, batches=with_batches)
    return extra_runs.run(passes, record, Experiment(real.loader.generators))


def _suspect_generators(real: Trace) -> list[str]:
    """Generators that drew in a worker. torch seeds the global ones, unless something undoes it."""
    first, later = evidence.histories(real, 0), evidence.histories(real, 1)
    suspects = []
    for path in evidence.moved(real):
        copies = [*first[path].values(), *later.get(path, {}).values()]
        states = [state for history in copies for state in set(history.values())]
        if not evidence.is_global(path) or len(set(states)) < len(states):
            suspects.append(path)
    return suspects


def _may_repeat_draws(real: Trace, reference: Trace, suspects: list[str]) -> bool:
    """Whether there is enough of a sign to pay for the runs of `Twins`."""
    first, *later = (
        evidence.differences(
            evidence.samples_of(real, epoch), evidence.samples_of(reference, epoch)
        )
        for epoch in evidence.epochs_of(real)
    )
    if any(field not in first for differing in later for field in differing):
        return True
    return bool(suspects) and (bool(first) or real.loader.custom_collate)
