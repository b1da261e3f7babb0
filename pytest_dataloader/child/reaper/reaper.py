"""The reaper: a fork of the controller that starts the trainer and cleans up after it.

A launcher calls `run` in the fork. The reaper mounts the run's /dev/shm, so that every process of
the run is in its namespace.

It runs none of the user's code, and it outlives the test process. So the run's processes and
files are removed even when pytest is killed.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import traceback
from collections.abc import Callable
from typing import NoReturn

from pytest_dataloader.child.reaper import endings
from pytest_dataloader.compat import resource_tracker
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import Exited, Note
from pytest_dataloader.system import processes
from pytest_dataloader.system.shm import tmpfs
from pytest_dataloader.system.streams import redirect_output


def run(
    channel: Channel, plan: Plan, to_controller: socket.socket, trainer: Callable[[int], object]
) -> NoReturn:
    """Input or a hang-up on `to_controller` means that the run is over."""
    # The channel of each trainer, by its pid, which is that of its process group too.
    trainers: dict[int, Channel] = {}
    try:
        # A collection here would run the finalizers of the test's garbage a second time.
        gc.disable()
        parent = os.getppid()
        # Ctrl-C then reaches the test process alone, which ends the run in order.
        os.setsid()
        redirect_output(channel.folder)
        # The controller may itself be a process of another run.
        os.environ.pop(descendants.RUN, None)
        processes.adopt_orphans()
        before = resource_tracker.blocks_now()
        if plan.backend == "tmpfs":
            tmpfs.mount_private(plan.shm_limit)
        tests_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for own in channel.group:
            if (pid := os.fork()) == 0:
                if callable(tests_handler):
                    signal.signal(signal.SIGCHLD, tests_handler)
                to_controller.close()
                _start_trainer(own, trainer)
            trainers[pid] = own
        _wait(dict(trainers), plan, to_controller, parent)
    except BaseException as error:
        channel.emit(Note("refusal", f"the run could not be set up: {error}"))
    finally:
        try:
            if trainers:
                # The referee's workers have no slots, so they are looked for.
                unlisted = processes.descendants() if isinstance(plan.program, Untapped) else []
                endings.end_descendants(*trainers)
                endings.remove_torch_segments([*channel.all_pids(), *(p.pid for p in unlisted)])
                resource_tracker.play_back(channel.folder, before)
        finally:
            shutil.rmtree(channel.folder, ignore_errors=True)
            endings.hang_up(to_controller)


def _start_trainer(channel: Channel, trainer: Callable[[int], object]) -> NoReturn:
    try:
        gc.freeze()
        gc.enable()
        os.setpgid(0, 0)
        processes.die_with_parent()
        channel.claim(TRAINER).pid = os.getpid()
        channel.slot(TRAINER).worker = -1
        trainer(channel.rank)
    except BaseException as error:
        traceback.print_exc()
        channel.emit(Note("refusal", f"the trainer could not start: {error!r}"))
    finally:
        os._exit(0)


def _wait(
    running: dict[int, Channel], plan: Plan, to_controller: socket.socket, parent: int
) -> None:
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(to_controller, select.POLLIN)
    poller.register(woken, select.POLLIN)
    # Another fork of the test process may hold the socket open, so watch the parent too.
    while os.getppid() == parent:
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                used = tmpfs.Meter().used() if plan.backend == "tmpfs" else None
                running.pop(pid).emit(Exited(TRAINER, pid, os.waitstatus_to_exitcode(status), used))
                with contextlib.suppress(OSError):
                    to_controller.send(b"x")
        ready = dict(poller.poll(500))
        if to_controller.fileno() in ready:
            return
        if ready:
            woken.recv(4096)
