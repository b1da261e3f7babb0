"""The runs of the resume check: unbroken ones, each made at most once, and resumed ones.

The states come from the very run that the resumed ones are compared with. So a loader that is
never the same twice passes if its state holds what decides its data.
"""

from __future__ import annotations

from pytest_dataloader.checks import judge
from pytest_dataloader.checks.evidence import OTHER_SEED, ExtraRuns, Inconclusive
from pytest_dataloader.checks.resume.rows import Epoch, Reading
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Resume, SaveStates, Stop

#: About this many samples after a stop are compared.
_COMPARED_SAMPLES = 16_384
#: The controller holds every sample's fingerprints, so a longer run is compared batch by batch.
_MOST_SAMPLES = 131_072
#: With batch_size=None a sample may be a ready-made batch, whose rows are fingerprinted too.
_UNBATCHED_WEIGHT = 16


def _samples_in_a_batch(real: Trace) -> int:
    if not real.loader.batched:
        return _UNBATCHED_WEIGHT
    sizes = [batch.samples for batch in real.batches if batch.place.loader == real.current]
    return max([1, real.loader.batch_size or 0, *sizes])


def ranks_of(trace: Trace) -> list[Trace]:
    return trace.group


def ended_well(trace: Trace) -> bool:
    return all(each.finished and not each.failures for each in ranks_of(trace))


class Runs:
    def __init__(self, real: Trace, extra_runs: ExtraRuns, stops: list[Stop], alone: bool) -> None:
        """`alone` runs them with no workers."""
        self._extra_runs, self._stops, self._alone = extra_runs, tuple(stops), alone
        self._seed = real.plan.settings.seed
        passes = [each for each in real.passes if each.loader == real.current]
        #: The epoch after a stop is compared too, where the cell has one.
        self.epochs = min(len(passes), max(stop.epoch for stop in stops) + 2)
        longest = max(each.batches for each in passes)
        # With room to spare, a resumed epoch that is too long is seen to its end.
        allowed = longest if any(each.cut_short for each in passes) else 2 * longest + 1
        size = _samples_in_a_batch(real)
        needed = max(stop.batches for stop in stops) + max(1, _COMPARED_SAMPLES // size)
        self.batches = min(allowed, needed)
        #: Whether the runs end before the cell's own run did.
        self.are_shorter = self.batches < longest
        self._record = Record(0, 0)
        if self.batches * size * self.epochs <= _MOST_SAMPLES:
            self._record = Record(_MOST_SAMPLES, _MOST_SAMPLES, batches=True)
        self._others: dict[tuple[int, bool], list[Reading]] = {}
        self.unbroken = self._unbroken(self._seed, Experiment())

    def _run(self, program: SaveStates | Resume, seed: int) -> Trace:
        return self._extra_runs.run_cell(
            program, seed=seed, batches=self.batches, alone=self._alone
        )

    def _unbroken(self, seed: int, experiment: Experiment) -> Trace:
        passes = tuple(map(Pass, range(self.epochs)))
        trace = self._run(SaveStates(passes, self._record, experiment, self._stops), seed)
        if not ended_well(trace):
            found = judge.cause(trace)
            why = found.text.partition("\n")[0] if found else trace.refusal or "a failed callback"
            raise Inconclusive(f"an unbroken run, for `resume`, ended with {why}")
        return trace

    def other(self, number: int, perturb: bool, rank: int, epoch: int, matched: bool) -> Epoch:
        """Of an unbroken run with another seed. `perturb` also moves the dataset's generators."""
        if (number, perturb) not in self._others:
            trace = self._unbroken(self._seed + number * OTHER_SEED, Experiment(perturb=perturb))
            self._others[number, perturb] = [Reading(each) for each in ranks_of(trace)]
        return self._others[number, perturb][rank].epoch(epoch, matched)

    def resumed(self, stop: Stop, states: tuple[bytes, ...], built_alike: bool) -> Trace:
        """The `seed` setting would hide a shuffle that is not saved, so this run has another.

        With `built_alike` it gets that only after the source has built the loader.
        """
        passes = tuple(map(Pass, range(stop.epoch, min(self.epochs, stop.epoch + 2))))
        other = self._seed + OTHER_SEED
        late = other if built_alike else None
        program = Resume(passes, self._record, states=states, done=stop.batches, seed=late)
        return self._run(program, self._seed if built_alike else other)
