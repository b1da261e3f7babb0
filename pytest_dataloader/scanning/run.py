"""Runs a scan, or merges the journals of several. Every way in calls one of these two."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_dataloader.checks import judge
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import Cell, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.scan import Scan
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job, Target
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import ReadAll
from pytest_dataloader.runner import attempt, results
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.scanning import journal_files
from pytest_dataloader.scanning.options import Options
from pytest_dataloader.scanning.summary import Summary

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
    with journal_files.for_scanning(path) as journal:
        summary = Summary([journal])
        summary.catch_up()
        journal_files.drop_torn_line(journal)
        caveats = []
        if summary.read:
            caveats.append(
                f"{summary.read:,} of the samples were read earlier, and come from {path}; "
                "delete that to read them again"
            )

        def follow(_: str) -> None:
            summary.catch_up()
            if summary.header:
                progress(summary.read, _wanted(summary, options), summary.failed)

        workers = options.workers_in(cell)
        program = ReadAll(journal.name, not path, _name(job), workers, options.shard, options.limit)
        plan = Plan(replace(cell, workers=workers), _without_limits(settings), program=program)
        try:
            trace = attempt.first_run(job, plan, replace(caller, progress=follow))
        except KeyboardInterrupt:
            # It may have come in the middle of counting, so the count begins again.
            summary = Summary([journal.from_the_start()])
            summary.catch_up()
            caveats.append("interrupted" + ("; the same command resumes" if path else ""))
            raise Interrupted(summary.result(settings.ignore, caveats)) from None
        _require_success(trace)
        follow("")
        for stretch in trace.answer:
            summary.add(stretch)
        if any(tally.total == 0 for tally in summary.tallies):
            raise UsageError("the stream gave no sample. Is its data there?")
        is_hopeless = any(tally.gave_no_sample for tally in summary.tallies)
        # A scan that read nothing is no pass, whatever is ignored.
        ignore = () if is_hopeless else settings.ignore
        return Scanned(summary.result(ignore, [*caveats, *trace.caveats]), trace, is_hopeless)


def _without_limits(settings: Settings) -> Settings:
    """A scan judges the samples, and not the container."""
    alone = replace(settings, world_size=1, spawn="cold")
    return replace(alone, shm=None, memory=None, worker_memory=None, open_files=None)


def _require_success(trace: Trace) -> None:
    __tracebackhide__ = True
    if trace.refusal:
        raise UsageError(trace.refusal)
    if not trace.finished and (found := judge.cause(trace)):
        result = results.result_of(trace, [], [], trace.seconds)
        raise LoaderFailure(replace(result, findings=[found]))


def _wanted(summary: Summary, options: Options) -> int | None:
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


def _name(job: Job) -> str:
    hooks = {"sample_id": job.sample_id, "each_sample": job.each_sample}
    said = [f" with {name}={_name_of(hook)}" for name, hook in hooks.items() if hook]
    return _name_of(job.source) + "".join(said)


def _name_of(value: Any) -> str:
    if isinstance(value, Target):
        arguments = [f" --arg {name}={typed}" for name, typed in sorted(value.arguments.items())]
        return f"{value.module}:{value.attribute}" + "".join(arguments)
    if isinstance(value, functools.partial):
        return _name_of(value.func)
    named = value if sources.is_function(value) and hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def merge(paths: Sequence[Path], ignore: Collection[str]) -> Scan:
    with contextlib.ExitStack() as stack:
        journals = [stack.enter_context(journal_files.for_reading(path)) for path in paths]
        summary = Summary(journals)
        summary.catch_up()
        if summary.header is None:
            raise UsageError("the journals are empty")
        shards = summary.header.shard[1]
        absent = set(range(shards)) - {each.header.shard[0] for each in journals if each.header}
        if all(tally.total == tally.coverage.read for tally in summary.tallies):
            return summary.result(ignore)
        caveat = "not all was read; run the unfinished shards again"
        if absent:
            caveat = f"of {shards} shards, these have no journal here: {sorted(absent)}"
        return summary.result(ignore, [caveat])
