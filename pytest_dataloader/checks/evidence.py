"""What the checks for silent faults share: extra runs, and ways to read recorded samples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Experiment, Pass, Record
from pytest_dataloader.protocol.samples import Fingerprints, Samples

#: A field must differ at this many places before its sameness elsewhere means anything.
ENOUGH = 12
#: Seeds a reference run that must draw other numbers. It is added to the `seed` setting.
OTHER_SEED = 7919

#: A generator's state in one worker before each of its first fetches.
History = dict[int, int]


class Inconclusive(Exception):
    """A check could not be made. The message becomes a caveat."""


class ExtraRuns(Protocol):
    """Makes extra runs of the loader under test."""

    has_before_epoch: bool
    #: Samples by index that the same test gave with no workers, in its earlier cells.
    known: dict[str, Fingerprints]

    def run(
        self,
        passes: Iterable[Pass],
        record: Record,
        experiment: Experiment,
        *,
        start: str = "main",
        workers: int | None = None,
        batches: int | None = None,
    ) -> Trace:
        """Raises `Inconclusive` if the run does not end well."""


def fetches(trace: Trace, epoch: int, worker: int | None = None) -> list[Samples]:
    """In the order that the loop gets them."""
    chosen = (
        each
        for each in trace.samples
        if each.place.epoch == epoch and worker in (None, each.place.worker)
    )
    return sorted(chosen, key=lambda each: each.place)


def samples(events: Iterable[Samples]) -> list[Fingerprints]:
    return [sample for event in events for sample in event.samples]


def with_batches(events: Sequence[Samples]) -> list[Fingerprints]:
    """The samples, and then the collated batches, whose fields have other names."""
    return [*samples(events), *(event.batch for event in events if event.batch)]


def by_index(trace: Trace, epoch: int) -> dict[str, Fingerprints]:
    events = fetches(trace, epoch)
    return {
        repr(index): sample
        for event in events
        for index, sample in zip(event.indices, event.samples, strict=False)
    }


def epochs_of(trace: Trace) -> list[int]:
    return sorted({each.place.epoch for each in trace.samples})


def digest(sample: Fingerprints, field: str) -> int | None:
    return sample[field].digest if field in sample else None


def differences(
    left: Sequence[Fingerprints], right: Sequence[Fingerprints]
) -> dict[str, list[int]]:
    """For each field, the positions at which the two sequences differ."""
    found: dict[str, list[int]] = {}
    for position, (one, other) in enumerate(zip(left, right, strict=False)):
        for field in {**one, **other}:
            if digest(one, field) != digest(other, field):
                found.setdefault(field, []).append(position)
    return found


def often(found: dict[str, list[int]]) -> list[str]:
    return [field for field, positions in found.items() if len(positions) >= ENOUGH]


def histories(trace: Trace, epoch: int) -> dict[str, dict[int, History]]:
    """By generator, and then by worker."""
    found: dict[str, dict[int, History]] = {}
    for event in trace.generators:
        if event.place.epoch == epoch:
            for path, state in event.states.items():
                found.setdefault(path, {}).setdefault(event.place.worker, {})[event.place.fetch] = (
                    state
                )
    return found


def has_moved(history: History) -> bool:
    return len(set(history.values())) > 1


def moved(trace: Trace, epoch: int = 0) -> list[str]:
    return [
        path
        for path, by_worker in histories(trace, epoch).items()
        if any(map(has_moved, by_worker.values()))
    ]


def in_step(one: History, other: History) -> bool:
    """Whether two copies of a generator drew, and were in one state after each fetch."""
    common = [fetch for fetch in one if fetch in other and fetch]
    return bool(common) and has_moved(one) and all(one[n] == other[n] for n in common)


def replayed_each_epoch(trace: Trace) -> list[str]:
    later = histories(trace, 1)
    return [
        path
        for path, by_worker in histories(trace, 0).items()
        if any(in_step(history, later.get(path, {}).get(w, {})) for w, history in by_worker.items())
    ]


def is_global(path: str) -> bool:
    return path.startswith("<")


def show(sample: Fingerprints, fields: Sequence[str]) -> str:
    shown = [f"{field} = {sample[field].shown}" for field in fields if field in sample]
    return ", ".join(shown[:3]) or f"no {fields[0]}"
