"""Carries out `ReadAll`: checks that the journal is this source's, and reads what it lacks."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from pytest_dataloader.child.reader.task import Task
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.taps.sample_hooks import SampleHooks
from pytest_dataloader.child.trainer.scan.blocks import Blocks
from pytest_dataloader.child.trainer.scan.keys import keys_of
from pytest_dataloader.child.trainer.scan.pool import Pool
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.objects import marks
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.objects.sources import Loader
from pytest_dataloader.protocol.coverage import Coverage
from pytest_dataloader.protocol.journal import Header, Journal, Part, Stretch
from pytest_dataloader.protocol.programs import ReadAll
from pytest_dataloader.protocol.progress import Note

#: A file's time comes from a coarser clock than `time.time()`, and may lie this far behind it.
_CLOCK_SLACK = 0.05


class Scanner:
    def __init__(self, program: ReadAll) -> None:
        self._program, self._reporter = program, current_reporter()
        self._began = time.time() - _CLOCK_SLACK
        self._file = open(program.journal, "a+b")  # noqa: SIM115
        # Windows cannot remove a file that is open.
        if program.is_temporary and sys.platform != "win32":
            os.unlink(program.journal)
        self._folder = self._reporter.channel.path("readers")
        os.mkdir(self._folder)

    def run(self, stages: Iterator[list[Loader]]) -> None:
        by_dataset: dict[int, Loader] = {}
        for stage in stages:
            for loader in stage:
                by_dataset.setdefault(id(loader.inner.dataset), loader)
        loaders = list(by_dataset.values())
        tasks = [self._task_for(number, each.inner) for number, each in enumerate(loaders)]
        parts = tuple(map(self._part_for, loaders, tasks))
        header = Header(self._program.source, self._program.shard, parts)
        done = self._resume(header)
        self._reporter.slot.warmed = True
        unrecorded: list[Stretch] = []
        for loader, task, part in zip(loaders, tasks, parts, strict=True):
            readers = max(1, task.workers)
            blocks = Blocks(header.share_of(part), self._program.limit, done[task.part], readers)
            unrecorded += self._read(task, self._context_for(loader.inner), blocks)
        self._reporter.emit(Note("answer", unrecorded))

    def _read(self, task: Task, context: Any, blocks: Blocks) -> list[Stretch]:
        """Returns the failures of a dataset that gave no sample at all.

        They stay out of the journal, so that they are read again once the data is there.
        """
        waiting: list[Stretch] = []

        def record(stretch: Stretch) -> None:
            blocks.note(stretch)
            waiting.append(stretch)
            while waiting and blocks.gave_a_sample:
                self._append(waiting.pop(0).line())

        Pool(task, context, blocks, record).run()
        return waiting

    def _task_for(self, number: int, loader: Any) -> Task:
        is_stream = is_a(loader.dataset, IterableDataset)
        return Task(
            part=number,
            dataset=loader.dataset,
            is_stream=is_stream,
            keys=None if is_stream else keys_of(loader),
            batched=loader.batch_sampler is not None,
            worker_init_fn=loader.worker_init_fn,
            hooks=self._reporter.setup.hooks or SampleHooks(None, None),
            # Whether a stream divides itself among workers cannot be known beforehand.
            workers=min(1, self._program.workers) if is_stream else self._program.workers,
            seed=self._reporter.plan.settings.seed,
            folder=self._folder,
        )

    def _part_for(self, loader: Loader, task: Task) -> Part:
        kind = type(task.dataset).__name__
        found = marks.marks_of(task.dataset, self._began)
        part = Part(loader.label, kind, None, task.is_stream, found)
        if task.is_stream:
            with contextlib.suppress(Exception):
                return replace(part, length=len(task.dataset))
            return part
        length = len(task.dataset if task.keys is None else task.keys)
        if not length:
            raise UsageError(f"{loader.label or kind} has no samples. Is its data there?")
        if task.keys:
            found["the sampler's list of keys"] = marks.digest(task.keys)
        return replace(part, length=length)

    def _resume(self, header: Header) -> dict[int, Coverage]:
        journal = Journal(self._file, self._program.journal)
        done: dict[int, Coverage] = collections.defaultdict(Coverage)
        for stretch in journal.new_stretches():
            done[stretch.part].add(stretch)
            self._reporter.slot.ticks += 1
        if journal.header is None:
            self._append(header.line())
            return done
        difference = journal.header.difference(header)
        if not difference and journal.header.shard != header.shard:
            difference = "it is of shard {} of {}".format(*journal.header.shard)
        if difference:
            raise UsageError(
                f"{journal.name} is the journal of another scan: {difference}. Name another "
                "file, or delete this one to start again"
            )
        return done

    def _append(self, line: bytes) -> None:
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise UsageError(f"cannot write to {self._program.journal}: {error.strerror}") from None

    def _context_for(self, loader: Any) -> Any:
        start = self._reporter.plan.forced_start
        start = start or (loader.multiprocessing_context or multiprocessing).get_start_method()
        if (
            self._reporter.plan.cell.start == "main"
            or start not in multiprocessing.get_all_start_methods()
        ):
            start = QUICKEST_START
        return multiprocessing.get_context(start)
