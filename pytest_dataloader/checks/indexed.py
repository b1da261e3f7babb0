"""Silent faults of map-style datasets. Repeats and gaps in the indices are the sampler's choice."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks import evidence as ev
from pytest_dataloader.checks import mismatch, randomness, stale
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Request
from pytest_dataloader.protocol.samples import Samples

_ALL = Record(indexed=10**6, streamed=0)
#: The twin run reads this many samples, in batches no larger than this, or this many batches.
_TWIN_SAMPLES, _TWIN_BATCH, _TWIN_BATCHES = 48, 8, 24


def _request(trace: Trace, event: Samples, most: int | None = None) -> Request:
    """What to ask for to get the recorded samples again."""
    whole = (
        len(event.samples) == 1 and event.indices == (tuple(event.request or ()),)
        if trace.loader.batched
        else True
    )
    return event.request if whole else list(event.indices[:most])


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
def check(real: Trace, extra_runs: ev.ExtraRuns, caveats: list[str]) -> Iterator[Finding | None]:
    epochs = ev.epochs_of(real)
    if not epochs:
        if real.delivered:
            caveats.append("the sampler's indices are not plain data, so samples were not compared")
        return
    is_plain = epochs == [0] and not ev.moved(real)
    if is_plain and ev.by_index(real, 0).items() <= extra_runs.known.items():
        return
    passes = [
        Pass(e, tuple(_request(real, event) for event in ev.fetches(real, e))) for e in epochs
    ]
    record = replace(_ALL, batches=real.loader.custom_collate and bool(real.attributes))
    reference = extra_runs.run(passes, record, Experiment(real.loader.generators))
    extra_runs.known.update(ev.by_index(reference, 0))
    differing = [
        ev.differences(ev.samples(ev.fetches(real, e)), ev.samples(ev.fetches(reference, e)))
        for e in epochs
    ]
    yield stale.check(real, reference, extra_runs)
    suspects = _suspects(real)
    only_later = any(field not in differing[0] for later in differing[1:] for field in later)
    if only_later or (suspects and (any(differing) or real.loader.custom_collate)):
        yield from _Twins(real, extra_runs, suspects).check()
    for epoch in epochs if extra_runs.has_before_epoch else epochs[:1]:
        yield mismatch.Comparison(real, reference, extra_runs, epoch).check(caveats)


def _suspects(real: Trace) -> list[str]:
    """Generators that drew in a worker. torch seeds the global ones, unless something undoes it."""
    later = ev.histories(real, 1)
    found = []
    for path in ev.moved(real):
        copies = [*ev.histories(real, 0)[path].values(), *later.get(path, {}).values()]
        states = [state for history in copies for state in set(history.values())]
        if not ev.is_global(path) or len(set(states)) < len(states):
            found.append(path)
    return found


class _Twins:
    """Gives two workers the same batches, and one process each batch twice."""

    def __init__(self, real: Trace, extra_runs: ev.ExtraRuns, suspects: list[str]) -> None:
        self._real, self._extra_runs, self._suspects = real, extra_runs, suspects
        self._record = replace(_ALL, batches=real.loader.custom_collate)
        self._same = Experiment(real.loader.generators)
        self._epochs = ev.epochs_of(real)
        try:
            self._order = self._doubled(_TWIN_BATCH)
            self._alone = self._run(self._same)
        except ev.Inconclusive:  # collate may need the whole batch
            self._order = self._doubled(None)
            self._alone = self._run(self._same)

    def _doubled(self, most: int | None) -> tuple[Request, ...]:
        order: list[Request] = []
        size = 0
        for event in itertools.cycle(ev.fetches(self._real, 0)):
            for_collate = self._record.batches and most and len(order) < 2 * _TWIN_BATCHES
            if size >= _TWIN_SAMPLES and not for_collate:
                break
            order += [_request(self._real, event, most)] * 2
            size += len(event.samples[:most])
        return tuple(order)

    def _run(self, experiment: Experiment, start: str = "main") -> Trace:
        passes = [Pass(epoch, self._order) for epoch in self._epochs]
        return self._extra_runs.run(passes, self._record, experiment, start=start, workers=2)

    @staticmethod
    def _between_twins(run: Trace) -> dict[str, list[int]]:
        events = ev.fetches(run, 0)
        return ev.differences(ev.with_batches(events[::2]), ev.with_batches(events[1::2]))

    @staticmethod
    def _between_epochs(run: Trace) -> dict[str, list[int]]:
        return ev.differences(*(ev.with_batches(ev.fetches(run, epoch)[::2]) for epoch in (0, 1)))

    def check(self) -> Iterator[Finding | None]:
        if not (
            ev.often(self._between_twins(self._alone))
            or ev.often(self._between_epochs(self._alone))
        ):
            return
        start = self._real.start
        # A fork stands in for a spawn, which is slow, for as long as the loader looks healthy.
        try:
            forked = self._run(self._same, "fork")
        except ev.Inconclusive:
            if start == "fork":
                raise
            yield self._judge(self._run(self._same, start), start)
            return
        found = self._judge(forked, "fork")
        if found and start != "fork":
            found = (
                None
                if self._fork_misleads(forked)
                else self._judge(self._run(self._same, start), start)
            )
        yield found

    def _fork_misleads(self, forked: Trace) -> bool:
        """Whether generators that began alike in the forks began differently in the real run."""

        def alike(trace: Trace, path: str) -> bool:
            firsts = [
                history.get(0)
                for epoch in self._epochs
                for history in ev.histories(trace, epoch).get(path, {}).values()
            ]
            return len(set(firsts)) < len(firsts)

        copied = [path for path in self._suspects if alike(forked, path)]
        return bool(copied) and not any(alike(self._real, path) for path in copied)

    def _judge(self, twins: Trace, start: str) -> Finding | None:
        return (
            self._duplicated(twins, start) if self._real.loader.workers > 1 else None
        ) or self._frozen(twins)

    def _duplicated(self, twins: Trace, start: str) -> Finding | None:
        alone = ev.histories(self._alone, 0)
        generators = [
            path
            for path, copies in ev.histories(twins, 0).items()
            if path in self._suspects
            and ev.in_step(copies.get(0, {}), copies.get(1, {}))
            # One that is seeded from the index ends each repeat in the same state.
            and all(h.get(1) != h.get(2) for h in alone.get(path, {}).values())
        ]
        if not generators:
            return None
        varying = self._between_twins(self._alone)
        fields = [f for f in ev.often(varying) if f not in self._between_twins(twins)]
        if not fields and not all(map(ev.is_global, generators)):
            # Healthy noise from a global generator may hide the stored one's.
            shaken = self._run(replace(self._same, perturb=True))
            varying = ev.differences(
                *(ev.with_batches(ev.fetches(r, 0)) for r in (self._alone, shaken))
            )
            pinned = self._between_twins(self._run(replace(self._same, pin_globals=True), start))
            fields = [field for field in ev.often(varying) if field not in pinned]
        if not fields:
            return None
        evidence = (
            f"With no workers, {fields[0]} came out differently in {len(varying[fields[0]])} "
            "repeated reads. Two workers that read the same indices drew the same every time."
        )
        return randomness.duplicated(self._real, generators, fields[0], evidence)

    def _frozen(self, twins: Trace) -> Finding | None:
        varying, with_workers = self._between_epochs(self._alone), self._between_epochs(twins)
        generators = [path for path in ev.replayed_each_epoch(twins) if path in self._suspects]
        first = ev.with_batches(ev.fetches(self._alone, 0)[::2])
        for field in ev.often(varying) if ev.fetches(twins, 1) else ():
            # A lone number with no generator behind it may be a counter.
            is_data = any(field in each and each[field].kind == "array" for each in first)
            if field not in with_workers and (generators or is_data):
                return randomness.frozen(self._real, generators, field, len(varying[field]))
        return None
