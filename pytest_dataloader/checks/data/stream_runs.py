"""A stream as the workers gave it, beside runs of it with no workers.

The rules in `streams` and `stream_draws` share one `StreamRuns`, so that no reference run is
made twice.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from pytest_dataloader.checks import evidence, ledger
from pytest_dataloader.checks.evidence import values
from pytest_dataloader.checks.ledger import Identity, Ledger
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.ledger import Row
from pytest_dataloader.protocol.programs import Experiment, Pass, Record

#: A reference run reads at least so many samples, and fingerprints at most so many in full.
_LEAST_READ, _MOST_FINGERPRINTED = 256, 4096


class StreamRuns:
    def __init__(self, real: Trace, extra_runs: evidence.ExtraRuns) -> None:
        self.real, self._extra_runs = real, extra_runs
        self.workers = real.loader.any_workers
        #: The first epoch with workers, and each worker's part of it.
        self.got = Ledger.of(real)
        self.shares = list(self.got.shares.values())
        self._length = max(_LEAST_READ, self._times_as_long() * len(self.got.rows))
        #: Starts the stored generators as they started in the real run.
        self.same = Experiment(real.loader.generators)
        passes = [Pass(epoch) for epoch in evidence.epochs_of(real) or [0]]
        self.reference = self._run(passes, self.same)
        #: The first epoch with no workers.
        self.first = Ledger.of(self.reference)
        self.caveats: list[str] = []

    def _times_as_long(self) -> int:
        """How far a reference must read, against the workers, to tell repeats and gaps."""
        if self.got.has_ids:
            return self.workers + 1
        if self.got.whole:
            return 2
        if len(self.shares) < 2:
            return 0
        columns = ([values(each, field) for each in self.shares[:2]] for field in self.got.rows[0])
        return any(evidence.is_reordering(one, other) for one, other in columns)

    def _run(self, passes: list[Pass], experiment: Experiment, start: str = "main") -> Trace:
        loader = self.real.loader
        record = Record(0, min(self._length, _MOST_FINGERPRINTED), batches=loader.custom_collate)
        batches = self._length // (loader.batch_size or 1) + 2
        return self._extra_runs.run(passes, record, experiment, start=start, batches=batches)

    def again(self, experiment: Experiment, start: str = "main") -> Trace:
        return self._run([Pass(0)], experiment, start)

    def shaken(self, start: str) -> Trace:
        """A run in which all that is random comes out differently."""
        seed = self.real.plan.settings.seed + evidence.OTHER_SEED
        return self._run([Pass(0, seed=seed)], replace(self.same, perturb=True), start)

    @functools.cached_property
    def second(self) -> Trace:
        """Another run with no workers, to tell what is stable in `first`."""
        return self.shaken("main")

    @functools.cached_property
    def twins(self) -> tuple[list[Row], Identity] | None:
        """A worker's samples and their varying fields, if another worker gave just the same."""
        for one, other in itertools.combinations(self.shares, 2):
            identity = Identity(ledger.varying([row.fields for row in one[: len(other)]]))
            pair = Ledger([*one, *other], whole=False)
            if identity.fields and any(ledger.twins(pair, identity, evidence.FEWEST)):
                return one, identity
        return None
