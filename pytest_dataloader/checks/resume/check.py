"""The check behind the `resume` setting: stop, save, build again, load, and compare the rest."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from pytest_dataloader.checks import judge
from pytest_dataloader.checks.evidence import ExtraRuns, Inconclusive
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.resume import comparison, wording
from pytest_dataloader.checks.resume.comparison import Doubt, Mismatch
from pytest_dataloader.checks.resume.rows import Reading
from pytest_dataloader.checks.resume.runs import Runs, ended_well, ranks_of
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.programs import Stop


@on_extra_runs(90, "resume-mismatch", applies=lambda real: bool(real.plan.settings.resume))
def resumes_where_it_stopped(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding]:
    _require_state(real)
    name = real.loader.label or real.loader.name
    if real.loader.stateless:
        caveats.append(f"{name} has no state, so it was not resumed")
        return
    notes: list[str] = []
    try:
        found = _first_fault(real, extra_runs, notes)
    finally:
        caveats += [f"{name}: {note}" if len(real.loaders) > 1 else note for note in notes]
    if found:
        yield found


def _require_state(real: Trace) -> None:
    if all(info.stateless for info in real.loaders.values()):
        raise UsageError(
            f"resume needs a loader with state_dict() and load_state_dict(), which "
            f"{real.loader.stateless} lacks: use torchdata's StatefulDataLoader, or give the two "
            "methods to the object that the source returns"
        )


def _first_fault(real: Trace, extra_runs: ExtraRuns, notes: list[str]) -> Finding | None:
    stops = dict(_stops(real, notes))
    if not stops:
        return None
    runs = Runs(real, extra_runs, list(stops.values()), alone=False)
    if runs.are_shorter:
        notes.append(f"resuming was compared only up to batch {runs.batches:,} of an epoch")
    for after, stop in stops.items():
        outcome = _Trial(real, runs, after, stop).outcome()
        if isinstance(outcome, Doubt):
            notes.append(f"resume={after}: {outcome.words}")
        elif outcome:
            outcome.without_workers = _fails_alone(real, extra_runs, after, stop)
            return outcome
    return None


def _stops(real: Trace, notes: list[str]) -> Iterator[tuple[int, Stop]]:
    """The setting counts batches from the run's start, through its epochs."""
    passes = [each for each in real.passes if each.loader == real.current]
    for after in sorted(real.plan.settings.resume):
        left = after
        for epoch, each in enumerate(passes):
            if left < each.batches or (left == each.batches and not each.cut_short):
                if left:
                    yield after, Stop(epoch, left)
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


def _fails_alone(real: Trace, extra_runs: ExtraRuns, after: int, stop: Stop) -> bool | None:
    if not real.loader.workers:
        return True
    try:
        outcome = _Trial(real, Runs(real, extra_runs, [stop], alone=True), after, stop).outcome()
    except Inconclusive:
        return None
    return None if isinstance(outcome, Doubt) else outcome is not None


class _Trial:
    """One stopping point."""

    def __init__(self, real: Trace, runs: Runs, after: int, stop: Stop) -> None:
        self._real, self._runs, self._stop = real, runs, stop
        self._unbroken = ranks_of(runs.unbroken)
        self._words = wording.Wording(real, after, stop)

    def outcome(self) -> Finding | Doubt | None:
        states = []
        for rank, trace in enumerate(self._unbroken):
            saved = next((each for each in trace.saved if each.stop == self._stop), None)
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
        resumed = self._runs.resumed(self._stop, states, built_alike)
        if not ended_well(resumed):
            cause = judge.cause(resumed)
            if not cause:
                why = resumed.refusal or "a callback failed"
                raise Inconclusive(f"a resumed run did not finish, since {why}")
            return self._words.not_resumed(resumed, cause)
        doubt = None
        for rank, trace in enumerate(ranks_of(resumed)):
            verdict = self._compare(rank, Reading(self._unbroken[rank]), Reading(trace))
            if isinstance(verdict, Mismatch):
                return self._words.mismatch(verdict, rank)
            doubt = doubt or verdict
        return doubt

    def _compare(self, rank: int, unbroken: Reading, resumed: Reading) -> comparison.Verdict:
        matched = unbroken.is_matched and resumed.is_matched
        epoch, done = self._stop

        def others(number: int) -> comparison.Others:
            return functools.partial(self._runs.other, rank=rank, epoch=number, matched=matched)

        want, got = unbroken.epoch(epoch, matched), resumed.epoch(epoch, matched)
        in_order = self._real.loader.in_order or not self._real.loader.workers
        verdict = comparison.Comparison(want, got, done, others(epoch), in_order).verdict()
        # What follows an epoch that was cut short depends on how far the workers had come.
        if verdict or not want.whole or epoch + 1 == self._runs.epochs:
            return verdict
        want, got = unbroken.epoch(epoch + 1, matched), resumed.epoch(epoch + 1, matched)
        return comparison.next_epoch(want, got, others(epoch + 1))
