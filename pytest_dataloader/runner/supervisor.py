"""Follows one run from its start to its end, and returns its trace. Runs in the controller.

    controller: supervise() -> launcher --fork--> reaper -> trainers -> workers
                    ^                                         |           |
                    '------------ channel: events, status ----'-----------'

Every run of the user's code goes through `supervise`. However the run ends, and whatever is raised
here, its processes and its folder are gone when that returns.
"""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import time

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import process_state, torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Doing, Phase
from pytest_dataloader.runner import folders
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.launchers.base import Launched, Launcher
from pytest_dataloader.runner.monitor import Monitor, StopPolicy

_POLL_SECONDS = 0.02
#: Beyond this a run's output helps no one, and pytest keeps all of it in memory.
_MOST_OUTPUT = 4 * 2**20


def supervise(job: Job, plan: Plan, launcher: Launcher, caller: Caller) -> Trace:
    if job.script:
        trace: Trace = job.script.supervise(job, plan, launcher, caller)
        return trace
    launcher.get_ready(plan)
    with folders.temporary_folder() as folder:
        channel = Channel(folder, others=range(plan.settings.world_size))
        return follow(job, plan, launcher, caller, channel, StopPolicy(plan))


def follow(
    job: Job, plan: Plan, launcher: Launcher, caller: Caller, channel: Channel, policy: StopPolicy
) -> Trace:
    """Makes a run in the channel's folder, and closes the channel."""
    began, folder = time.monotonic(), channel.folder
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(channel))
        # A script with no main guard would otherwise run its checks again in each worker.
        process_state.refuse_while_importing_main()
        torch_internals.import_ahead()
        streams = ("stdout", "stderr") if caller.relay_output else ()
        relays = [stack.enter_context(contextlib.closing(Relay(folder, name))) for name in streams]
        after_the_reaper = stack.enter_context(contextlib.ExitStack())
        launched = stack.enter_context(launcher.launch(job, plan, channel, caller.deadline))
        monitor = Monitor(channel, policy, launcher.kind, launched.container, caller.deadline)
        after_the_reaper.callback(monitor.name_open_files, caller.name_file)
        first = monitor.trainers[0].trace
        while not (monitor.is_over() or (caller.must_stop() and not _is_setting_up(monitor))):
            _pause(launched, monitor, first, folder)
            for relay in relays:
                relay.pass_on()
            if caller.progress:
                delivered = monitor.counted[0].trace.delivered
                state = f"batch {delivered}" if delivered else "starting"
                caller.progress((first.last(Doing) or Doing(state)).words)
        trace = monitor.conclude()
        if not (trace.finished or trace.refusal or policy.must_stop()):
            folders.check(folder)
        for relay in relays:
            relay.pass_on()
    trace.seconds = time.monotonic() - began
    return trace


def _is_setting_up(monitor: Monitor) -> bool:
    """A source or a `worker_init_fn` may be rewriting an index, so a budget does not end it."""
    return any(slot.phase in (Phase.SOURCE, Phase.INIT) for slot in monitor.slots())


def _pause(launched: Launched, monitor: Monitor, trace: Trace, folder: str) -> None:
    is_alive = launched.wait(_POLL_SECONDS)
    if not is_alive:
        monitor.read()
    if not trace.refusal:
        folders.check(folder)
    if not is_alive:
        raise UsageError(trace.refusal or "the run's reaper process was killed")


# Passes what a run's processes print on to the controller's own streams.


class Relay:
    def __init__(self, folder: str, name: str) -> None:
        self._name = name
        self._file = open(os.path.join(folder, name), "w+b", buffering=0)  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._left = _MOST_OUTPUT

    def close(self) -> None:
        self._file.close()

    def pass_on(self) -> None:
        # Some C libraries remember that they met the end, until a seek.
        self._file.seek(_MOST_OUTPUT - self._left)
        if self._left and (data := self._file.read(self._left)):
            self._left -= len(data)
            text = self._decoder.decode(data) + ("" if self._left else "\n[more output left out]\n")
            stream = getattr(sys, self._name)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
