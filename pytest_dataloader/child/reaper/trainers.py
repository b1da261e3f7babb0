"""A reaper's duty in a run: the trainers, their /dev/shm, and the run's folder.

The reaper itself mounts /dev/shm, so that every process of the run is in its namespace.
"""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import traceback
from collections.abc import Callable
from typing import NoReturn

from pytest_dataloader.child.reaper import endings
from pytest_dataloader.child.reaper.reaper import Duty
from pytest_dataloader.child.taps.unfinished import Killer
from pytest_dataloader.compat import resource_tracker
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import Exited, Refused
from pytest_dataloader.system import processes
from pytest_dataloader.system.shm import tmpfs
from pytest_dataloader.system.streams import redirect_output


class Trainers(Duty):
    def __init__(self, channel: Channel, plan: Plan, trainer: Callable[[int], object]) -> None:
        """`trainer` turns the process that calls it into the trainer of this rank."""
        self._channel, self._plan, self._trainer = channel, plan, trainer
        #: The channel of each trainer, by its pid, which is that of its process group too.
        self._started: dict[int, Channel] = {}

    def start(self, fork: Callable[[], int]) -> list[int]:
        channel, plan = self._channel, self._plan
        self._killer = Killer(channel, plan, reaper=os.getpid())
        # Ctrl-C then reaches the test process alone, which ends the run in order.
        os.setsid()
        redirect_output(channel.folder)
        # The controller may itself be a process of another run.
        os.environ.pop(descendants.RUN, None)
        self._blocks_before = resource_tracker.blocks_now()
        if plan.backend == "tmpfs":
            tmpfs.mount_private(plan.shm_limit)
        for own in channel.group:
            if (pid := fork()) == 0:
                _start_trainer(own, self._trainer)
            self._started[pid] = own
        return list(self._started)

    def note_exit(self, pid: int, code: int) -> None:
        used = tmpfs.Meter().used() if self._plan.backend == "tmpfs" else None
        self._started[pid].emit(Exited(TRAINER, pid, code, used))

    def clean_up(self, was_dismissed: bool, release: Callable[[], None]) -> None:
        try:
            if self._started:
                self._end_processes()
        finally:
            shutil.rmtree(self._channel.folder, ignore_errors=True)

    def _end_processes(self) -> None:
        # The referee's workers have no slots, so they are looked for.
        unlisted = processes.descendants() if isinstance(self._plan.program, Untapped) else []
        # Whatever fails here, such as a write to a full disk, the processes must end.
        with contextlib.suppress(Exception):
            self._killer.end_run()
        endings.end_descendants(*self._started)
        endings.remove_torch_segments([*self._channel.all_pids(), *(each.pid for each in unlisted)])
        resource_tracker.play_back(self._channel.folder, self._blocks_before)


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
        channel.emit(Refused(f"the trainer could not start: {error!r}"))
    finally:
        os._exit(0)
