"""Reads each trainer's channel into its trace, and collects the last evidence from its processes.

The reaper tells how a trainer that it started has ended. That a process which a script or a
watched command started has died is seen in the process table, and its parent tells its exit code.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.statuses import was_chosen
from pytest_dataloader.protocol import descendants, signals
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.descendants import Member
from pytest_dataloader.protocol.faults import CudaUse, Failure, Hidden, ProcessState, Unguarded
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import Exited, Phase
from pytest_dataloader.protocol.scripts import Stays
from pytest_dataloader.system import processes

#: How long a process may take to answer a signal.
_ANSWER_SECONDS = 2.0
#: A process that is short of memory is slow to say what holds it, and the fix depends on that.
_MEMORY_ANSWER_SECONDS = 8.0
#: A read that only waits never tells of an error, so near a deadline it gets no longer than this.
_HASTY_SECONDS = 0.2
#: A stack is written piece by piece, so the rest is waited for once its first frame is there.
_DUMP_SECONDS = 0.05
#: A parent tells the exit code just after it has collected its child. A shell never does.
_CODE_SECONDS = 0.2
_EXIT_BASES = ("builtins.SystemExit", "builtins.BaseException", "builtins.object")


def _may_be_retrying(state: ProcessState, trace: Trace) -> bool:
    # That module imports torch, and the controller of a watched command must start without it.
    from pytest_dataloader.objects import handlers

    has_handler = any(handlers.handlers_at(frame.file, frame.line) for frame in state.frames)
    return state.phase == Phase.FETCH and (has_handler or trace.loader.may_hide_errors)


class TrainerWatch:
    def __init__(self, channel: Channel, trace: Trace) -> None:
        self.channel, self.trace = channel, trace
        #: The exit code of each process that has ended, by its slot.
        self._codes: dict[int, int | None] = {}
        #: Its trainer has exited, or has said all that it will.
        self.has_ended = False
        #: Unless the reaper started it: when it was first seen dead, and how it ended.
        self.died_at: float | None = None
        self.exit_code: int | None = None
        self.is_settled = False

    @property
    def member(self) -> Member:
        return self.trace.member or Member(since=0.0, rank=self.trace.rank)

    @property
    def is_first(self) -> bool:
        """Whether the reaper started it. Any other has its pid for its channel's number."""
        return self.channel.rank < self.trace.plan.settings.world_size

    @property
    def is_rank(self) -> bool:
        return self.member.trains and self.member.size > 1

    def read(self) -> None:
        # The log is read after these looks, so that it holds all that an ended process wrote.
        is_dead = not (self.is_first or self.is_settled or processes.is_alive(self.channel.rank))
        is_done = self.channel.slot(TRAINER).phase == Phase.DONE
        for event in self.channel.receive():
            self._take(event)
        trace = self.trace
        trace.rank = self.member.rank
        if is_dead:
            self._note_death()
        # In a group, a trainer that is done stays until the reaper ends it.
        stays = trace.has(Stays) or (is_done and trace.plan.settings.world_size > 1)
        has_said_all = stays or bool(trace.surfaced and not self.is_first)
        self.has_ended = TRAINER in self._codes or has_said_all or self.is_settled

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

    def _take(self, event: object) -> None:
        if isinstance(event, Exited):
            self._codes[event.slot] = event.code
            self.trace.shm_at_exit = event.shm_used or self.trace.shm_at_exit
        else:
            self.trace.add(event)

    @property
    def has_failed(self) -> bool:
        return bool(self.trace.refusal) or (self.has_ended and not self.trace.finished)

    @property
    def has_fault(self) -> bool:
        """Whether something happened after which the loop may wait for ever."""
        trace = self.trace
        if (
            self._codes.keys() - {TRAINER}
            or trace.shm_full
            or trace.has(CudaUse)
            or trace.has(Unguarded)
        ):
            return True
        unseen = (Phase.BOOT, Phase.SEND, Phase.THREAD)
        if any(failure.phase in unseen for failure in trace.failures):
            return True
        # A worker tells what it holds only when it has gained more than it may.
        workers = (use for use in trace.memory.values() if use.worker >= 0)
        return bool(trace.plan.settings.worker_memory) and any(use.holdings for use in workers)

    def note_dead_workers(self) -> None:
        """The trainer tells of a death only while it waits for a batch."""
        if self.has_ended:
            # Workers end with their trainer.
            return
        for number, slot in self.channel.active().items():
            if number != TRAINER and not processes.is_alive(slot.pid) and slot.phase != Phase.DONE:
                self._codes.setdefault(number, processes.exit_code(slot.pid))

    def conclude(self, deadline: float | None = None) -> None:
        """Collects the last evidence, while the run's processes are still there."""
        self.read()
        trace, slots = self.trace, self.channel.active()
        if trace.over_memory and not self.has_ended:
            self._ask_for_memory(slots)
        for number, code in self._codes.items():
            slot = self.channel.slot(number)
            if slot.phase != Phase.DONE and not slot.dismissed and not trace.refusal:
                trace.crashed.append(self._state(number, slot, code))
        timed_out = trace.surfaced and "DataLoader timed out" in trace.surfaced.error.message
        # The referee's processes have no taps to answer with.
        has_taps = not isinstance(trace.plan.program, Untapped)
        if has_taps and (trace.stalled_for or timed_out):
            self._ask_for_stacks(slots)
            self._ask_for_hidden_errors(slots, deadline)
        self._turn_to_faulty_loader()

    def _ask_for_stacks(self, slots: dict[int, Slot]) -> None:
        waiting = (Phase.IDLE, Phase.LOOP)
        at_work = {number: slot for number, slot in slots.items() if slot.phase not in waiting}
        stuck = at_work or slots
        self._signal(stuck, signals.DUMP_STACK)
        self._wait_until(lambda: all(map(self.channel.dumped_stack, stuck)))
        time.sleep(_DUMP_SECONDS)
        self.trace.stuck = [self._state(number, slot, None) for number, slot in stuck.items()]

    def _ask_for_hidden_errors(self, slots: dict[int, Slot], deadline: float | None) -> None:
        """A read that never ends may be one that fails, and is tried again and again."""
        trace = self.trace
        workers = {state.worker for state in trace.stuck if _may_be_retrying(state, trace)}
        asked = {number: slot for number, slot in slots.items() if slot.worker in workers}
        if asked and signals.TRACE_ERRORS:
            self._signal(asked, signals.TRACE_ERRORS)
            left = deadline - time.monotonic() if deadline else _ANSWER_SECONDS
            self._wait_until(
                lambda: workers <= {each.place.worker for each in trace.all(Hidden)},
                seconds=min(_ANSWER_SECONDS, max(_HASTY_SECONDS, left)),
            )

    def _turn_to_faulty_loader(self) -> None:
        """One loader's worker may fail while the loop is at another."""
        trace = self.trace
        faulty = [state.place.loader for state in trace.crashed]
        faulty += [failure.place.loader for failure in trace.failures]
        faulty += [use.place.loader for use in trace.all(CudaUse)]
        if faulty and trace.current not in faulty and faulty[0] in trace.loaders:
            trace.current = faulty[0]

    def _ask_for_memory(self, slots: dict[int, Slot]) -> None:
        trace = self.trace
        trace.memory.clear()
        slots = {number: slot for number, slot in slots.items() if slot.phase != Phase.BOOT}
        self._signal(slots, signals.REPORT_MEMORY)
        workers = {slot.worker for slot in slots.values()}
        self._wait_until(lambda: workers <= trace.memory.keys(), _MEMORY_ANSWER_SECONDS)

    def _signal(self, slots: dict[int, Slot], number: int) -> None:
        for slot in slots.values():
            with contextlib.suppress(OSError):
                signals.ask(slot.pid, number)

    def _wait_until(self, done: Callable[[], bool], seconds: float = _ANSWER_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.read()

    def _state(self, number: int, slot: Slot, code: int | None) -> ProcessState:
        loading = slot.phase in (Phase.FETCH, Phase.COLLATE)
        request, indices = slot.current() if loading else (None, ())
        phase, frames = Phase(slot.phase), self.channel.dumped_stack(number)
        sample = slot.provenance() if phase == Phase.FETCH and len(indices) <= 1 else None
        return ProcessState(slot.worker, phase, indices, request, frames, code, slot.place, sample)
