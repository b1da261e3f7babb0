"""Random draws of a map-style dataset that repeat between workers, or between epochs.

Every batch is asked for twice in a row. Two workers then read the same indices, and with no
workers one process reads them twice. A field that varies between the twins in one process, and
never between the workers, comes from a generator that the workers copied.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from pytest_dataloader.checks import evidence
from pytest_dataloader.checks.data import randomness
from pytest_dataloader.checks.evidence import Differences
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Request
from pytest_dataloader.protocol.samples import Fingerprints, Samples

#: With this many samples, a draw that changes one in four still shows `evidence.ENOUGH` times.
_SAMPLES = 48
#: Batches are cut to this size, so that those samples take several fetches.
_BATCH_SIZE = 8
#: A collate_fn draws once for a whole batch, so it needs this many batches.
_COLLATED_BATCHES = 24


class Twins:
    def __init__(
        self,
        real: Trace,
        extra_runs: evidence.ExtraRuns,
        suspects: list[str],
        fetches: list[Samples],
    ) -> None:
        """The twins read the indices of `fetches`, in which the suspects have drawn."""
        self._fetches = fetches
        self._real = real
        self._extra_runs = extra_runs
        self._suspects = suspects
        self._record = replace(evidence.RECORD_ALL, batches=real.loader.custom_collate)
        self._same = Experiment(real.loader.generators)
        self._epochs = evidence.epochs_of(real)
        try:
            self._order = self._doubled(_BATCH_SIZE)
            self._alone = self._run(self._same)
        except evidence.Inconclusive:
            # The collate_fn may need the whole batch.
            self._order = self._doubled(None)
            self._alone = self._run(self._same)

    def check(self) -> Finding | None:
        if not self._is_random_alone():
            return None
        start = self._real.start
        # A fork stands in for a spawn, which is slow, for as long as the loader looks healthy.
        try:
            forked = self._run(self._same, "fork")
        except evidence.Inconclusive:
            if start == "fork":
                raise
            return self._judge(self._run(self._same, start), start)
        found = self._judge(forked, "fork")
        if not found or start == "fork":
            return found
        if self._fork_misleads(forked):
            return None
        return self._judge(self._run(self._same, start), start)

    def _doubled(self, batch_size: int | None) -> tuple[Request, ...]:
        order: list[Request] = []
        size = 0
        for fetch in itertools.cycle(self._fetches):
            for_collate = self._record.batches and batch_size and len(order) < 2 * _COLLATED_BATCHES
            if size >= _SAMPLES and not for_collate:
                break
            order += [evidence.request_for(self._real, fetch, batch_size)] * 2
            size += len(fetch.samples[:batch_size])
        return tuple(order)

    def _run(self, experiment: Experiment, start: str = "main") -> Trace:
        passes = [Pass(epoch, self._order) for epoch in self._epochs]
        return self._extra_runs.run(passes, self._record, experiment, start=start, workers=2)

    def _is_random_alone(self) -> bool:
        alone = self._alone
        return bool(evidence.often(_between_twins(alone)) or evidence.often(_between_epochs(alone)))

    def _fork_misleads(self, forked: Trace) -> bool:
        """Whether generators that began alike in the forks began differently in the real run."""
        copied = [path for path in self._suspects if self._began_alike(forked, path)]
        return bool(copied) and not any(self._began_alike(self._real, path) for path in copied)

    def _began_alike(self, trace: Trace, path: str) -> bool:
        firsts = [
            history.get(0)
            for epoch in self._epochs
            for history in evidence.histories(trace, epoch).get(path, {}).values()
        ]
        return len(set(firsts)) < len(firsts)

    def _judge(self, twins: Trace, start: str) -> Finding | None:
        if self._real.loader.workers > 1 and (found := self._duplicated(twins, start)):
            return found
        return self._frozen(twins)

    def _duplicated(self, twins: Trace, start: str) -> Finding | None:
        if not (generators := self._in_step(twins)):
            return None
        varying = _between_twins(self._alone)
        fields = _only_in(varying, _between_twins(twins))
        if not fields and not all(map(evidence.is_global, generators)):
            # Healthy noise from a global generator may hide the stored one's.
            shaken = self._run(replace(self._same, perturb=True))
            varying = evidence.differences_in_epoch(self._alone, shaken, 0)
            pinned = self._run(replace(self._same, pin_globals=True), start)
            fields = _only_in(varying, _between_twins(pinned))
        if not fields:
            return None
        field = fields[0]
        proof = (
            f"With no workers, {field} came out differently in {len(varying[field])} "
            "repeated reads. Two workers that read the same indices drew the same every time."
        )
        return randomness.duplicated(self._real, generators, field, proof)

    def _in_step(self, twins: Trace) -> list[str]:
        """The suspects whose copies in the two workers went through the same states."""
        return [
            path
            for path, copies in evidence.histories(twins, 0).items()
            if path in self._suspects
            and evidence.in_step(copies.get(0, {}), copies.get(1, {}))
            and not self._is_seeded_from_the_index(path)
        ]

    def _is_seeded_from_the_index(self, path: str) -> bool:
        """Such a generator ends both reads of a batch in one state, even in a single process."""
        copies = evidence.histories(self._alone, 0).get(path, {})
        return any(history.get(1) == history.get(2) for history in copies.values())

    def _frozen(self, twins: Trace) -> Finding | None:
        if not evidence.fetches(twins, 1):
            return None
        varying = _between_epochs(self._alone)
        replayed = evidence.replayed_each_epoch(twins)
        generators = [path for path in replayed if path in self._suspects]
        if self._real.loader.key:
            # A replay lacks what a script does between epochs, so its own run must show it too.
            generators = [path for path in generators if self._begins_again(path)]
            if not generators:
                return None
        first = _first_twins(self._alone, 0)
        for field in _only_in(varying, _between_epochs(twins)):
            # A lone number with no generator behind it may be a counter.
            if generators or evidence.is_array(first, field):
                found = randomness.frozen(self._real, generators, field, len(varying[field]))
                found._may_be_meant = not evidence.shuffles(self._real)
                return found
        return None

    def _begins_again(self, path: str) -> bool:
        first, second = (evidence.histories(self._real, n).get(path, {}).get(0, {}) for n in (0, 1))
        return 0 in first and first[0] == second.get(0)


def _first_twins(run: Trace, epoch: int) -> list[Fingerprints]:
    return evidence.with_batches(evidence.fetches(run, epoch)[::2])


def _between_twins(run: Trace) -> Differences:
    second_twins = evidence.with_batches(evidence.fetches(run, 0)[1::2])
    return evidence.differences(_first_twins(run, 0), second_twins)


def _between_epochs(run: Trace) -> Differences:
    return evidence.differences(_first_twins(run, 0), _first_twins(run, 1))


def _only_in(alone: Differences, with_workers: Differences) -> list[str]:
    """The fields that often vary with no workers, and never with them."""
    return [field for field in evidence.often(alone) if field not in with_workers]
