"""Follows one run from its start to its end, and returns its trace. Runs in the controller.

    controller: supervise() -> launcher --fork--> reaper -> trainers -> workers
                    ^                                         |           |
                    '------------ channel: events, status ----'-----------'

Every run of the user's code goes through `supervise`. However the run ends, and whatever is raised
here, its processes and its folder are gone when that returns.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import process_state, torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.descendants import ScriptChannel
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.folders import temporary_folder
from pytest_dataloader.runner.launchers.base import Launched, Launcher
from pytest_dataloader.runner.monitor import Monitor
from pytest_dataloader.runner.relay import Relay
from pytest_dataloader.runner.script_monitor import ScriptMonitor

_POLL_SECONDS = 0.02


def supervise(job: Job, plan: Plan, launcher: Launcher, caller: Caller) -> Trace:
    # A script with no main guard would otherwise run its checks again in each worker.
    process_state.refuse_while_importing_main()
    torch_internals.import_ahead()
    began = time.monotonic()
    is_script = isinstance(job.source, Script)
    if is_script:
        # Its first process starts the others.
        plan = replace(plan, settings=replace(plan.settings, world_size=1))
    ranks = range(plan.settings.world_size)
    traces = [Trace(plan, trainer=launcher.kind, rank=rank) for rank in ranks]
    launcher.get_ready(plan)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        channel = ScriptChannel(folder) if is_script else Channel(folder, others=ranks)
        stack.enter_context(contextlib.closing(channel))
        streams = ("stdout", "stderr") if caller.relay_output else ()
        relays = [stack.enter_context(contextlib.closing(Relay(folder, name))) for name in streams]
        launched = stack.enter_context(launcher.launch(job, plan, channel, caller.deadline))
        monitor: Monitor
        if is_script:
            monitor = ScriptMonitor(channel, traces[0], launched.container, caller.deadline)
        else:
            monitor = Monitor(channel, traces, launched.container, caller.deadline)
        while not monitor.is_over():
            _pause(launched, monitor, traces[0])
            for relay in relays:
                relay.pass_on()
            if caller.progress:
                delivered = monitor.delivered
                state = f"batch {delivered}" if delivered else "starting"
                caller.progress(traces[0].doing or state)
        trace = monitor.conclude()
        for relay in relays:
            relay.pass_on()
    trace.seconds = time.monotonic() - began
    return trace


def _pause(launched: Launched, monitor: Monitor, trace: Trace) -> None:
    if not launched.wait(_POLL_SECONDS):
        monitor.read()
        raise UsageError(trace.refusal or "the run's reaper process was killed")
