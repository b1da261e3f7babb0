"""The check for map-style datasets, which tries its rules from the likeliest fault on.

Every rule starts from one reference: a run with no workers that reads the recorded indices again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_dataloader.checks import evidence, ledger, text
from pytest_dataloader.checks.data import mismatch, mutation, stale
from pytest_dataloader.checks.data.indexed_draws import Twins
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.ledger import Row
from pytest_dataloader.protocol.programs import Experiment, Pass, Replay, Request, can_replay
from pytest_dataloader.protocol.samples import Attributes, Fingerprints, LateDraw

#: The rest of an epoch is read again whole if it has so few samples and took so few seconds.
_QUICK_SAMPLES, _QUICK_SECONDS = 2048, 2.0
#: Of any other, about this many samples are, evenly spread, and at most this many of one batch.
_SPREAD, _OF_A_BATCH = 64, 8
#: A later sample that differs is read again until there are this many reads, to rule out chance.
_REREADS = 8


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [
        ComparingCheck(
            ("stale-worker-state", "duplicate-randomness", "frozen-randomness", "data-mismatch"),
            compare_indexed,
            order=20,
            applies=_has_indexed_workers,
        )
    ]


def _has_indexed_workers(real: Trace) -> bool:
    return evidence.compares_workers(real) and not real.loader.stream


def compare_indexed(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    epochs = evidence.epochs_of(real)
    if not epochs:
        if real.delivered:
            caveats.append(
                "the sampler's indices cannot be given again, so samples were not compared"
            )
        return
    if late := real.all(LateDraw):
        paths = list(dict.fromkeys(path for each in late for path in each.paths))
        yield Twins(real, extra_runs, paths, [each.fetch for each in reversed(late)]).check()
    later = [] if "data-mismatch" in real.plan.unsought else _later_batches(real, epochs[-1])
    if _matches_an_earlier_cell(real, later, extra_runs):
        return
    reference = _run_reference(real, later, extra_runs)
    expected = list(ledger.rows_of(reference, len(epochs)))
    extra_runs.known.update(_by_index(reference, epochs, expected))
    yield stale.check(real, reference, extra_runs)
    suspects = _suspect_generators(real)
    if _may_repeat_draws(real, reference, suspects):
        twins = Twins(real, extra_runs, suspects, evidence.fetches(real, 0))
        yield _unless_mutated(twins.check(), real, extra_runs)
    if "data-mismatch" in real.plan.unsought:
        return
    # A later epoch can bring a new mismatch only if something changes the dataset in between.
    if not extra_runs.has_before_epoch:
        epochs = epochs[:1]
    for epoch in epochs:
        comparison = IndexedComparison(real, reference, extra_runs, epoch)
        yield comparison.check(caveats)
        if epoch or not comparison.noise:
            continue
        # New interpreters are slow to start, so they are spared where only a little noise differs.
        if real.start == "fork" or not comparison.stays_near:
            yield _without_noise(real, reference, extra_runs, caveats)
    if later:
        yield _among_later(real, reference, later, expected, extra_runs, caveats)


def _later_batches(real: Trace, epoch: int) -> list[list[Row]]:
    """Of the batches that have only rows in the ledger, those that the reference reads too."""
    done, first = real.own_passes[epoch : epoch + 1], evidence.fetches(real, epoch)
    if not (done and first) or (real.loader.batched and evidence.is_one_piece(first[0])):
        return []
    size = max(map(len, evidence.requests_of(real, epoch).values())) or 1
    seconds = done[0].seconds * real.loader.workers
    stride = 1
    if done[0].batches * size > _QUICK_SAMPLES or seconds > _QUICK_SECONDS:
        # The user's collate_fn may need the whole batch.
        size = size if real.loader.custom_collate else min(size, _OF_A_BATCH)
        stride += done[0].batches * size // _SPREAD
    known = {(each.place.worker, each.place.fetch): len(each.samples) for each in first}
    rows = ledger.rows_of(real, epoch)
    batches = []
    for place, group in itertools.groupby(rows, key=lambda row: (row.process[1], row.fetch)):
        if place[1] % stride == 0 and known.get(place, 0) < len(batch := list(group)):
            batches.append(batch[-size:])
    indexed = (batch for batch in batches if batch[0].index is not None)
    return [batch for batch in indexed if can_replay(_request(real, batch))]


def _request(real: Trace, rows: list[Row]) -> Request:
    return [row.index for row in rows] if real.loader.batched else rows[0].index


def _among_later(
    real: Trace,
    reference: Trace,
    later: list[list[Row]],
    expected: list[Row],
    extra_runs: evidence.ExtraRuns,
    caveats: list[str],
) -> Finding | None:
    """A row has no values to judge by, so the samples that differ are read again in full."""
    got = [row for batch in later for row in batch]
    judged = evidence.differences(evidence.samples_of(real, 0), evidence.samples_of(reference, 0))
    differing = evidence.differences(got, expected)
    places = next((differing[field] for field in differing if field not in judged), None)
    if not places:
        return None
    order = [_request(real, [got[place]]) for place in places[:_SPREAD]]
    if real.loader.custom_collate:
        first = got[places[0]]
        order = [_request(real, batch) for batch in later if any(row is first for row in batch)]
    passes = (Pass(0, tuple(order * math.ceil(_REREADS / len(order)))),)
    return _read_again(real, passes, Experiment(real.loader.generators), extra_runs).check(caveats)


def _read_again(
    real: Trace, passes: tuple[Pass, ...], experiment: Experiment, extra_runs: evidence.ExtraRuns
) -> IndexedComparison:
    alone = extra_runs.run(passes, evidence.RECORD_ALL, experiment)
    with_workers = extra_runs.run(passes, evidence.RECORD_ALL, experiment, start=real.start)
    again = replace(real, samples=with_workers.samples)
    return IndexedComparison(again, alone, extra_runs, 0)


def _without_noise(
    real: Trace, reference: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Finding | None:
    """With the same draws in each fetch, an augmented sample can be compared too."""
    pinned = Experiment(real.loader.generators, pin_draws=True)
    comparison = _read_again(real, reference.plan.replay.passes[:1], pinned, extra_runs)
    if found := comparison.check(caveats):
        found.evidence.append("Both runs drew the same random numbers for each batch.")
        found._no_script = "it shows only when the random numbers are held still"
    elif comparison.is_all_noise:
        caveats.append("every field is random, so samples were not compared with main's")
    return found


def _unless_mutated(
    found: Finding | None, real: Trace, extra_runs: evidence.ExtraRuns
) -> Finding | None:
    """Data that reading spoils also changes between epochs only where there are no workers."""
    if found and found.code == "frozen-randomness" and not found._generators:
        return mutation.find(real, extra_runs) or found
    return found


def _by_index(trace: Trace, epochs: list[int], later: Iterable[Row]) -> dict[str, int]:
    """A run of two epochs is told its epochs, so it shares nothing with a run of one."""
    read = {epoch: evidence.by_index(trace, epoch) for epoch in epochs}
    read[epochs[-1]] |= {repr(row.index): row for row in later}
    return {
        f"{epoch} of {epochs}: {index}": ledger.BY_EVERY_FIELD.key(sample)
        for epoch, samples in read.items()
        for index, sample in samples.items()
    }


def _matches_an_earlier_cell(
    real: Trace, later: list[list[Row]], extra_runs: evidence.ExtraRuns
) -> bool:
    epochs = evidence.epochs_of(real)
    # What a persistent worker has missed may show only in what `collate_fn` makes.
    if real.has(Attributes) and real.loader.persistent:
        return False
    if any(evidence.moved(real, epoch) for epoch in epochs):
        return False
    return _by_index(real, epochs, itertools.chain(*later)).items() <= extra_runs.known.items()


def _run_reference(real: Trace, later: list[list[Row]], extra_runs: evidence.ExtraRuns) -> Trace:
    """The later batches are a pass of their own, which the runs that repeat this one leave out."""
    passes = []
    for epoch in evidence.epochs_of(real):
        order = [evidence.request_for(real, fetch) for fetch in evidence.fetches(real, epoch)]
        passes.append(Pass(epoch, tuple(order)))
    rest = Pass(passes[-1].epoch, tuple(_request(real, batch) for batch in later))
    # A stale attribute may show only in what the user's collate_fn makes.
    with_batches = real.loader.custom_collate and real.has(Attributes)
    record = replace(evidence.RECORD_ALL, batches=with_batches)
    experiment = Experiment(real.loader.generators)
    run = extra_runs.run(
        [*passes, rest] if later else passes, replace(record, passes=len(passes)), experiment
    )
    program = Replay(tuple(passes), record, experiment)
    return replace(run, plan=replace(run.plan, program=program))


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


# One epoch of a map-style dataset, against a replay of it with no workers.
#
# A field that differs is a fault only after four excuses have failed: that it is random, that it is
# only rounded in another way, that the dataset asks which worker it is in, and that the difference
# does not come back in another run.


class IndexedComparison:
    def __init__(
        self, real: Trace, reference: Trace, extra_runs: evidence.ExtraRuns, epoch: int
    ) -> None:
        self._real = real
        self._plan = reference.plan
        self._extra_runs = extra_runs
        self._epoch = epoch
        fetches = evidence.fetches(real, epoch)
        # These four lists have one item for each sample, in the order of the real run.
        self._fetches = [fetch for fetch in fetches for _ in fetch.samples]
        self._indices = [index for fetch in fetches for index in fetch.indices]
        self._got = evidence.samples(fetches)
        self._expected = self._aligned(reference)
        alone = evidence.fetches(reference, epoch)
        last_reads = evidence.by_index(reference, epoch)
        again = [last_reads.get(repr(index), {}) for fetch in alone for index in fetch.indices]
        #: The fields that differ between two reads of one index with no workers.
        self._vary_alone = set(evidence.differences(evidence.samples(alone), again))
        self._has_drawn = bool(evidence.moved(real, epoch) or evidence.moved(reference, epoch))
        #: The fields that `check` had to leave out.
        self.noise: set[str] = set()

    @property
    def is_all_noise(self) -> bool:
        return all(field in self.noise for sample in self._got for field in sample)

    @property
    def stays_near(self) -> bool:
        """Whether each random field has about the mean that it has with no workers."""
        pairs = list(zip(self._got, self._expected, strict=True))
        return all(evidence.stays_near(pairs, field) for field in self.noise)

    def check(self, caveats: list[str]) -> Finding | None:
        differing = evidence.differences(self._got, self._expected)
        if not differing or not all(self._expected):
            return None
        noise = self.noise = self._random_fields()
        suspects = {
            field: places
            for field, places in differing.items()
            if field not in noise and (self._is_most(places) or self._may_be_rare())
        }
        for field, places in list(suspects.items()):
            pairs = ((self._got[n], self._expected[n]) for n in places)
            if all(evidence.differ_by_rounding(*pair, field) for pair in pairs):
                caveats.append(evidence.rounding_caveat(field))
                del suspects[field]
        if not suspects:
            return None
        by_design = self._fields_that_follow_the_worker()
        for field, places in suspects.items():
            excused = field in by_design and not self._are_other_records(field, places)
            if not excused and self._is_confirmed(field):
                return self._finding(field, places)
        return None

    def _aligned(self, trace: Trace) -> list[Fingerprints]:
        known = evidence.by_index(trace, self._epoch)
        return [known.get(repr(index), {}) for index in self._indices]

    def _changed_in_replay(
        self, passes: tuple[Pass, ...], experiment: Experiment, start: str = "main"
    ) -> set[str]:
        """The fields in which another replay differs from the reference."""
        assert self._plan.record
        replay = self._extra_runs.run(passes, self._plan.record, experiment, start=start)
        return set(evidence.differences(self._expected, self._aligned(replay)))

    def _random_fields(self) -> set[str]:
        """Those that change with the seeds, or with the order in which samples are read."""
        seed = self._plan.settings.seed + evidence.OTHER_SEED
        backwards = tuple(
            Pass(each.epoch, (each.order or ())[::-1], seed) for each in self._plan.replay.passes
        )
        perturbed = replace(self._plan.experiment, perturb=True)
        return self._changed_in_replay(backwards, perturbed) | self._vary_alone

    def _fields_that_follow_the_worker(self) -> set[str]:
        workers = max(2, self._real.loader.workers)
        as_worker = replace(self._plan.experiment, pretend_workers=workers)
        return self._changed_in_replay(self._plan.replay.passes, as_worker)

    def _differs_under(self, start: str, field: str) -> bool:
        plan = self._plan
        return field in self._changed_in_replay(plan.replay.passes, plan.experiment, start)

    def _is_most(self, places: list[int]) -> bool:
        beyond_chance = len(places) >= evidence.FEWEST or not self._has_drawn
        return 2 * len(places) > len(self._got) and beyond_chance

    def _may_be_rare(self) -> bool:
        """Whether a few differences are evidence. With a generator at work they may be chance."""
        return not self._has_drawn or bool(self._real.shared_offsets)

    def _are_other_records(self, field: str, places: list[int]) -> bool:
        """Whether most of the wrong values are the right values of other indices."""
        known = _distinct(self._expected, field)
        strays = _distinct([self._got[place] for place in places], field)
        names_a_record = len(known) >= max(evidence.ENOUGH, evidence.MOSTLY * len(self._got))
        return names_a_record and 2 * len(strays & known) > len(strays) >= evidence.FEWEST

    def _is_confirmed(self, field: str) -> bool:
        start = self._real.start
        if self._real.shared_offsets:
            return not self._names_the_process(field)
        if self._names_the_process(field):
            # A process id differs in a fork too. A global that spawn loses does not.
            if start == "fork" or self._differs_under("fork", field):
                return False
        # The source is called for each run, and its first call may have been unlike the others.
        return self._differs_under(start, field)

    def _names_the_process(self, field: str) -> bool:
        one_for_each_worker = len(_distinct(self._got, field)) <= self._real.loader.workers
        return one_for_each_worker and len(_distinct(self._expected, field)) == 1

    def _finding(self, field: str, places: list[int]) -> Finding:
        # A sample may have been read several times.
        first_reads: dict[str, int] = {}
        for place in places:
            first_reads.setdefault(repr(self._indices[place]), place)
        places = list(first_reads.values())
        compared = len(set(map(repr, self._indices)))
        rows = []
        for place in places[: evidence.EXAMPLES]:
            got, expected = self._got[place], self._expected[place]
            rows.append(
                f"dataset[{self._indices[place]!r}]: {evidence.show(got, [field], expected)}; "
                f"with no workers, {evidence.show(expected, [field], got)}"
            )
        fetch = self._fetches[places[0]]
        return mismatch.finding(
            self._real,
            f"{field} differs from main's in {len(places)} of {count(compared, 'sample')} compared",
            text.block(*rows),
            field,
            indices=[self._indices[n] for n in places],
            worker=fetch.place.worker,
            _request=fetch.request,
        )


def _distinct(samples: list[Fingerprints], field: str) -> set[int | None]:
    return {evidence.digest(sample, field) for sample in samples}
