"""What the checks for silent faults share: extra runs, and ways to read recorded samples.

The runner gives each comparing check an `ExtraRuns`, which is the only way for a check to have
anything run. Samples are compared by their fields' digests, and generators by their states'.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Protocol

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay, Request
from pytest_dataloader.protocol.samples import LOCAL, Fingerprints, Generators, Samples

#: A field must differ at this many places before its sameness elsewhere means anything.
ENOUGH = 12
#: Fewer equal or differing samples than this may be chance.
FEWEST = 4
#: A field whose values are distinct in this share of the samples tells them apart.
MOSTLY = 0.9
#: Two lists that share this much of their values hold the same data in another order.
SAME_DATA = 0.5
#: Two noisy copies of a sample are at most this far apart, against two different samples.
_NEAR = 0.3
#: The mean distance of fewer pairs than this is itself noise.
_FEWEST_PAIRS = 8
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
#: The requests already bound an extra run, so it fingerprints all that it reads.
RECORD_ALL = Record(indexed=10**6, streamed=0)


class Inconclusive(Exception):
    """A check could not be made. The message becomes a caveat."""


class ExtraRuns(Protocol):
    """Makes extra runs of the loader under test."""

    has_before_epoch: bool
    #: The source is an object that the test built, so all ranks have copies of one.
    is_built: bool
    #: Digests of what the test's earlier cells read with no workers, such as each sample by index.
    known: dict[str, int]
    #: A check that has looked for something which no setting asked for says so here.
    looks: list[str]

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

    def run_cell(
        self,
        program: Replay,
        *,
        seed: int,
        batches: int,
        workers: int | None = None,
        world_size: int | None = None,
    ) -> Trace:
        """Runs the cell again, with these workers and ranks if given. The run may end badly."""


def compares_workers(real: Trace) -> bool:
    """A look with two ranks is about the ranks alone."""
    return (
        bool(real.plan.record and real.loader.workers)
        and "frozen-randomness" not in real.plan.unsought
    )


def fetches(trace: Trace, epoch: int) -> list[Samples]:
    """In the order that the loop gets them."""
    chosen = (each for each in trace.samples if each.place.epoch == epoch)
    return sorted(chosen, key=lambda each: each.place)


def samples(events: Iterable[Samples]) -> list[Fingerprints]:
    return [sample for event in events for sample in event.samples]


def samples_of(trace: Trace, epoch: int) -> list[Fingerprints]:
    """Those that have full fingerprints. The ledger has all."""
    return samples(fetches(trace, epoch))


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


def values(samples: Sequence[Fingerprints], field: str) -> list[int | None]:
    return [digest(sample, field) for sample in samples]


def overlap(one: Sequence[object], other: Sequence[object]) -> float:
    """The share of the smaller one's distinct values that the other has too."""
    left, right = set(one), set(other)
    return len(left & right) / max(1, min(len(left), len(right)))


def mostly_distinct(items: Sequence[object]) -> bool:
    return len(set(items)) >= MOSTLY * len(items)


def is_reordering(one: Sequence[object], other: Sequence[object]) -> bool:
    return mostly_distinct(one) and overlap(one, other) >= SAME_DATA


def stays_near(pairs: Sequence[tuple[Fingerprints, Fingerprints]], field: str) -> bool:
    """Whether a noisy field follows the sample that it belongs to, and is not pure noise."""
    levels = [(a[field].level, b[field].level) for a, b in pairs if field in a and field in b]
    known = [(one, other) for one, other in levels if one is not None and other is not None]
    if len(known) < _FEWEST_PAIRS:
        return False
    half = len(known) // 2
    near = statistics.fmean(abs(one - other) for one, other in known)
    far = statistics.fmean(abs(known[n][0] - known[n - half][1]) for n in range(len(known)))
    return near < _NEAR * far


def differences(left: Sequence[Fingerprints], right: Sequence[Fingerprints]) -> Differences:
    found: Differences = {}
    for position, (one, other) in enumerate(zip(left, right, strict=False)):
        for field in {**one, **other}:
            if digest(one, field) != digest(other, field):
                found.setdefault(field, []).append(position)
    return found


def differ_by_rounding(one: Fingerprints, other: Fingerprints, field: str) -> bool:
    return field in one and field in other and one[field].differs_by_rounding(other[field])


def rounding_caveat(field: str) -> str:
    return f"{field} differs from main's only in its last bits, as a sum in another order does"


def differences_in_epoch(one: Trace, other: Trace, epoch: int) -> Differences:
    """Between two runs, in their samples and in their collated batches."""
    return differences(with_batches(fetches(one, epoch)), with_batches(fetches(other, epoch)))


def is_array(samples: Iterable[Fingerprints], field: str) -> bool:
    return any(sample[field].kind == "array" for sample in samples if field in sample)


def often(found: Differences) -> list[str]:
    return [field for field, positions in found.items() if len(positions) >= ENOUGH]


def histories(trace: Trace, epoch: int, local: bool = False) -> dict[str, dict[int, History]]:
    """By generator, and then by worker. `local` takes in the variables of a stream's `__iter__`."""
    found: dict[str, dict[int, History]] = {}
    for event in trace.all(Generators):
        if event.place.epoch == epoch:
            for path, state in event.states.items():
                if path.startswith(LOCAL) and not local:
                    continue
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


def requests_of(trace: Trace, epoch: int) -> dict[tuple[int, int], tuple[object, ...]]:
    """The indices of each batch that is still known, by its fetch and its worker, in order."""
    if trace.loader.is_endless:
        return _requests_of_endless(trace, epoch)
    own = [b for b in trace.batches if (b.place.loader, b.place.epoch) == (trace.current, epoch)]
    asked = {(each.place.fetch, each.place.worker): each.indices for each in own}
    for each in fetches(trace, epoch):
        if each.request is not None:
            request = tuple(each.request) if trace.loader.batched else (each.request,)
            asked.setdefault((each.place.fetch, each.place.worker), request)
    return dict(sorted(asked.items()))


def _requests_of_endless(trace: Trace, epoch: int) -> dict[tuple[int, int], tuple[object, ...]]:
    """Its fetches are counted on through the epochs, unless it is given new workers for one."""
    workers, counts = max(1, trace.loader.workers), [done.batches for done in trace.own_passes]
    own = [batch for batch in trace.batches if batch.place.loader == trace.current]
    labelled = [batch for batch in own if batch.place.epoch == epoch]
    numbered = {b.place.fetch * workers + max(0, b.place.worker): b for b in labelled or own}
    first = 0 if labelled and 0 in numbered else sum(counts[:epoch])
    numbers = range(first, first + sum(counts[epoch : epoch + 1]))
    return {divmod(n - first, workers): numbered[n].indices for n in numbers if n in numbered}


def shuffles(trace: Trace) -> bool:
    """Whether a map-style loader's order changes from its first epoch to its second."""
    first, second = (requests_of(trace, epoch) for epoch in (0, 1))
    return any(first[place] != second[place] for place in first.keys() & second.keys())


def is_global(path: str) -> bool:
    """The global generators are named as in `<numpy.random>`."""
    return path.startswith("<")


def show(sample: Fingerprints, fields: Sequence[str], beside: Fingerprints | None = None) -> str:
    """`beside` is a sample that it is said to differ from."""
    other = beside or {}
    shown = [
        f"{field} = {sample[field].shown_beside(other.get(field))}"
        for field in fields
        if field in sample
    ]
    return ", ".join(shown[:EXAMPLES]) or f"no {fields[0]}"


def is_one_piece(fetch: Samples) -> bool:
    """A `__getitems__` that returns a ready batch is recorded as one sample."""
    return isinstance(fetch.request, list | tuple) and fetch.indices == (tuple(fetch.request),)


def request_for(trace: Trace, fetch: Samples, most: int | None = None) -> Request:
    """Asks for no more than `most` of this fetch's samples, where it can be split."""
    if not trace.loader.batched or is_one_piece(fetch):
        return fetch.request
    return list(fetch.indices[:most])
