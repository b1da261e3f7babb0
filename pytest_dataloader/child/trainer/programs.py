"""Carries out the program that the plan names. The referee, which has no taps, is apart.

The trainer calls `build`, and gives the loaders to `run`. A script builds its own loaders, so for
one of those only `run` is called.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.building import Builder
from pytest_dataloader.child.trainer.loop import Loop
from pytest_dataloader.child.trainer.pacing import Pacer
from pytest_dataloader.child.trainer.reproducer import reduction
from pytest_dataloader.child.trainer.resuming import ResumingLoop
from pytest_dataloader.objects.sources import Loader
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import (
    Extract,
    ListFiles,
    MeasureSpeed,
    ReadAll,
    Replay,
    Resume,
    SaveStates,
    Survey,
    Train,
)
from pytest_dataloader.protocol.progress import Note

#: The groups of loaders that live together. Each is built when it is asked for.
Stages = Iterator[list[Loader]]


def _first(stages: Stages) -> Loader:
    return next(stages)[0]


class Looping:
    """Iterates the loaders, as the plan's passes and experiment say."""

    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        self._job, self._pacer = job, pacer
        self._reporter = current_reporter()
        self._builder = Builder(job, pacer, built_in_test)

    def build(self) -> Stages:
        return self._builder.stages()

    def run(self, stages: Stages) -> None:
        if case := self._job.reduced_to:
            loader = _first(stages)
            outer, inner = reduction.apply(case, loader.outer, loader.inner)
            stages = iter([[replace(loader, outer=outer, inner=inner)]])
        Loop(self._job, self._pacer, self._builder).run(stages)


class ListingFiles(Looping):
    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        super().__init__(job, pacer, built_in_test)
        sys.addaudithook(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(args[0], str | os.PathLike):
            writes = bool(args[2] & (os.O_WRONLY | os.O_RDWR))
            self._reporter.emit(Note("opened", (os.path.abspath(args[0]), writes)))


class Resuming(Looping):
    def run(self, stages: Stages) -> None:
        loader = _first(stages)
        ResumingLoop(self._job, self._pacer, loader.outer, self._builder.set_up(loader)).run()


class Surveying(Looping):
    def run(self, stages: Stages) -> None:
        self._reporter.emit(Note("answer", reduction.parts_of(_first(stages).inner)))


class Extracting(Looping):
    @property
    def _program(self) -> Extract:
        program = self._reporter.plan.program
        assert isinstance(program, Extract)
        return program

    def run(self, stages: Stages) -> None:
        # Few runs need this, and every fresh trainer would pay for its import.
        from pytest_dataloader.child.trainer.reproducer.extract import Extractor

        extractor = Extractor(self._job, self._program.case, self._program.styles)
        loader = _first(stages) if self._program.builds else None
        self._reporter.emit(Note("answer", extractor(loader)))


class Scanning(Looping):
    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        # Few runs need this, and every fresh trainer would pay for its import.
        from pytest_dataloader.child.trainer.scan.scanner import Scanner

        super().__init__(job, pacer, built_in_test)
        program = self._reporter.plan.program
        assert isinstance(program, ReadAll)
        self._scanner = Scanner(program)

    def run(self, stages: Stages) -> None:
        self._scanner.run(stages)


_RUNNERS: dict[type, type[Looping]] = {
    Train: Looping,
    MeasureSpeed: Looping,
    Replay: Looping,
    SaveStates: Resuming,
    Resume: Resuming,
    ReadAll: Scanning,
    ListFiles: ListingFiles,
    Survey: Surveying,
    Extract: Extracting,
}


def runner_for(job: Job, pacer: Pacer, built_in_test: bool) -> Looping:
    program = current_reporter().plan.program
    return _RUNNERS[type(program)](job, pacer, built_in_test)
