"""Makes one run of a checked script, in its scratch layer. Runs in the controller."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.script import denials, scratch
from pytest_dataloader.features.script.policy import ScriptPolicy
from pytest_dataloader.features.script.scratch import Overflow, Scratch
from pytest_dataloader.protocol import scripts
from pytest_dataloader.protocol.descendants import ScriptChannel
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.scripts import Dropped
from pytest_dataloader.runner import folders
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.launchers.base import Launcher
from pytest_dataloader.runner.monitor import Monitor
from pytest_dataloader.runner.supervisor import follow

#: A command that fails says why within this much of the end of its output.
_LAST_LINES, _LAST_BYTES = 5, 4096


def supervise(job: Job, plan: Plan, launcher: Launcher, caller: Caller) -> Trace:
    # The script's first process starts the other ranks.
    plan = replace(plan, settings=replace(plan.settings, world_size=1))
    # A warm worker is a template's child, and so would have neither its hook nor its confinement.
    plan = replace(plan, settings=replace(plan.settings, spawn="cold"))
    with scratch.shared_by_runs(job.source, plan.settings) as layer:
        if not layer:
            with folders.temporary_folder() as folder:
                channel = ScriptChannel(folder)
                return follow(job, plan, launcher, caller, channel, ScriptPolicy(plan))
        trace = None
        while not trace:
            trace = _confined_run(job, plan, launcher, caller, layer)
        return trace


def _confined_run(
    job: Job, plan: Plan, launcher: Launcher, caller: Caller, layer: Scratch
) -> Trace | None:
    """None if the scratch layer stood in the script's way, and has been changed for another run."""
    policy = _ConfinedPolicy(plan, layer)
    with folders.temporary_folder() as folder:
        writable = (*layer.confinement.writable, os.path.realpath(folder))
        confinement = replace(layer.confinement, writable=writable)
        job = replace(job, source=replace(job.source, confinement=confinement))
        layer.begin_run()
        trace = follow(job, plan, launcher, caller, ScriptChannel(folder), policy)
    # A path in an error may lead through the layer, so it is read before that is emptied.
    denial = denials.find(trace, confinement, policy.last_lines)
    trace.add(Dropped(layer.end_run(policy.loading_began)))
    if overflow := policy.overflow:
        deed = f"write over {overflow.limit} of files, the largest being {overflow.largest_file}"
        denials.end_as_a_cut(trace, (), deed)
    elif denial:
        if layer.open_up(denial.path):
            return None
        deed = f"write {denial.path or 'a file'}, which we cannot protect"
        denials.end_as_a_cut(trace, denial.frames, deed)
    else:
        is_empty = isinstance(plan.program, Train) and trace.finished and not trace.delivered
        if (is_empty or not policy.loading_began) and layer.rule_itself_out():
            return None
    return trace if confinement.overlaid else denials.with_real_paths(trace, confinement.layer)


class _ConfinedPolicy(ScriptPolicy):
    """Also stops a run whose layer is full, and reads what the reaper is about to remove."""

    def __init__(self, plan: Plan, layer: Scratch) -> None:
        super().__init__(plan)
        self._layer = layer
        self.overflow: Overflow | None = None
        self.loading_began: scripts.LoadingBegan | None = None
        self.last_lines = ""

    def must_stop(self) -> bool:
        self.overflow = self.overflow or self._layer.overflow()
        return self.overflow is not None

    def trace_of(self, monitor: Monitor) -> Trace:
        self.loading_began = scripts.loading_began(monitor.channel)
        self.last_lines = _last_lines(monitor.channel.path("stderr"))
        return super().trace_of(monitor)


def _last_lines(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _LAST_BYTES))
        return "\n".join(os.fsdecode(file.read()).splitlines()[-_LAST_LINES:])
    return ""
