"""Runs a scan, or merges the journals of several. Every way in calls one of these two."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_dataloader.checks import registry
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.scan import journal_files
from pytest_dataloader.features.scan.journal import Journal, ReadAll, digest_of_source
from pytest_dataloader.features.scan.options import Lists, Options
from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.features.scan.summary import ScanSummary
from pytest_dataloader.model.cell import Cell, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import refuse_inputs
from pytest_dataloader.model.redaction import redact, redact_command
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Job, Target
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Answer
from pytest_dataloader.runner import attempt, results
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.system.file_events import FileEvents

#: Is given the samples that are read, those that will be if that is known, and those that failed.
Progress = Callable[[int, int | None, int], None]


class Interrupted(KeyboardInterrupt):
    """The user stopped the scan. It carries what had been found."""

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self.scan = scan


@dataclass(frozen=True)
class Scanned:
    scan: Scan
    trace: Trace
    #: Some dataset failed at every sample that was tried.
    is_hopeless: bool


def scan(
    job: Job, cell: Cell, settings: Settings, options: Options, caller: Caller, progress: Progress
) -> Scanned:
    """Raises `LoaderFailure` if the source cannot be built."""
    __tracebackhide__ = True
    sources.check_job(job)
    if why := why_unavailable(cell):
        raise UsageError(why)
    path = options.journal and journal_files.of_shard(options.journal, options.shard)
    with journal_files.for_scanning(path) as journal, contextlib.ExitStack() as stack:
        summary = ScanSummary([journal])
        summary.catch_up()
        starts_anew = _has_nothing_left(summary, options, journal.name)
        earlier = 0 if starts_anew else summary.read
        caveats = []
        if earlier:
            caveats.append(
                f"{earlier:,} of the samples were read earlier, {summary.when}. They come from "
                f"{path}; delete that to read them again"
            )
        # The trainer replaces a finished journal, but only once it has built the source.
        replaced = _state_of(journal) if starts_anew else None
        if starts_anew:
            summary = ScanSummary([journal.from_the_start()])
        lists = _existing(options.lists)
        events = FileEvents({os.path.dirname(os.path.realpath(file)) for _, file in lists})
        stack.callback(events.close)

        def follow(_: str) -> None:
            events.read()
            if replaced is None or replaced != _state_of(journal):
                summary.catch_up()
            if summary.header:
                progress(summary.read, _wanted(summary, options), summary.failed)

        workers = options.workers_in(cell)
        name, whole_name = redact(_name(job, redact_command)), _name(job, shlex.join)
        program = ReadAll(
            journal=journal.name,
            is_temporary=not path,
            source=name,
            workers=workers,
            shard=options.shard,
            limit=options.limit,
            source_digest=digest_of_source(whole_name) if path and name != whole_name else None,
            is_built=sources.is_built(job.source),
            starts_anew=starts_anew,
            lists=lists,
            judges_files=options.judges_files,
        )
        plan = Plan(replace(cell, workers=workers), _without_limits(settings), program=program)
        try:
            following = replace(caller, progress=follow, name_file=caveats.append)
            trace = attempt.first_run(job, plan, following)
        except KeyboardInterrupt:
            if replaced and replaced == _state_of(journal):
                raise
            # It may have come in the middle of counting, so the count begins again.
            summary = ScanSummary([journal.from_the_start()])
            summary.catch_up()
            caveats.append("interrupted" + ("; the same command resumes" if path else ""))
            raise Interrupted(summary.result(settings.ignore, caveats, earlier)) from None
        _require_success(trace)
        replaced = None
        follow("")
        for block in trace.all(Answer)[-1].value:
            summary.add(block)
        if any(tally.total == 0 for tally in summary.tallies):
            raise UsageError("the stream gave no sample. Is its data there?")
        is_hopeless = any(tally.gave_no_sample for tally in summary.tallies)
        # A scan that read nothing is no pass, whatever is ignored.
        ignore = () if is_hopeless else settings.ignore
        result = summary.result(ignore, [*caveats, *trace.caveats], earlier)
        unrecorded = (file for sample in result.bad for file in sample.files)
        try:
            refuse_inputs(lists, itertools.chain(events.opened, unrecorded, summary.files_read()))
        except UsageError as error:
            raise UsageError(f"{error}. The result was:\n\n{result.text}") from None
        return Scanned(result, trace, is_hopeless)


def _existing(lists: Lists) -> tuple[tuple[str, str], ...]:
    return tuple((option, str(path)) for option, path in lists if path.is_file())


def _state_of(journal: Journal) -> tuple[int, int]:
    status = os.stat(journal.name)
    return status.st_size, status.st_mtime_ns


def _has_nothing_left(summary: ScanSummary, options: Options, name: str) -> bool:
    """A scan that would read no sample must not repeat an old verdict."""

    def is_read(limit: int) -> bool:
        assert summary.header
        for tally in summary.tallies:
            share = summary.header.share_of(tally.part)
            if share is None:
                share = range(0 if tally.coverage.end else limit)
            if tally.coverage.gaps(range(share.start, max(share.start, min(share.stop, limit)))):
                return False
        return True

    if summary.header is None or not is_read(options.limit or sys.maxsize):
        return False
    beyond = range(options.limit or sys.maxsize, sys.maxsize)
    has_more = any(beyond and tally.coverage.gaps(beyond) != [beyond] for tally in summary.tallies)
    if has_more and not is_read(sys.maxsize):
        raise UsageError(
            f"{name} holds an unfinished scan that has come past this limit. Raise the limit to "
            "resume it, or name another file"
        )
    return True


def _without_limits(settings: Settings) -> Settings:
    """A scan judges the samples, and not the container."""
    alone = replace(settings, world_size=1, spawn="cold")
    return replace(alone, shm=None, memory=None, worker_memory=None, open_files=None)


def _require_success(trace: Trace) -> None:
    __tracebackhide__ = True
    if trace.refusal:
        raise UsageError(trace.refusal)
    if not trace.finished and (found := registry.cause(trace)):
        result = results.result_of(trace, [], [], trace.seconds)
        raise LoaderFailure(replace(result, findings=[found]))


def _wanted(summary: ScanSummary, options: Options) -> int | None:
    assert summary.header
    wanted = 0
    for part in summary.header.parts:
        share = summary.header.share_of(part)
        if share is None:
            if not (length := part.length or options.limit):
                return None
            share = range(length)
        wanted += len(range(share.start, min(share.stop, options.limit or share.stop)))
    return wanted


def _name(job: Job, join: Callable[[list[str]], str]) -> str:
    """`join` quotes each argument as for a shell, and may take a secret out of it."""
    hooks = {"sample_id": job.sample_id, "each_sample": job.each_sample}
    said = [f" with {name}={_name_of(hook, join)}" for name, hook in hooks.items() if hook]
    return _name_of(job.source, join) + "".join(said)


def _name_of(value: Any, join: Callable[[list[str]], str]) -> str:
    if isinstance(value, Target):
        words = [f"{name}={typed}" for name, typed in sorted(value.arguments.items())]
        arguments = [f" --arg {word}" for word in shlex.split(join(words))]
        return f"{value.module}:{value.attribute}" + "".join(arguments)
    if isinstance(value, functools.partial):
        return _name_of(value.func, join)
    named = value if sources.is_function(value) and hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def merge(paths: Sequence[Path], ignore: Collection[str], lists: Lists = ()) -> Scan:
    with contextlib.ExitStack() as stack:
        journals = [stack.enter_context(journal_files.for_reading(path)) for path in paths]
        # Where journals overlap, the first counts, and that must be the latest reading.
        summary = ScanSummary(sorted(journals, key=_began, reverse=True))
        summary.catch_up()
        if summary.header is None:
            raise UsageError("the journals are empty")
        summary.require_same_files()
        refuse_inputs(_existing(lists), summary.files_read())
        shards = summary.header.shard[1]
        absent = set(range(shards)) - {each.header.shard[0] for each in journals if each.header}
        caveats = []
        if any(tally.total != tally.coverage.read for tally in summary.tallies):
            caveats = ["not all was read; run the unfinished shards again"]
            if absent:
                caveats = [f"of {shards} shards, these have no journal here: {sorted(absent)}"]
        merged = summary.result(ignore, caveats)
        if not merged.read:
            return merged
        return replace(merged, text=f"{merged.text}\nThe samples were read {summary.when}.")


def _began(journal: Journal) -> float:
    reading = journal.from_the_start()
    next(reading.new_blocks(), None)
    return (reading.header and reading.header.began) or 0
