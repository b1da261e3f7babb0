"""A stream as the workers gave it, beside runs of it with no workers.

The rules in `shares` and `draws` share one `Runs`, so that no reference run is made twice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from pytest_dataloader.checks import evidence
from pytest_dataloader.checks.streams.identity import values
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Experiment, Pass, Record
from pytest_dataloader.protocol.samples import Fingerprints, Samples

#: A reference run reads twice what the workers gave, within these bounds.
LEAST_READ, _MOST_READ = 256, 4096


def has_ended(events: Sequence[Samples], processes: int = 1) -> bool:
    return len({event.place.worker for event in events if event.ended}) == processes


class Runs:
    def __init__(self, real: Trace, extra_runs: evidence.ExtraRuns) -> None:
        self.real = real
        self.workers = real.loader.workers
        self._extra_runs = extra_runs
        #: The first epoch with workers: its fetches, its samples, and each worker's samples.
        self.events = evidence.fetches(real, 0)
        self.got = evidence.samples(self.events)
        self.shares = [evidence.samples_of(real, 0, worker) for worker in range(self.workers)]
        self.ended = has_ended(self.events, self.workers)
        self._bound = LEAST_READ
        if self.ended:
            self._bound = min(max(LEAST_READ, 2 * len(self.got)), _MOST_READ)
        #: Starts the stored generators as they started in the real run.
        self.same = Experiment(real.loader.generators)
        passes = [Pass(epoch) for epoch in evidence.epochs_of(real) or [0]]
        self.reference = self._run(passes, self.same)
        #: The first epoch with no workers: its fetches, and its samples.
        self.first = evidence.fetches(self.reference, 0)
        self.expected = evidence.samples(self.first)
        self.caveats: list[str] = []

    def _run(self, passes: list[Pass], experiment: Experiment, start: str = "main") -> Trace:
        loader = self.real.loader
        record = Record(0, self._bound, batches=loader.custom_collate)
        batches = self._bound // (loader.batch_size or 1) + 2
        return self._extra_runs.run(passes, record, experiment, start=start, batches=batches)

    def again(self, experiment: Experiment, start: str = "main") -> list[Samples]:
        return evidence.fetches(self._run([Pass(0)], experiment, start), 0)

    def whole_epoch(self, *, shaken: bool = False) -> Trace:
        """A run with no workers, for its ids. It goes on well past what the workers gave."""
        seed = self.real.plan.settings.seed + evidence.OTHER_SEED if shaken else None
        experiment = replace(self.same, perturb=shaken)
        batches = (self.workers + 1) * (len(self.real.ids) + 1)
        return self._extra_runs.run([Pass(0, seed=seed)], Record(0, 0), experiment, batches=batches)

    def shaken(self, start: str) -> list[Samples]:
        """A run in which all that is random comes out differently."""
        seed = self.real.plan.settings.seed + evidence.OTHER_SEED
        run = self._run([Pass(0, seed=seed)], replace(self.same, perturb=True), start)
        return evidence.fetches(run, 0)

    @functools.cached_property
    def second(self) -> list[Samples]:
        """The fetches of another run with no workers, to tell what is stable in `first`."""
        return self.shaken("main")

    @functools.cached_property
    def twins(self) -> tuple[list[Fingerprints], list[str]] | None:
        """A worker's samples and their varying fields, if another worker gave just the same."""
        for one, other in itertools.combinations(self.shares, 2):
            common = one[: len(other)]
            kinds = {field: len(set(values(common, field))) for field in next(iter(common), ())}
            fields = [field for field, many in kinds.items() if many > 1]
            alike = evidence.differences(one, other).keys().isdisjoint(fields)
            if alike and max(kinds.values(), default=0) >= evidence.FEWEST:
                return one, fields
        return None
