"""Reads the channel of one of a script's processes. Runs in the controller.

Only the first of them is the reaper's child. That any other has died is seen in the process table,
and its exit code comes from its parent.
"""

from __future__ import annotations

import signal
import time

from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.statuses import was_chosen
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER
from pytest_dataloader.protocol.descendants import FIRST, Member
from pytest_dataloader.protocol.faults import Failure, ProcessState
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner.rank_watch import RankWatch
from pytest_dataloader.system import processes

#: A parent tells the exit code just after it has collected its child. A shell never does.
_CODE_SECONDS = 0.2
_EXIT_BASES = ("builtins.SystemExit", "builtins.BaseException", "builtins.object")


class SeatWatch(RankWatch):
    #: When its process was first seen dead.
    died_at: float | None = None
    exit_code: int | None = None
    is_settled = False

    @property
    def member(self) -> Member:
        return self.trace.member or Member(since=0.0)

    @property
    def is_first(self) -> bool:
        return self.channel.rank == FIRST

    @property
    def is_rank(self) -> bool:
        return self.member.trains and self.member.size > 1

    def read(self) -> None:
        # The log is read after this look, so that it holds all that a dead process wrote.
        is_dead = not (self.is_first or self.is_settled or processes.is_alive(self.channel.rank))
        super().read()
        self.trace.rank = self.member.rank
        if is_dead:
            self._note_death()
        has_said_all = self.trace.stays or bool(self.trace.surfaced and not self.is_first)
        self.has_ended = self.has_ended or has_said_all or self.is_settled

    def _note_death(self) -> None:
        pid, now = self.channel.rank, time.monotonic()
        self.died_at = self.died_at or now
        code = processes.exit_code(pid)
        if code is None:
            code = descendants.exit_of(self.channel.folder, pid)
        if code is not None or now > self.died_at + _CODE_SECONDS:
            self.settle(code)

    def settle(self, code: int | None) -> None:
        """Takes in how its process has ended."""
        self.is_settled = self.has_ended = True
        self.exit_code = code
        trace, slot = self.trace, self.channel.slot(TRAINER)
        has_returned = slot.phase == Phase.DONE
        # A pool ends its processes with SIGTERM, and a fork may leave by `os._exit(0)`.
        was_dismissed = code == -signal.SIGTERM and not self.is_rank
        if trace.surfaced:
            return
        if was_dismissed or code == 0 or (has_returned and code is None):
            trace.finished, slot.dismissed = True, True
            return
        trace.finished = False
        if not has_returned:
            self._codes[TRAINER] = code
        elif code and was_chosen(code):
            error = ErrorInfo("SystemExit", str(code), bases=_EXIT_BASES)
            trace.surfaced = Failure(Phase.CALLBACK, error)
        else:
            frames = self.channel.dumped_stack(TRAINER)
            trace.crashed.append(ProcessState(-1, Phase.DONE, frames=frames, code=code))

    def wait_for_code(self) -> None:
        """At the end of a run, for a process that has only just died."""
        while self.died_at and not self.is_settled:
            time.sleep(0.01)
            self.read()

    def note_dead_workers(self) -> None:
        # Workers end with their trainer.
        if not self.has_ended:
            super().note_dead_workers()
