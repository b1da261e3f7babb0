"""The trainer of a profile. Like the referee it has no taps, so that it times torch and not us.

`fresh.main` starts it. It builds the source once, times the first loader under each setting that
the search asks for, and answers with `Timings`. An error under the loader's own settings ends the
run. Under any other it only rules that setting out.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.child.trainer.referee import PlainTrainer
from pytest_dataloader.features.profile.child.breakdown import Timekeeper
from pytest_dataloader.features.profile.child.search import Search
from pytest_dataloader.features.profile.child.stopwatch import Stopwatch
from pytest_dataloader.features.profile.messages import Timings, Tune
from pytest_dataloader.features.profile.result import Trial
from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.units import count
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.progress import Answer, Doing
from pytest_dataloader.system import cgroups


def _last_line(error: Exception) -> str:
    """torch puts a worker's traceback in the message, with the error itself at the end."""
    return str(describe(error)).strip().rpartition("\n")[2]


@changes.experiment(
    "`profile` varies the workers of one loader, and at last does a worker's work in the trainer, "
    "which py-spy may read.",
    test="test_a_planted_bottleneck_is_named",
    blind_spot="The settings that it advises are checked in a run of their own.",
)
class Profiler(PlainTrainer):
    def _train(self) -> None:
        loader = next(self._stages())[0]
        if sources.uses_threads(loader.inner):
            raise UsageError("this loader's workers are threads, which `profile` cannot vary")
        if loader.holder:
            raise UsageError(
                f"`profile` tunes one DataLoader, and {type(loader.outer).__name__} has other "
                "workers: name the DataLoader that has them, or its dataset"
            )
        program = self._plan.program
        assert isinstance(program, Tune)
        own = loader.inner.num_workers, loader.inner.prefetch_factor
        stopwatch = Stopwatch(loader, self._plan, self._channel)

        def measure(untried: Trial) -> Trial:
            self._channel.emit(Doing(f"timing {count(untried.workers, 'worker')}"))
            try:
                return stopwatch.measure(untried)
            except Exception as error:
                if isinstance(error, UsageError) or (untried.workers, untried.prefetch) == own:
                    raise
                return replace(untried, obstacle=_last_line(error))

        search = Search(program.room, program.step_seconds, measure)
        trials = self._search(search, stopwatch, *own)
        timings = Timings(
            trials,
            stopwatch.persistent,
            stopwatch.epoch_batches,
            stopwatch.batches_read,
            stopwatch.samples_per_batch,
        )
        self._channel.emit(Doing("timing each part"))
        try:
            timekeeper = Timekeeper(loader.inner, self._channel)
            timings.breakdown = timekeeper.run(program.seconds, stopwatch.suspects, timings.caveats)
        except Exception as error:
            timings.caveats.append(f"the parts of a batch could not be timed: {_last_line(error)}")
        self._channel.emit(Answer(timings))

    def _search(
        self, search: Search, stopwatch: Stopwatch, own_workers: int, own_prefetch: int | None
    ) -> list[Trial]:
        """Workers come first, since they would inherit what a pass with none leaves open."""
        asked_workers, asked_prefetch = self._plan.settings.workers, self._plan.settings.prefetch
        if own_workers:
            search.trial(own_workers, own_prefetch)
        if asked_workers:
            prefetches = asked_prefetch or [own_prefetch or 2]
            search.try_each(sorted(asked_workers, reverse=True), prefetches)
        else:
            for prefetch in asked_prefetch or [None]:
                search.add_workers(cgroups.usable_cores(), prefetch)
            if not asked_prefetch:
                search.add_prefetch(stopwatch.has_stalls)
            search.trial(0, None)
        present = search.trial(own_workers, own_prefetch)
        return [present, *(each for each in search.trials if each is not present)]
