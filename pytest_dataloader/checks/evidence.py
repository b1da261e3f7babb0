"""What the checks for silent faults share: extra runs, and ways to read recorded samples.

The runner gives each comparing check an `ExtraRuns`, which is the only way for a check to have
anything run. Samples are compared by their fields' digests, and generators by their states'.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay
from pytest_dataloader.protocol.samples import Fingerprints, Samples

#: A field must differ at this many places before its sameness elsewhere means anything.
ENOUGH = 12
#: Fewer equal or differing samples than this may be chance.
FEWEST = 4
#: A field whose values are distinct in this share of the samples tells them apart.
MOSTLY = 0.9
#: A finding shows this many samples, and this many fields of each. More would bury the fix.
EXAMPLES = 3
#: Seeds a reference run that must draw other numbers. It is added to the `seed` setting.
OTHER_SEED = 7919

#: For an extra run whose samples are not compared.
NO_SAMPLES = Record(indexed=0, streamed=0)

#: A generator's state in one worker before each of its first fetches.
History = dict[int, int]
#: For each field, the positions at which two sequences of samples differ.
Differences = dict[str, list[int]]


class Inconclusive(Exception):
    """A check could not be made. The message becomes a caveat."""


class ExtraRuns(Protocol):
    """Makes extra runs of the loader under test."""

    has_before_epoch: bool
    #: The source is an object that the test built, so all ranks have copies of one.
    is_built: bool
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
        """Raises `Inconclusive` if the run does not end well. With ranks, it is about one."""

    def run_group(
        self,
        replay: Replay,
        *,
        start: str = "main",
        batches: int | None = None,
        alone: bool = False,
        fresh: bool = False,
    ) -> Trace:
        """A run in which all ranks count. `alone` is a group of one; `fresh`, new interpreters."""

    def run_cell(self, program: Replay, *, seed: int, batches: int, alone: bool = False) -> Trace:
        """Runs the cell itself again, or with no workers if `alone`. The run may end badly."""


def fetches(trace: Trace, epoch: int, worker: int | None = None) -> list[Samples]:
    """In the order that the loop gets them."""
    chosen = (
        each
        for each in trace.samples
        if each.place.epoch == epoch and worker in (None, each.place.worker)
    )
    return sorted(chosen, key=lambda each: each.place)


def cut_to(trace: Trace, most: int) -> Trace:
    """Without the fetches that follow this many samples of a process's epoch."""
    counts: Counter[tuple[int, int]] = Counter()
    kept = []
    for event in trace.samples:
        owner = event.place.epoch, event.place.worker
        if counts[owner] < most:
            kept.append(event)
        counts[owner] += len(event.samples)
    return replace(trace, samples=kept)


def samples(events: Iterable[Samples]) -> list[Fingerprints]:
    return [sample for event in events for sample in event.samples]


def samples_of(trace: Trace, epoch: int, worker: int | None = None) -> list[Fingerprints]:
    return samples(fetches(trace, epoch, worker))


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


def differences(left: Sequence[Fingerprints], right: Sequence[Fingerprints]) -> Differences:
    found: Differences = {}
    for position, (one, other) in enumerate(zip(left, right, strict=False)):
        for field in {**one, **other}:
            if digest(one, field) != digest(other, field):
                found.setdefault(field, []).append(position)
    return found


def differences_in_epoch(one: Trace, other: Trace, epoch: int) -> Differences:
    """Between two runs, in their samples and in their collated batches."""
    return differences(with_batches(fetches(one, epoch)), with_batches(fetches(other, epoch)))


def is_array(samples: Iterable[Fingerprints], field: str) -> bool:
    return any(sample[field].kind == "array" for sample in samples if field in sample)


def often(found: Differences) -> list[str]:
    return [field for field, positions in found.items() if len(positions) >= ENOUGH]


def histories(trace: Trace, epoch: int) -> dict[str, dict[int, History]]:
    """By generator, and then by worker."""
    found: dict[str, dict[int, History]] = {}
    for event in trace.generators:
        if event.place.epoch == epoch:
            for path, state in event.states.items():
                by_worker = found.setdefault(path, {})
                history = by_worker.setdefault(event.place.worker, {})
                history[event.place.fetch] = state
    return found


def has_moved(history: History) -> bool:
    return len(set(history.values())) > 1


def moved(trace: Trace, epoch: int = 0) -> list[str]:
    """The generators that drew in some process."""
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
    """The generators that went through the same states in some worker's first two epochs."""
    later = histories(trace, 1)
    replayed = []
    for path, by_worker in histories(trace, 0).items():
        again = later.get(path, {})
        if any(in_step(history, again.get(worker, {})) for worker, history in by_worker.items()):
            replayed.append(path)
    return replayed


def is_global(path: str) -> bool:
    """The global generators are named as in `<numpy.random>`."""
    return path.startswith("<")


def show(sample: Fingerprints, fields: Sequence[str]) -> str:
    shown = [f"{field} = {sample[field].shown}" for field in fields if field in sample]
    return ", ".join(shown[:EXAMPLES]) or f"no {fields[0]}"
