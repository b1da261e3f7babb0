"""Samples whose content differs from what the same dataset gives with no workers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_dataloader.checks import evidence as ev
from pytest_dataloader.checks import handles, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass
from pytest_dataloader.protocol.samples import Fingerprints


def _cause_and_fix(trace: Trace) -> list[str]:
    if files := trace.shared_offsets:
        return [
            f"{', '.join(files)} was open before the fork, so the workers share its position "
            "and one's seek moves another's read.",
            *handles.reopened(files),
        ]
    if trace.start == "fork":
        return [
            "Forked workers share the parent's connections and native handles.",
            "Fix: Open them in each worker, before the read:",
            handles.opened_in_each_process(),
        ]
    return [
        "These workers are new interpreters, which differ from the training process in two ways.",
        "They lack the globals and class attributes that were set at run time.\n"
        "Fix: Copy such a value to the instance in __init__, and read it from there:",
        text.code("self.table = table  # not Dataset.table, and not a global"),
        "Their hash() of a string differs, and so does the order of a set, even a pickled one.\n"
        "Fix: Use an order and a hash that are the same in every process:",
        text.code(
            "names = sorted(names)  # not list(names), or a loop over the set",
            "number = zlib.crc32(name.encode())  # not hash(name)",
        ),
    ]


def finding(trace: Trace, sentence: str, evidence: str, field: str, **facts: Any) -> Finding:
    return text.finding(
        "data-mismatch",
        trace,
        sentence,
        evidence,
        *_cause_and_fix(trace),
        culprits=list(trace.shared_offsets),
        _field=field,
        **facts,
    )


class Comparison:
    """One epoch of a map-style dataset, against a replay of it with no workers."""

    def __init__(self, real: Trace, reference: Trace, extra_runs: ev.ExtraRuns, epoch: int) -> None:
        self._real, self._plan, self._extra_runs, self._epoch = (
            real,
            reference.plan,
            extra_runs,
            epoch,
        )
        events = ev.fetches(real, epoch)
        self._events = [event for event in events for _ in event.samples]
        self._indices = [index for event in events for index in event.indices]
        self._got = ev.samples(events)
        self._expected = self._aligned(reference)
        self._moved = bool(ev.moved(real, epoch) or ev.moved(reference, epoch))

    def _aligned(self, trace: Trace) -> list[Fingerprints]:
        known = ev.by_index(trace, self._epoch)
        return [known.get(repr(index), {}) for index in self._indices]

    def _again(
        self, experiment: Experiment, *, shaken: bool = False, start: str = "main"
    ) -> list[Fingerprints]:
        passes = self._plan.replay.passes
        if shaken:
            seed = self._plan.settings.seed + ev.OTHER_SEED
            passes = tuple(Pass(each.epoch, (each.order or ())[::-1], seed) for each in passes)
        assert self._plan.record
        return self._aligned(
            self._extra_runs.run(passes, self._plan.record, experiment, start=start)
        )

    def check(self, caveats: list[str]) -> Finding | None:
        differing = ev.differences(self._got, self._expected)
        if not differing or not all(self._expected):
            return None
        same = self._plan.experiment
        noise = ev.differences(
            self._expected, self._again(replace(same, perturb=True), shaken=True)
        )
        if all(field in noise for sample in self._got for field in sample):
            caveats.append("every field is random, so samples were not compared with main's")
        fields = {
            field: places
            for field, places in differing.items()
            if field not in noise and (self._is_most(places) or self._may_be_rare())
        }
        if not fields:
            return None
        workers = max(2, self._real.loader.workers)
        as_worker = self._again(replace(same, pretend_workers=workers))
        by_design = ev.differences(self._expected, as_worker)
        for field, places in fields.items():
            excused = field in by_design and not self._are_other_records(field, places)
            if not excused and self._is_confirmed(field, places):
                return self._finding(field, places)
        return None

    def _is_most(self, places: list[int]) -> bool:
        return 2 * len(places) > len(self._got) and (len(places) >= 4 or not self._moved)

    def _may_be_rare(self) -> bool:
        """Whether a few differences are evidence. With a generator at work they may be chance."""
        return not self._moved or bool(self._real.shared_offsets)

    def _values(self, samples: list[Fingerprints], field: str) -> set[int | None]:
        return {ev.digest(sample, field) for sample in samples}

    def _are_other_records(self, field: str, places: list[int]) -> bool:
        known = self._values(self._expected, field)
        strays = self._values([self._got[place] for place in places], field)
        return (
            len(known) >= max(ev.ENOUGH, 0.9 * len(self._got))
            and 2 * len(strays & known) > len(strays) > 3
        )

    def _is_confirmed(self, field: str, places: list[int]) -> bool:
        start, same = self._real.start, self._plan.experiment
        if self._real.shared_offsets:
            return not self._names_the_process(field)
        if self._names_the_process(field):
            if start == "fork" or field in ev.differences(
                self._again(same, start="fork"), self._expected
            ):
                return False
        # The source is called for each run, and its first call may have been unlike the others.
        return field in ev.differences(self._again(same, start=start), self._expected)

    def _names_the_process(self, field: str) -> bool:
        few = len(self._values(self._got, field)) <= self._real.loader.workers
        return few and len(self._values(self._expected, field)) == 1

    def _finding(self, field: str, places: list[int]) -> Finding:
        rows = [
            f"dataset[{self._indices[n]!r}]: {ev.show(self._got[n], [field])}; with no workers, "
            f"{ev.show(self._expected[n], [field])}"
            for n in places[:3]
        ]
        event = self._events[places[0]]
        return finding(
            self._real,
            f"{field} differs from main's in {len(places)} of {len(self._got)} samples compared",
            text.block(*rows),
            field,
            indices=[self._indices[n] for n in places],
            worker=event.place.worker,
            _request=event.request,
        )
