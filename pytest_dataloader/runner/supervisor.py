"""Starts one run, follows it, and ends it on every path out. Runs in the test process."""

from __future__ import annotations

import contextlib
import multiprocessing.spawn
import os
import select
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

import psutil

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.child.reaper import reaper
from pytest_dataloader.child.trainer import trainer
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import import_effects
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.samples import Fingerprints
from pytest_dataloader.protocol.setup import ProcessSetup, TrainerSetup
from pytest_dataloader.runner import gpu
from pytest_dataloader.runner.launchers import fresh, warm
from pytest_dataloader.runner.monitor import Monitor
from pytest_dataloader.runner.relay import Relay
from pytest_dataloader.system import openmp, processes

_POLL_MS = 20
#: multiprocessing puts sockets in the run's folder, and a socket's path is short.
_LONGEST_TEMP = 60


@dataclass(frozen=True)
class Caller:
    """What the caller of a run knows and wants."""

    #: The `time.monotonic()` by which a hang must be diagnosed.
    deadline: float | None = None
    progress: Callable[[str], None] | None = None
    relay_output: bool = True
    #: The trainer that `trainer=auto` stands for, where both can work.
    usual_trainer: str = "fork"
    #: Whether a run that overflows /dev/shm is repeated with room, to learn all that it needs.
    sizes_overflows: bool = True
    #: Kept from one cell of a test to the next, so that a reference run need not be repeated.
    known: dict[str, Fingerprints] = field(default_factory=dict)


def supervise(job: Job, plan: Plan, caller: Caller) -> Trace:
    # A script with no main guard would otherwise run its checks again in each worker.
    multiprocessing.spawn._check_not_importing_main()  # type: ignore[attr-defined]
    torch_internals.import_ahead()
    began, trace = time.monotonic(), Trace(plan)
    temp = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="dl-", dir=temp if len(temp) < _LONGEST_TEMP else "/tmp")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        channel = stack.enter_context(contextlib.closing(Channel(folder)))
        relays = [
            stack.enter_context(contextlib.closing(Relay(folder, name)))
            for name in (("stdout", "stderr") if caller.relay_output else ())
        ]
        brief = _brief(job, plan, folder)
        entry = (
            fresh.entry(job, brief, caller.deadline) if plan.fresh else _forked_entry(job, brief)
        )
        line, theirs = socket.socketpair()
        stack.enter_context(line)
        with theirs:
            pid = processes.fork()
            if pid == 0:
                line.close()
                reaper.run(channel, plan, theirs, entry)
        stack.callback(_dismiss, pid, line, channel, plan)
        watch = Monitor(channel, trace, _with_relative(brief.container, pid), caller.deadline)
        poller = select.poll()
        poller.register(line, select.POLLIN)
        while not watch.is_over():
            if any(events & select.POLLHUP for _, events in poller.poll(_POLL_MS)):
                watch.read()
                raise UsageError(trace.refusal or "the run's reaper process was killed")
            for relay in relays:
                relay.pass_on()
            if caller.progress:
                caller.progress(f"batch {trace.delivered}" if trace.delivered else "starting")
        watch.conclude()
        for relay in relays:
            relay.pass_on()
    trace.seconds = time.monotonic() - began
    return trace


def _dismiss(pid: int, line: socket.socket, channel: Channel, plan: Plan) -> None:
    with contextlib.suppress(OSError):
        line.send(b"x")
        while line.recv(16):
            pass
    processes.collect()
    processes.collect_later(pid)
    # The reaper holds nothing now, but freeing its copy of this process takes a while. That goes
    # on beside the next run, unless it would be the only child that a run leaves to its caller.
    if not warm.has_template():
        processes.collect()
    # Warm workers are the template's children. It ends them when their trainer is gone.
    if plan.warm:
        warm.template_for(plan.settings.preload).end_leftovers()
    deadline = time.monotonic() + 5
    while plan.warm and any(map(psutil.pid_exists, channel.pids())) and time.monotonic() < deadline:
        time.sleep(0.002)


def _brief(job: Job, plan: Plan, folder: str) -> TrainerSetup:
    template_socket = None
    if plan.warm:
        template = warm.template_for(plan.settings.preload)
        template.wait()
        template_socket = template.template_socket.fileno()
    container = Container()
    if plan.memory_limit and not plan.fresh:
        processes.collect()  # the last run's reaper has a share of this process's pages
        container = Container.around_this_process()
    setup = ProcessSetup(
        folder,
        plan,
        gpu.has_gpu(),
        job.modules,
        has_before_epoch=job.before_epoch is not None,
        in_script=isinstance(job.source, Script),
    )
    if plan.fresh:
        return TrainerSetup(setup, container, template_socket)
    effects, openmp_is_safe = import_effects.candidates(), openmp.release_pools()
    return TrainerSetup(setup, container, template_socket, effects, openmp_is_safe)


def _with_relative(container: Container, reaper_pid: int) -> Container:
    relatives = container.relatives
    return replace(container, relatives=(*relatives, reaper_pid)) if relatives else container


def _forked_entry(job: Job, brief: TrainerSetup) -> Callable[[], NoReturn]:
    def enter() -> NoReturn:
        container = _with_relative(brief.container, os.getppid())
        trainer.run_forked(job, replace(brief, container=container))

    return enter
