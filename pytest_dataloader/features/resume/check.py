"""The check behind the `resume` setting: stop, save, build again, load, and compare the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from pytest_dataloader.checks import registry, text
from pytest_dataloader.checks.evidence import OTHER_SEED, ExtraRuns, Inconclusive
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.resume import comparison, wording
from pytest_dataloader.features.resume.comparison import Doubt, Epoch, Mismatch, SamplesRead
from pytest_dataloader.features.resume.messages import (
    AS_SAVED,
    Division,
    Resume,
    Saved,
    SavePoint,
    SaveStates,
)
from pytest_dataloader.features.resume.redivided import GroupEpoch, RedividedComparison
from pytest_dataloader.model.cell import MAIN, cells_of
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.settings import USUAL_STOP
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.programs import Experiment, Pass, Record

#: About this many samples after a stop are compared.
_COMPARED_SAMPLES = 16_384
#: The controller holds every sample's fingerprints, so a longer run is compared batch by batch.
_MOST_SAMPLES = 131_072
#: With batch_size=None a sample may be a ready-made batch, whose rows are fingerprinted too.
_UNBATCHED_WEIGHT = 16
#: With no `resume` setting, a shorter epoch than this is not stopped.
_FEWEST_BATCHES = 4


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [
        ComparingCheck(
            "resume-mismatch",
            resumes_where_it_stopped,
            order=90,
            applies=lambda real: bool(real.plan.settings.resume) or _may_look(real),
        )
    ]


def _may_look(real: Trace) -> bool:
    has_state = real.loader.has_state or bool(real.loader.sampler_with_state)
    return "resume" in real.plan.settings.unset and has_state


def _look(real: Trace, extra_runs: ExtraRuns, notes: list[str]) -> Finding | None:
    """A state that stands still within an epoch is meant for checkpoints between epochs."""
    batches = real.own_passes[0].batches if real.own_passes else 0
    if batches < _FEWEST_BATCHES:
        return None
    after = min(USUAL_STOP, batches // 2)
    stop, later = SavePoint(0, after), SavePoint(0, 2 * after - 1)
    runs = ResumeRuns(real, extra_runs, [stop, later], alone=False)
    saved = runs.unbroken.all(Saved)
    if unsaved := next((each for each in saved if each.culprits), None):
        notes.append(f"{unsaved.culprits[0].path} cannot be saved (resume-mismatch)")
    if len({each.state for each in saved if not each.error}) < 2:
        return None
    extra_runs.looks.append("resume")
    found = _judge(real, extra_runs, runs, {after: stop}, notes)
    if found and real.loader.sampler_with_state:
        # Training may never save it within an epoch, or may accept losing what was prefetched.
        notes.append(f"from {real.loader.state_holder}'s state, {found.first_line}")
        return None
    if found:
        found.notes.append(text.unasked("Resuming", "resume=off"))
    return found


def resumes_where_it_stopped(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding]:
    if real.plan.settings.resume:
        _require_state(real)
    name = real.loader.label or real.loader.name
    if real.loader.stateless:
        caveats.append(f"{name} has no state, so it was not resumed")
        return
    notes: list[str] = []
    try:
        find = _first_fault if real.plan.settings.resume else _look
        found = find(real, extra_runs, notes)
    finally:
        caveats += [f"{name}: {note}" if len(real.loaders) > 1 else note for note in notes]
    if found:
        yield found


def _require_state(real: Trace) -> None:
    if all(info.stateless for info in real.loaders.values()):
        raise UsageError(
            f"resume needs a loader with state_dict() and load_state_dict(), which "
            f"{real.loader.stateless} lacks: use torchdata's StatefulDataLoader, or give the two "
            "methods to its sampler or to the object that the source returns"
        )


def _first_fault(real: Trace, extra_runs: ExtraRuns, notes: list[str]) -> Finding | None:
    stops = dict(_stops(real, notes))
    if not stops:
        return None
    division = _new_division(real, notes)
    to_the_end = division != AS_SAVED
    runs = ResumeRuns(real, extra_runs, list(stops.values()), alone=False, to_the_end=to_the_end)
    if runs.are_shorter:
        notes.append(f"resuming was compared only up to batch {runs.batches:,} of an epoch")
    found = _judge(real, extra_runs, runs, stops, notes)
    if found or division == AS_SAVED:
        return found
    for after, stop in stops.items():
        outcome = _RedividedTrial(real, runs, after, stop, division).outcome()
        if isinstance(outcome, Doubt):
            notes.append(f"resume={after} with {division}: {outcome.words}")
        elif outcome:
            return outcome
    return None


def _new_division(real: Trace, notes: list[str]) -> Division:
    """What the settings ask for, where it differs from the cell."""
    settings = real.plan.settings
    workers, world_size = settings.resume_workers, settings.resume_world_size
    if workers and cells_of(settings) == [MAIN]:
        notes.append("resume_workers was not checked, since no cell has workers")
    if real.plan.cell == MAIN or workers == real.loader.workers:
        workers = None
    if world_size == settings.world_size:
        world_size = None
    return Division(workers, world_size)


def _judge(
    real: Trace,
    extra_runs: ExtraRuns,
    runs: ResumeRuns,
    stops: dict[int, SavePoint],
    notes: list[str],
) -> Finding | None:
    if any(each.is_refused for each in runs.unbroken.all(Saved)):
        notes.append("torch.load refuses its state unless it is given weights_only=False")
    for after, stop in stops.items():
        outcome = _Trial(real, runs, after, stop).outcome()
        if isinstance(outcome, Doubt):
            notes.append(f"resume={after}: {outcome.words}")
        elif outcome:
            outcome.without_workers = _fails_alone(real, extra_runs, after, stop)
            return outcome
    return None


def _stops(real: Trace, notes: list[str]) -> Iterator[tuple[int, SavePoint]]:
    """The setting counts batches from the run's start, through its epochs."""
    passes = [each for each in real.passes if each.loader == real.current]
    for after in sorted(real.plan.settings.resume):
        left = after
        for epoch, each in enumerate(passes):
            if left < each.batches or (left == each.batches and not each.cut_short):
                if left:
                    yield after, SavePoint(epoch, left)
                    break
            left -= each.batches
            if left == 0:
                notes.append(
                    f"resume={after} was not checked, since `batches` ends the epoch there"
                )
                break
        else:
            given = count(after - left, "batch", "batches")
            setting = "batches" if real.cut_short else "epochs"
            notes.append(
                f"resume={after} was not checked, since the run has only {given}; stop earlier, "
                f"or raise `{setting}`"
            )


def _fails_alone(real: Trace, extra_runs: ExtraRuns, after: int, stop: SavePoint) -> bool | None:
    if not real.loader.workers:
        return True
    try:
        outcome = _Trial(
            real, ResumeRuns(real, extra_runs, [stop], alone=True), after, stop
        ).outcome()
    except Inconclusive:
        return None
    return None if isinstance(outcome, Doubt) else outcome is not None


class _Trial:
    """One stopping point."""

    def __init__(
        self,
        real: Trace,
        runs: ResumeRuns,
        after: int,
        stop: SavePoint,
        division: Division = AS_SAVED,
    ) -> None:
        self._real, self._runs, self._stop, self._division = real, runs, stop, division
        self._unbroken = ranks_of(runs.unbroken)
        self._words = wording.Wording(real, after, stop, division)

    def outcome(self) -> Finding | Doubt | None:
        states = []
        for rank, trace in enumerate(self._unbroken):
            saved = next((each for each in trace.all(Saved) if each.stop == self._stop), None)
            if not saved:
                return Doubt("it was not checked, since another run of the epoch ended earlier")
            if saved.error:
                return self._words.not_saved(saved, rank)
            states.append(saved.state)
        outcome = self._resume(tuple(states), built_alike=False)
        if outcome is None:
            return None
        # A script may well seed itself before it builds its loader, as for a random split.
        again = self._resume(tuple(states), built_alike=True)
        if again is None:
            return Doubt(
                "it went on rightly only when the loader was built under the first run's seed, so "
                "the training script must set one"
            )
        if isinstance(outcome, Doubt):
            return outcome
        return again

    def _resume(self, states: tuple[bytes, ...], built_alike: bool) -> Finding | Doubt | None:
        resumed = self._runs.resumed(self._stop, states, built_alike, self._division)
        if not ended_well(resumed):
            cause = registry.cause(resumed)
            if not cause:
                why = resumed.refusal or "a callback failed"
                raise Inconclusive(f"a resumed run did not finish, since {why}")
            return self._words.not_resumed(resumed, cause)
        return self._verdict(resumed)

    def _verdict(self, resumed: Trace) -> Finding | Doubt | None:
        doubt = None
        for rank, trace in enumerate(ranks_of(resumed)):
            verdict = self._compare(rank, SamplesRead(self._unbroken[rank]), SamplesRead(trace))
            if isinstance(verdict, Mismatch):
                return self._words.mismatch(verdict, rank)
            doubt = doubt or verdict
        return doubt

    def _compare(
        self, rank: int, unbroken: SamplesRead, resumed: SamplesRead
    ) -> comparison.Verdict:
        matched = unbroken.is_matched and resumed.is_matched
        epoch, done = self._stop

        def others(number: int) -> comparison.Others:
            return functools.partial(self._runs.other, rank=rank, epoch=number, matched=matched)

        want, got = unbroken.epoch(epoch, matched), resumed.epoch(epoch, matched)
        in_order = self._real.loader.in_order or not self._real.loader.workers
        verdict = comparison.ResumeComparison(want, got, done, others(epoch), in_order).verdict()
        # What follows an epoch that was cut short depends on how far the workers had come.
        if verdict or not want.whole or epoch + 1 == self._runs.epochs:
            return verdict
        want, got = unbroken.epoch(epoch + 1, matched), resumed.epoch(epoch + 1, matched)
        return comparison.next_epoch(want, got, others(epoch + 1))


class _RedividedTrial(_Trial):
    """One stopping point, with another number of workers or ranks."""

    def _verdict(self, resumed: Trace) -> Finding | Doubt | None:
        if self._division.workers not in (None, resumed.loader.workers):
            return Doubt("it was not checked, since this loader's workers cannot be chosen")
        epoch, done = self._stop
        traces = [*self._unbroken, *ranks_of(resumed)]
        matched = all(SamplesRead(each).is_matched for each in traces)
        verdict = RedividedComparison(
            GroupEpoch.of(self._runs.unbroken, epoch, matched, done),
            GroupEpoch.of(resumed, epoch, matched),
            lambda: GroupEpoch.of(self._runs.control(self._division), epoch, matched),
        ).verdict()
        if isinstance(verdict, Mismatch):
            return self._words.mismatch(verdict, rank=None)
        return verdict


# The runs of the resume check: unbroken ones, each made at most once, and resumed ones.
#
# The states come from the very run that the resumed ones are compared with. So a loader that is
# never the same twice passes if its state holds what decides its data.


def _samples_in_a_batch(real: Trace) -> int:
    if not real.loader.batched:
        return _UNBATCHED_WEIGHT
    sizes = [batch.samples for batch in real.batches if batch.place.loader == real.current]
    return max([1, real.loader.batch_size or 0, *sizes])


def ranks_of(trace: Trace) -> list[Trace]:
    return trace.group


def ended_well(trace: Trace) -> bool:
    return all(each.finished and not each.failures for each in ranks_of(trace))


class ResumeRuns:
    def __init__(
        self,
        real: Trace,
        extra_runs: ExtraRuns,
        stops: list[SavePoint],
        alone: bool,
        to_the_end: bool = False,
    ) -> None:
        """`alone` runs them with no workers. `to_the_end` reads as far as can be compared."""
        self._extra_runs, self._stops = extra_runs, tuple(stops)
        self._division = Division(workers=0) if alone else AS_SAVED
        self._seed, self._ranks = real.plan.settings.seed, len(real.group)
        passes = [each for each in real.passes if each.loader == real.current]
        #: The epoch after a stop is compared too, where the cell has one.
        self.epochs = min(len(passes), max(stop.epoch for stop in stops) + 2)
        longest = max(each.batches for each in passes)
        # With room to spare, a resumed epoch that is too long is seen to its end.
        allowed = longest if any(each.cut_short for each in passes) else 2 * longest + 1
        size = _samples_in_a_batch(real)
        needed = max(stop.batches for stop in stops) + max(1, _COMPARED_SAMPLES // size)
        if to_the_end:
            needed = max(needed, _MOST_SAMPLES // (size * self.epochs))
        self.batches = min(allowed, needed)
        #: Whether the runs end before the cell's own run did.
        self.are_shorter = self.batches < longest
        self._record = Record(0, 0)
        if self.batches * size * self.epochs <= _MOST_SAMPLES:
            self._record = Record(_MOST_SAMPLES, _MOST_SAMPLES, batches=True)
        self._others: dict[tuple[int, bool], list[SamplesRead]] = {}
        self._controls: dict[Division, Trace] = {}
        self.unbroken = self._unbroken(self._seed, Experiment())

    def _run(self, program: SaveStates | Resume, seed: int, division: Division) -> Trace:
        workers, world_size = self._division if division == AS_SAVED else division
        # Fewer ranks read more batches each, and each worker may end with one that is not full.
        batches = self.batches * math.ceil(self._ranks / (world_size or self._ranks))
        batches += workers or 0
        return self._extra_runs.run_cell(
            program, seed=seed, batches=batches, workers=workers, world_size=world_size
        )

    def _unbroken(self, seed: int, experiment: Experiment, division: Division = AS_SAVED) -> Trace:
        passes = tuple(map(Pass, range(self.epochs)))
        trace = self._run(SaveStates(passes, self._record, experiment, self._stops), seed, division)
        if not ended_well(trace):
            found = registry.cause(trace)
            why = text.reason(found) if found else trace.refusal or "a failed callback"
            raise Inconclusive(f"an unbroken run, for `resume`, ended with {why}")
        return trace

    def other(self, number: int, perturb: bool, rank: int, epoch: int, matched: bool) -> Epoch:
        """Of an unbroken run with another seed. `perturb` also moves the dataset's generators."""
        if (number, perturb) not in self._others:
            trace = self._unbroken(self._seed + number * OTHER_SEED, Experiment(perturb=perturb))
            self._others[number, perturb] = [SamplesRead(each) for each in ranks_of(trace)]
        return self._others[number, perturb][rank].epoch(epoch, matched)

    def control(self, division: Division) -> Trace:
        """An unbroken run with other numbers of workers or ranks, and with another seed."""
        if division not in self._controls:
            self._controls[division] = self._unbroken(
                self._seed + OTHER_SEED, Experiment(perturb=True), division
            )
        return self._controls[division]

    def resumed(
        self, stop: SavePoint, states: tuple[bytes, ...], built_alike: bool, division: Division
    ) -> Trace:
        """The `seed` setting would hide a shuffle that is not saved, so this run has another.

        With `built_alike` it gets that only after the source has built the loader.
        """
        passes = tuple(map(Pass, range(stop.epoch, min(self.epochs, stop.epoch + 2))))
        if division.world_size:
            # No rank has a state of its own then, so all load the one that a checkpoint holds.
            states = states[:1] * division.world_size
        other = self._seed + OTHER_SEED
        late = other if built_alike else None
        program = Resume(passes, self._record, states=states, done=stop.batches, seed=late)
        return self._run(program, self._seed if built_alike else other, division)
