"""A trainer in a command that is only watched. Its `Follower` makes it.

The process is the user's own, so it gets taps and nothing else: no condition, and no repair.
"""

from __future__ import annotations

from typing import NoReturn

from pytest_dataloader.child.taps.install import join_run
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import workers
from pytest_dataloader.child.trainer.pacing import Pacer
from pytest_dataloader.child.trainer.script import Runner
from pytest_dataloader.child.trainer.script_follower import Follower
from pytest_dataloader.child.trainer.script_pacing import ScriptObserver
from pytest_dataloader.protocol.job import Script, ScriptLimits
from pytest_dataloader.protocol.progress import Note, Phase
from pytest_dataloader.protocol.setup import TrainerSetup

_UNCUT = Script("", limits=ScriptLimits(batches=None, epochs=1))


class WatchedTrainer:
    def __init__(self, setup: TrainerSetup) -> None:
        join_run(setup.process)
        workers.known.clear()
        self._reporter = current_reporter()
        self._reporter.slot.enter(Phase.SOURCE)
        self._pacer = Pacer(setup.container)

    def runner(self, follower: Follower) -> Runner:
        settings, channel = self._reporter.plan.settings, self._reporter.channel
        return Runner(_UNCUT, settings, channel, ScriptObserver(self._pacer), follower, _never)

    def become_rank(self, rank: int, size: int) -> None:
        """No samples are compared, so nothing here depends on the rank."""

    def report(self, error: BaseException) -> None:
        workers.report_deaths()
        workers.report_bad_exits()
        failure = self._reporter.failure(self._pacer.phase_of(error), error)
        self._reporter.emit(Note("surfaced", failure))


def _never() -> NoReturn:
    raise AssertionError("a script with no limit on its batches is never stopped")
