"""Carries out `ReadAll`: checks that the journal is this source's, and reads what it lacks."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.taps.sample_hooks import SampleHooks
from pytest_dataloader.child.trainer.following import HeldLoaders
from pytest_dataloader.child.trainer.loop import ProgramRunner, Stages
from pytest_dataloader.child.trainer.pacing import Pacer
from pytest_dataloader.compat import child_processes
from pytest_dataloader.features.scan.child import files, marks
from pytest_dataloader.features.scan.child.digests import Digester
from pytest_dataloader.features.scan.child.files import inputs
from pytest_dataloader.features.scan.child.keys import keys_of
from pytest_dataloader.features.scan.child.pool import Blocks, Pool
from pytest_dataloader.features.scan.child.reader import Task
from pytest_dataloader.features.scan.journal import Header, Journal, JournalBlock, Part, ReadAll
from pytest_dataloader.features.scan.tally import FileSet, Tally, entries_in
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.output_paths import is_same_file, refuse_inputs
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.model.redaction import redact
from pytest_dataloader.objects import handlers
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.objects.loaders.foreign import HOOK, Proxy
from pytest_dataloader.objects.loaders.sources import Loader
from pytest_dataloader.protocol.channel import READERS
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.progress import Answer


class Scanner:
    def __init__(self, program: ReadAll) -> None:
        self._program, self._reporter = program, current_reporter()
        self._inputs = files.inputs()
        self._built_since = math.inf if program.is_built else self._inputs.began
        self._file = open(program.journal, "a+b")  # noqa: SIM115
        # Windows cannot remove a file that is open.
        if program.is_temporary and sys.platform != "win32":
            os.unlink(program.journal)
        self._folder = self._reporter.channel.path(READERS)
        os.mkdir(self._folder)
        self._digester = Digester(self._tick)
        #: The files that the source names or keeps open, each with its state before any reading.
        self._named: dict[str, tuple[int, int] | None] = {}
        self._open: set[str] = set()

    def _tick(self) -> None:
        self._reporter.slot.ticks += 1

    def run(self, stages: Iterator[list[Loader]]) -> None:
        by_dataset: dict[int, Loader] = {}
        for stage in stages:
            for loader in itertools.chain.from_iterable(map(_readable, stage)):
                by_dataset.setdefault(id(loader.inner.dataset), loader)
        loaders = list(by_dataset.values())
        tasks = [self._task_for(number, each.inner) for number, each in enumerate(loaders)]
        header = self._header_for(loaders, tasks)
        refuse_inputs(self._program.lists, header.inputs)
        tallies = self._resume(header, tasks)
        # The digester keeps alive what it has met, and the readers need none of that.
        del self._digester
        self._reporter.slot.warmed = True
        unrecorded: list[JournalBlock] = []
        for loader, task, tally in zip(loaders, tasks, tallies, strict=True):
            context = self._context_for(loader.inner)
            unrecorded += self._read(task, context, header.share_of(tally.part), tally)
            if self._program.judges_files and not (task.is_stream or tally.gave_no_sample):
                self._judge_files(task, context, tally)
        self._reporter.emit(Answer(unrecorded))

    def _read(
        self, task: Task, context: Any, share: range | None, tally: Tally
    ) -> list[JournalBlock]:
        """Returns the failures of a dataset that gave no sample at all.

        They stay out of the journal, so that they are read again once the data is there.
        """
        blocks = Blocks(share, self._program.limit, tally.coverage, max(1, task.workers))
        waiting: list[JournalBlock] = []

        def record(block: JournalBlock) -> None:
            tally.add(block)
            blocks.note(block)
            block.at, block.rewritten = round(time.time()), self._newly_rewritten()
            waiting.append(block)
            while waiting and blocks.gave_a_sample:
                self._append(waiting.pop(0))

        Pool(task, context, blocks, record).run()
        return waiting

    def _newly_rewritten(self) -> list[str]:
        changed = [path for path, state in self._named.items() if files.state_of(path) != state]
        for path in changed:
            del self._named[path]
        return list(map(_name_of, changed))

    def _judge_files(self, task: Task, context: Any, tally: Tally) -> None:
        """Tells the journal which of the bad samples' files are needed by good ones."""

        def entries() -> Iterator[Any]:
            for block, position, entry in entries_in([self._journal()], task.part):
                self._tick()
                yield block, position, entry

        bad = tally.bad(entries())
        named = list(dict.fromkeys(file for each in bad for file in each.sample.files))
        if not named:
            return
        own = FileSet(named)
        own.discard(self._open)
        is_bad = {each.position for each in bad}
        for _, position, entry in entries():
            if position not in is_bad and entry.files:
                own.discard(entry.files)
        length = tally.part.length or 0
        # Building may look at each sample's own file. Fewer files than samples hold several each.
        if len(self._inputs.read) < length:
            own.discard(self._inputs.read)
        again = files.to_read_again(bad, own, lambda: (each[1:] for each in entries()), length)
        if own and again:
            with contextlib.closing(files.SecondReading(again, own)) as blocks:
                Pool(task, context, blocks, blocks.note).run()
        needed = [file for file in named if file not in own]
        self._append(JournalBlock(task.part, 0, own_files=list(own), needed_files=needed))

    def _task_for(self, number: int, loader: Any) -> Task:
        is_stream = is_a(loader.dataset, IterableDataset)
        keys, look_alike = (None, False) if is_stream else keys_of(loader, self._digester)
        is_sought = "hidden-error" not in self._reporter.plan.settings.ignore
        return Task(
            part=number,
            dataset=loader.dataset,
            is_stream=is_stream,
            keys=keys,
            keys_look_alike=look_alike,
            batched=loader.batch_sampler is not None,
            worker_init_fn=loader.worker_init_fn,
            hooks=self._reporter.setup.hooks or SampleHooks(None, None),
            # Whether a stream divides itself among workers cannot be known beforehand.
            workers=min(1, self._program.workers) if is_stream else self._program.workers,
            seed=self._reporter.plan.settings.seed,
            folder=self._folder,
            may_hide_errors=is_sought and handlers.may_hide_errors({"dataset": loader.dataset}),
        )

    def _header_for(self, loaders: list[Loader], tasks: list[Task]) -> Header:
        program = self._program
        parts = list(map(_part_for, loaders, tasks))
        self._open = self._inputs.end()
        contents: dict[str, str] = {}
        named = set(self._open)
        # Nothing is ever compared with a temporary journal.
        for part, task in zip(parts, tasks, strict=True) if not program.is_temporary else ():
            found = marks.Marks(task.dataset, self._built_since, self._digester)
            part.marks.update(found.digests)
            part.marks["whether hidden errors are listed"] = str(task.may_hide_errors)
            if task.keys:
                part.marks["the sampler's list of keys"] = self._digester.of(task.keys)
            named |= found.files
        named = {os.path.abspath(path) for path in named if not self._is_ours(path)}
        for path in sorted(named) if not program.is_temporary else ():
            with contextlib.suppress(OSError):
                if files.may_hold_samples(path, self._built_since):
                    self._named[path] = files.state_of(path)
                    contents[_name_of(path)] = self._digester.of_file(path)
        inputs = [path for path in [*self._inputs.read, *named] if not self._is_ours(path)]
        return Header(
            program.source,
            program.shard,
            tuple(parts),
            source_digest=program.source_digest,
            began=time.time(),
            folder=os.getcwd(),
            inputs=list(dict.fromkeys(inputs)),
            contents=contents,
        )

    def _is_ours(self, path: str) -> bool:
        is_in_channel = path.startswith(self._reporter.channel.folder)
        return is_in_channel or is_same_file(path, self._program.journal)

    def _journal(self) -> Journal:
        return Journal(self._file, self._program.journal)

    def _resume(self, header: Header, tasks: list[Task]) -> list[Tally]:
        """Leaves the journal ready for the next line, and counts the samples that it keeps."""
        journal = self._journal()
        tallies = [Tally(part) for part in header.parts]
        for block in journal.new_blocks():
            self._tick()
            if not self._program.starts_anew and block.part < len(tallies):
                tallies[block.part].add(block)
        if journal.header:
            self._require_same_scan(journal, header, tasks)
        if journal.header and not self._program.starts_anew:
            self._write(journal.drop_torn_line)
        else:
            self._write(lambda: self._file.truncate(0))
            self._append(header)
        return tallies

    def _require_same_scan(self, journal: Journal, header: Header, tasks: list[Task]) -> None:
        earlier = journal.header
        assert earlier
        if earlier.began is None and len(earlier.parts) == len(tasks):
            parts = (
                replace(part, marks=marks.of_undated_journal(task.dataset, task.keys, old.marks))
                for part, old, task in zip(header.parts, earlier.parts, tasks, strict=True)
            )
            header = replace(header, parts=tuple(parts), began=None)
        difference = earlier.difference_in_source(header)
        # A function's data may have changed since its last scan. But an object is known only by
        # its class, so one with other data is taken for another dataset.
        if self._program.is_built or not self._program.starts_anew:
            difference = earlier.difference(header)
        if not self._program.starts_anew:
            difference = difference or earlier.difference_in_files(header, journal.rewritten)
        if not difference and earlier.shard != header.shard:
            difference = "it is of shard {} of {}".format(*earlier.shard)
        if difference:
            raise UsageError(
                f"{journal.name} is the journal of another scan: {difference}. Name another "
                "file, or delete this one to start again"
            )

    def _append(self, record: Header | JournalBlock) -> None:
        self._write(lambda: self._file.write(record.line(is_kept=not self._program.is_temporary)))

    def _write(self, change: Callable[[], object]) -> None:
        try:
            change()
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


def _readable(loader: Loader) -> list[Loader]:
    """The loaders whose datasets hold its samples."""
    inner = loader.inner
    if loader.held:
        return HeldLoaders(loader).known
    if not isinstance(inner, Proxy):
        return [loader]
    if inner.adapter.dataset is not None:
        return [replace(loader, inner=DataLoader(inner.adapter.dataset, batch_size=None))]
    inner.vary(0, None)
    if child_processes.own_children() or threading.active_count() > 1:
        raise UsageError(
            f"{type(inner.source).__name__} may need threads or processes that a scan's readers "
            f"would not have: scan its dataset, or name that in a {HOOK} hook"
        )
    return [loader]


def _name_of(path: str) -> str:
    """What a file is called on every machine, as far as that can be known."""
    relative = from_here(path)
    return redact(path if relative.startswith(os.pardir) else relative)


def _part_for(loader: Loader, task: Task) -> Part:
    kind = type(task.dataset).__name__
    part = Part(loader.label, kind, None, task.is_stream, {})
    if task.is_stream:
        with contextlib.suppress(Exception):
            return replace(part, length=len(task.dataset))
        return part
    length = len(task.dataset if task.keys is None else task.keys)
    if not length:
        raise UsageError(f"{loader.label or kind} has no samples. Is its data there?")
    return replace(part, length=length)


class Scanning(ProgramRunner):
    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        super().__init__(job, pacer, built_in_test)
        program = self._reporter.plan.program
        assert isinstance(program, ReadAll)
        self._scanner = Scanner(program)

    @classmethod
    def before_import(cls) -> None:
        """A scan must hear of the files that the source's modules read when they are imported."""
        inputs()

    def run(self, stages: Stages) -> None:
        self._scanner.run(stages)
