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
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pytest_dataloader.checks import registry, scope, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.watch import launcher
from pytest_dataloader.features.watch.messages import Watch
from pytest_dataloader.features.watch.monitor import WatchMonitor
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.redaction import printable
from pytest_dataloader.model.result import Finding, Result
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.statuses import exit_status
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.setup import ProcessSetup, TrainerSetup
from pytest_dataloader.runner import folders
from pytest_dataloader.system.shm import SHM

_POLL_SECONDS = 0.25
#: For this long after the command was told to end, its processes die of that.
_ENDING_SECONDS = 60.0
#: A job that is started again and again may fail as often. Each is told, and the last are kept.
_MOST_FINDINGS = 20
_OWN_CODE = (Phase.SOURCE, Phase.CALLBACK, Phase.DONE)
#: Someone has asked a process that dies of these to end.
_ASKED = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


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
    folder, variables, why = None, {}, None
    try:
        folder = folders.new_folder()
        variables = _invite(folder, plan)
    except (OSError, UsageError) as error:
        why = descendants.reason_for(error)
    with launcher.launch(words, variables, folder) as running:
        if folder and not why:
            why = _follow(running, folder, plan, seen, say)
        if why:
            seen.caveats.append(f"stopped watching: {why}")
            say(f"pytest-dataloader: {seen.caveats[-1]}; the command is left to run as it is")
        while not running.wait(_POLL_SECONDS):
            pass
    seen.code, seen.seconds = running.code or 0, time.monotonic() - began
    return seen


def _invite(folder: str, plan: Plan) -> dict[str, str]:
    process = ProcessSetup(folder, plan, False, {}, in_script=True)
    descendants.begin_watching(folder)
    return descendants.invite(folder, (Job(None), TrainerSetup(process)), [], None)


def _follow(
    running: launcher.Running, folder: str, plan: Plan, seen: Watched, say: Callable[[str], None]
) -> str | None:
    """Returns why the watching has stopped, if it did before the command's end."""
    with contextlib.closing(WatchMonitor(folder, plan)) as monitor:
        try:
            has_ended = False
            while not has_ended:
                has_ended = running.wait(_POLL_SECONDS)
                for trace in monitor.look(has_ended):
                    # A process whose taps have let go looks stuck, or dead.
                    if not (descendants.why_stopped(folder) or _was_told_to_end(running)):
                        _judge(trace, seen, say)
                seen.batches = monitor.batches
                if why := descendants.why_stopped(folder):
                    return why
            _sum_up(folder, monitor, seen, say)
        except Exception as error:
            # Hours of training must not be lost to a fault in the watching of it.
            descendants.stop_watching(folder, error)
            return descendants.why_stopped(folder) or descendants.reason_for(error)
    return None


def _was_told_to_end(running: launcher.Running) -> bool:
    told_at = running.told_to_end_at
    return told_at is not None and time.monotonic() <= told_at + _ENDING_SECONDS


def _judge(trace: Trace, seen: Watched, say: Callable[[str], None]) -> None:

    if found := finding_of(trace):
        seen.findings = [*seen.findings[1 - _MOST_FINDINGS :], found]
        seen.trace = trace
        goes_on = "\n\nThe command is left running." if trace.stalled_for else ""
        say(f"\npytest-dataloader: {found.text}{goes_on}\n")
    else:
        say(f"pytest-dataloader: loading is not at fault: {other_cause(trace)}")


def _sum_up(folder: str, monitor: WatchMonitor, seen: Watched, say: Callable[[str], None]) -> None:
    seen.trace = seen.trace or monitor.busiest()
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


# Judges a failure of a watched command. Most failures of training are none of loading's.


def finding_of(trace: Trace) -> Finding | None:
    """None if loading is not at fault."""
    if trace.surfaced and trace.surfaced.error.type == "KeyboardInterrupt":
        return None
    for state in trace.crashed:
        if state.worker < 0 and (state.phase in _OWN_CODE or state.code in _ASKED):
            return _of_ranks(trace)
    was_met = trace.reraised or trace.crashed or any(f.place.worker < 0 for f in trace.failures)
    if trace.surfaced and trace.surfaced.phase in _OWN_CODE and not was_met:
        # The workers' errors are in batches that the loop never came to.
        trace = replace(trace, failures=[], shm_full=[])
    found = _cause(trace)
    if not found or found.code == "source-error":
        return None
    scope.say_scope(found, trace)
    registry.advise(found, trace)
    return found


def _of_ranks(trace: Trace) -> Finding | None:
    found = registry.cause(trace)
    return found if found and found.code == "uneven-ranks" else None


def _cause(trace: Trace) -> Finding | None:
    """With a limit, the batches' sum would count against it, though they may never have met."""
    plan = trace.plan
    limit = plan.shm_limit or 0
    if trace.bus_errors and limit < _most_asked(trace):
        # Before torch 2.10 a page is taken only when it is written, so each seemed to have room.
        trace = replace(trace, shm_at_exit=limit)
    unlimited = replace(plan, settings=replace(plan.settings, shm=None))
    found = registry.cause(replace(trace, plan=unlimited))
    is_of_room = trace.shm_at_exit or (found and found.code == "shm-exhausted")
    return registry.cause(trace) if is_of_room else found


def _most_asked(trace: Trace) -> int:
    """If every worker had asked for the most that one did."""
    highest = max((used for rank in trace.group for _, used in rank.timeline), default=0)
    return highest * max(1, sum(rank.loader.workers for rank in trace.group))


def other_cause(trace: Trace) -> str:
    """What ended a trainer, where that was not loading."""
    who = f"rank {trace.rank}" if trace.plan.settings.world_size > 1 else "the training process"
    if trace.surfaced:
        return f"{who} raised {printable(text.headline(trace.surfaced.error))}"
    state = next((each for each in trace.crashed if each.worker < 0), None)
    said = f"{who} ended with {exit_status(state.code if state else None)}"
    # Its own handler for crashes, if it had one, has given way to ours.
    return f"{said}\n{printable(text.last_stack(state))}" if state and state.frames else said
