"""The looks that follow a cell which has passed: its last batch, a second epoch, and two ranks.

A user who does not know the cause will not know which setting shows it. So each look stands in for
a setting that was left unset. It fails the test only for what cannot be meant, and anything else is
a caveat that names the code. The resume check makes its own look.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from pytest_dataloader.checks import evidence, registry, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model import changes
from pytest_dataloader.model.codes import all_codes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.loaders import samplers, sources
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Experiment, Pass, Replay, Request
from pytest_dataloader.protocol.progress import AskedForRanks, LastRequests, Phase
from pytest_dataloader.protocol.scripts import ANOTHER_EPOCH, Stop
from pytest_dataloader.runner import judging
from pytest_dataloader.runner.attempt import attempt, short_stall
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.confirm import Ruling, confirm
from pytest_dataloader.runner.extra_runs import ExtraRuns, for_current_loader

#: After a run that was cut short, a look reads no more batches in an epoch than this.
_BATCHES_AFTER_A_CUT = 100
#: A look and its extra runs take about this many times as long as the cell's own run.
_COST, _LEAST_SECONDS = 4, 5.0
_BETWEEN_EPOCHS = (
    "missing-samples",
    "frozen-randomness",
    "frozen-shuffle",
    "stale-worker-state",
    "dataset-mutated",
    "process-leak",
)
_BETWEEN_RANKS = ("uneven-ranks", "duplicate-samples", "missing-samples", "duplicate-randomness")


@dataclass(frozen=True)
class Sighting:
    """A finding, with the run that showed it."""

    found: Finding
    job: Job
    trace: Trace

    def confirm(self, caller: Caller) -> Ruling | None:
        """The referee has only the plain loop, so it cannot read a last batch alone."""
        if self.trace.finished or isinstance(self.trace.plan.program, Replay):
            return None
        return confirm(self.job, self.trace, self.found, caller)


def wants_second_epoch(trace: Trace, finite: frozenset[int] = frozenset()) -> bool:
    """`finite` has the loaders whose samplers were seen to end, though the run was cut short."""
    if "epochs" not in trace.plan.settings.unset or not trace.delivered:
        return False
    if trace.loader.key:
        # A script that has ended by itself has shown all its epochs.
        stop = trace.last(Stop)
        if not (stop and stop.deed == ANOTHER_EPOCH) or any(each.epoch for each in trace.passes):
            return False
    cut = {done.loader for done in trace.passes if done.cut_short} - finite
    return all(info.length and not info.stream for n, info in trace.loaders.items() if n in cut)


def with_second_epoch(settings: Settings, trace: Trace) -> Settings:
    """A stream may wait for more data for ever, so it does not get the whole `stall`."""
    has_stream = any(info.stream for info in trace.loaders.values())
    stall = short_stall(trace) if has_stream else settings.stall
    return replace(settings, epochs=2, stall=stall, resume=(), unset=())


@changes.experiment(
    "After a pass, the last batch, a second epoch and two ranks are tried in runs of their own.",
    test="test_the_looks_leave_the_cells_counts_and_callbacks_alone",
    blind_spot="What a look finds and healthy code does too is a caveat.",
)
class Looks:
    def __init__(self, job: Job, trace: Trace, caller: Caller, caveats: list[str]) -> None:
        self._job, self._trace = replace(job, step=None, keep=0), trace
        self._caller, self._caveats = caller.quietly(), caveats
        self._settings = trace.plan.settings
        self._finite: set[int] = set()
        #: A run of two epochs, if there is one.
        self._two_epochs = trace

    def sightings(self) -> Iterator[Sighting]:
        """Up to the first that is not ignored."""
        if judging.compares_nothing(self._settings):
            return
        for look in (self._last_batches, self._second_epoch, self._two_ranks):
            for sighting in look():
                yield sighting
                if sighting.found.code not in self._settings.ignore:
                    return

    def _may_begin(self, look: str) -> bool:
        if not self._caller.has_time(_LEAST_SECONDS + _COST * self._trace.seconds):
            self._caveats.append(f"the test's timeout left no time to try {look}")
            return False
        return True

    def _last_batches(self) -> Iterator[Sighting]:
        """A length that is off by one shows only at the end of the epoch."""
        cut = dict.fromkeys(done.loader for done in self._trace.passes if done.cut_short)
        for number in list(cut)[: judging.COMPARED_LOADERS]:
            part = replace(self._trace, current=number)
            is_own_end = part.loader.feed is None or part.loader.feed.is_countable
            is_indexed = not (part.loader.stream or part.is_host)
            if is_indexed and is_own_end and self._may_begin("the last batch"):
                yield from self._last_batch(part)

    def _last_batch(self, part: Trace) -> Iterator[Sighting]:
        runs, settings = ExtraRuns(self._job, part, self._caller), self._settings
        experiment = Experiment(find_last=part.own_passes[0].batches)
        try:
            asked = runs.run([Pass(0)], evidence.NO_SAMPLES, experiment).last(LastRequests)
        except evidence.Inconclusive as reason:
            self._caveats.append(f"the last batch was not read, since {reason}")
            return
        if not asked:
            return
        self._finite.add(part.current)
        if asked.last is None:
            return

        def read(request: Request) -> tuple[Trace, Finding | None]:
            trace = runs.read_alone(request)
            return trace, registry.cause(trace)

        self._caller.looks.append("last batch")
        trace, found = read(asked.last)
        if not found:
            return
        if read(asked.earlier)[1]:
            self._caveats.append(f"its batches fail out of their order, with {found.first_line}")
            return
        job = for_current_loader(self._job, part)
        found = judging.explained(found, job, trace, self._caller)
        found.notes.append(
            f"This is the epoch's last batch. The run was cut short after {settings.batches:,}, so "
            "it was read alone."
        )
        yield Sighting(found, job, trace)

    def _attempt(
        self, job: Job, settings: Settings, sought: tuple[str, ...]
    ) -> tuple[Trace, Finding | None]:
        own = self._trace.plan
        if self._trace.cut_short and settings.batches:
            settings = replace(settings, batches=min(settings.batches, _BATCHES_AFTER_A_CUT))
        unsought = tuple(code for code in all_codes() if code not in sought)
        program = judging.training(job, own.cell, settings)
        plan = Plan(own.cell, settings, own.backend, program, unsought=unsought)
        return attempt(job, plan, replace(self._caller, usual_trainer=self._trace.trainer))

    def _second_epoch(self) -> Iterator[Sighting]:
        """Cells that load in one way share a look that has shown nothing."""
        way, said = self._way_of_loading(), len(self._caveats)
        if way in self._caller.sound_epochs:
            return
        sightings = list(self._try_second_epoch())
        is_sound = self._two_epochs is not self._trace and len(self._caveats) == said
        if way and is_sound and not sightings:
            self._caller.sound_epochs.add(way)
        yield from sightings

    def _way_of_loading(self) -> Hashable:
        """None where the numbers of workers and of prefetched batches may decide the outcome."""
        settings, loaders = self._settings, self._trace.loaders.values()
        has_limit = settings.shm or settings.memory or settings.worker_memory or settings.open_files
        # The look with two ranks asks the second epoch whether the loader shuffles.
        if has_limit or self._asks_for_ranks or any(e.stream or e.is_endless for e in loaders):
            return None
        return self._trace.plan.cell.start, tuple((e.start, e.persistent) for e in loaders)

    @property
    def _asks_for_ranks(self) -> bool:
        return self._settings.group_of_one or self._trace.has(AskedForRanks)

    def _try_second_epoch(self) -> Iterator[Sighting]:
        look = "a second epoch"
        if not (wants_second_epoch(self._trace, frozenset(self._finite)) and self._may_begin(look)):
            return
        job, settings = self._job, with_second_epoch(self._settings, self._trace)
        if job.script:
            # Its ranks are the script's own, and no condition of the run.
            settings = replace(settings, world_size=1)
        elif not job.before_epoch:
            job = replace(job, before_epoch=samplers.set_every_epoch)
        try:
            trace, found = self._attempt(job, settings, _BETWEEN_EPOCHS)
        except UsageError as error:
            self._caveats.append(f"{look} could not be tried: {error}")
            return
        if failure := next((each for each in trace.failures if each.phase == Phase.CALLBACK), None):
            error_line = text.headline(failure.error)
            self._caveats.append(
                f"{look} was not tried, since setting its epoch raised {error_line}"
            )
            return
        if found and not trace.own_passes:
            self._caveats.append(f"{look} was not tried, since a new run met {found.first_line}")
            return
        self._caller.looks.append("second epoch")
        note = text.unasked("A second epoch", "epochs=1")
        if found and trace.loader.stream and found.code == "hang":
            self._caveats.append(f"in {look}, {found.first_line}")
        elif found:
            found = judging.explained(found, job, trace, self._caller)
            found.notes.append(note)
            yield Sighting(found, job, trace)
        elif trace.finished and not trace.has_twin:
            self._two_epochs = trace
            yield from self._compare(job, trace, f"in {look}", note)

    def _two_ranks(self) -> Iterator[Sighting]:
        job, own = self._job, self._settings
        asks = self._asks_for_ranks
        is_function = not (job.script or sources.is_built(job.source))
        if not (
            "world_size" in own.unset and asks and is_function and self._may_begin("two ranks")
        ):
            return
        # The limits are a container's, and nothing says how many ranks it is meant for.
        settings = replace(own, world_size=2, ranks=1, shm=None, memory=None, worker_memory=None)
        settings = replace(settings, epochs=1, stall=short_stall(self._trace), resume=(), unset=())
        try:
            trace, found = self._attempt(job, settings, _BETWEEN_RANKS)
        except UsageError as error:
            self._caveats.append(f"two ranks could not be tried: {error}")
            return
        self._caller.looks.append("two ranks")
        if found or not all(rank.finished for rank in trace.group):
            why = found.first_line if found else "a callback failed"
            self._caveats.append(f"with two ranks, {why}")
            return
        note = text.unasked("A run with two ranks", "world_size=1")
        yield from self._compare(job, trace, "with two ranks", note)

    def _compare(self, job: Job, trace: Trace, where: str, note: str) -> Iterator[Sighting]:
        def is_fault(found: Finding) -> bool:
            # Only evaluation, whose order is fixed, can do with ranks of unequal length.
            is_uneven = found.code == "uneven-ranks" and self._all_shuffle()
            if found._may_be_meant and not is_uneven:
                self._caveats.append(f"{where}, {found.first_line}")
                return False
            return True

        said: list[str] = []
        for found in judging.silent_faults(job, trace, self._caller, said, is_fault):
            found.notes.append(note)
            yield Sighting(found, job, trace)
        self._caveats += [f"{where}, {each}" for each in said if each not in self._caveats]

    def _all_shuffle(self) -> bool:
        trace = self._two_epochs
        parts = (trace.part_of(number, 2) for number in trace.loaders)
        return all(map(evidence.shuffles, parts))
