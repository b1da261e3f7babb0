"""One epoch of a map-style dataset, against a replay of it with no workers.

A field that differs is a fault only after three excuses have failed: that it is random, that the
dataset asks which worker it is in, and that the difference does not come back in another run.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import evidence, mismatch, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass
from pytest_dataloader.protocol.samples import Fingerprints


class Comparison:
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
        self._has_drawn = bool(evidence.moved(real, epoch) or evidence.moved(reference, epoch))

    def check(self, caveats: list[str]) -> Finding | None:
        differing = evidence.differences(self._got, self._expected)
        if not differing or not all(self._expected):
            return None
        noise = self._random_fields()
        if all(field in noise for sample in self._got for field in sample):
            caveats.append("every field is random, so samples were not compared with main's")
        suspects = {
            field: places
            for field, places in differing.items()
            if field not in noise and (self._is_most(places) or self._may_be_rare())
        }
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
        return self._changed_in_replay(backwards, replace(self._plan.experiment, perturb=True))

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
        rows = [
            f"dataset[{self._indices[n]!r}]: {evidence.show(self._got[n], [field])}; "
            f"with no workers, {evidence.show(self._expected[n], [field])}"
            for n in places[: evidence.EXAMPLES]
        ]
        fetch = self._fetches[places[0]]
        return mismatch.finding(
            self._real,
            f"{field} differs from main's in {len(places)} of {len(self._got)} samples compared",
            text.block(*rows),
            field,
            indices=[self._indices[n] for n in places],
            worker=fetch.place.worker,
            _request=fetch.request,
        )


def _distinct(samples: list[Fingerprints], field: str) -> set[int | None]:
    return {evidence.digest(sample, field) for sample in samples}
