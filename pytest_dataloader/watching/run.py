"""Runs one command from its start to its end, and tells of each failure as it comes.

controller: watch() -> reaper -> command -> ... -> trainers -> workers
               ^                                      |           |
               '------- a channel for each trainer ---'-----------'
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.result import Finding, Result
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Watch
from pytest_dataloader.protocol.setup import ProcessSetup, TrainerSetup
from pytest_dataloader.runner import folders
from pytest_dataloader.runner.launchers import watched
from pytest_dataloader.system.shm import SHM
from pytest_dataloader.watching.monitor import WatchMonitor

_POLL_SECONDS = 0.25
#: For this long after the command was told to end, its processes die of that.
_ENDING_SECONDS = 60.0
#: A job that is started again and again may fail as often. Each is told, and the last are kept.
_MOST_FINDINGS = 20


@dataclass
class Watched:
    """How the command ended, and what was seen."""

    #: Negative for a signal.
    code: int = 0
    findings: list[Finding] = field(default_factory=list)
    batches: int = 0
    seconds: float = 0.0
    caveats: list[str] = field(default_factory=list)
    #: Of the last finding, or else of the group that loaded most.
    trace: Trace | None = None

    def result(self) -> Result:
        from pytest_dataloader.runner.results import result_of

        trace = self.trace or Trace(_plan(Settings()), trainer="fresh")
        caveats = [*trace.caveats, *self.caveats]
        result = result_of(trace, self.findings, caveats, self.seconds)
        return replace(result, batches=self.batches)


def _plan(settings: Settings) -> Plan:
    size = shutil.disk_usage(SHM).total if os.path.isdir(SHM) else None
    settings = replace(settings, shm=size or None, batches=None, cuda="off")
    # The first of the methods is the platform's default.
    cell = Cell("watch", multiprocessing.get_all_start_methods()[0])
    return Plan(cell, settings, "tmpfs" if size else "estimated", Watch())


def watch(words: Sequence[str], settings: Settings, say: Callable[[str], None]) -> Watched:
    """Raises OSError if the command cannot be run."""
    plan, began, seen = _plan(settings), time.monotonic(), Watched()
    folder = folders.new_folder()
    process = ProcessSetup(folder, plan, False, {}, has_before_epoch=False, in_script=True)
    variables = descendants.invite(folder, (Job(None), TrainerSetup(process)), [], None)
    monitor = WatchMonitor(folder, plan)
    with watched.launch(words, variables, folder) as running, contextlib.closing(monitor):
        try:
            _follow(running, monitor, seen, say)
            _sum_up(folder, monitor, seen, say)
        except Exception:
            # Hours of training must not be lost to a fault in the watching of it.
            say(f"{traceback.format_exc()}pytest-dataloader: the command is no longer watched")
            while not running.wait(_POLL_SECONDS):
                pass
    seen.code, seen.seconds = running.code or 0, time.monotonic() - began
    return seen


def _follow(
    running: watched.Running, monitor: WatchMonitor, seen: Watched, say: Callable[[str], None]
) -> None:
    has_ended = False
    while not has_ended:
        has_ended = running.wait(_POLL_SECONDS)
        for trace in monitor.look(has_ended):
            told_at = running.told_to_end_at
            if told_at is None or time.monotonic() > told_at + _ENDING_SECONDS:
                _judge(trace, seen, say)


def _judge(trace: Trace, seen: Watched, say: Callable[[str], None]) -> None:
    from pytest_dataloader.watching import verdict

    if found := verdict.finding_of(trace):
        seen.findings = [*seen.findings[1 - _MOST_FINDINGS :], found]
        seen.trace = trace
        goes_on = "\n\nThe command is left running." if trace.stalled_for else ""
        say(f"\npytest-dataloader: {found.text}{goes_on}\n")
    else:
        say(f"pytest-dataloader: loading is not at fault: {verdict.other_cause(trace)}")


def _sum_up(folder: str, monitor: WatchMonitor, seen: Watched, say: Callable[[str], None]) -> None:
    seen.batches, seen.trace = monitor.batches, seen.trace or monitor.busiest()
    if why := descendants.why_unfollowed(folder):
        seen.caveats.append(f"a process could not be watched: {why}")
    if not monitor.trainers:
        seen.caveats.append("no DataLoader was seen, so nothing was watched")
    else:
        batches = count(monitor.batches, "batch", "batches")
        processes = count(monitor.trainers, "process", "processes")
        found = count(len(seen.findings), "finding") if seen.findings else "no finding"
        say(f"pytest-dataloader: watched {batches} in {processes}: {found}")
    for caveat in seen.caveats:
        say(f"pytest-dataloader: {caveat}")
