"""Reads a run's events into its trace, and decides when the run is over. Runs in the controller.

The supervisor calls `is_over` until it is true, and then `conclude`, before the reaper ends the
run's processes. A run is over when its trainer has left, when it is stuck or too large, or shortly
after a fault that the training loop might wait for ever to see.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import GIB
from pytest_dataloader.objects import handlers
from pytest_dataloader.protocol import signals
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.faults import ProcessState
from pytest_dataloader.protocol.programs import Referee
from pytest_dataloader.protocol.progress import Exited, Phase
from pytest_dataloader.runner.stalls import LOOK_SECONDS, StallClock
from pytest_dataloader.system import processes

#: After a fault that the loop may never see: time for the loop to show what it does see.
_GRACE = 0.3
#: How long a process may take to answer a signal.
_ANSWER_SECONDS = 2.0
#: A stack is written piece by piece, so the rest is waited for once its first frame is there.
_DUMP_SECONDS = 0.05
#: Memory is added up at most this often, and for at most one part in this many of the time.
_MEMORY_SECONDS, _MEMORY_SHARE = 0.05, 4
#: A source that is over the memory limit may go on building for this long.
_SOURCE_SECONDS = 5.0


def _may_be_retrying(state: ProcessState, trace: Trace) -> bool:
    has_handler = any(handlers.handlers_at(frame.file, frame.line) for frame in state.frames)
    return state.phase == Phase.FETCH and (has_handler or trace.loader.may_hide_errors)


class Monitor:
    def __init__(
        self, channel: Channel, trace: Trace, container: Container, deadline: float | None
    ) -> None:
        self._channel, self._trace, self._container = channel, trace, container
        self._clock = StallClock(trace, deadline)
        #: The exit code of each process that has ended, by its slot.
        self._codes: dict[int, int | None] = {}
        self._looked_at = self._measure_at = time.monotonic()
        self._fault_at: float | None = None
        self._over_since = 0.0

    def read(self) -> None:
        for event in self._channel.receive():
            if isinstance(event, Exited):
                self._codes[event.slot] = event.code
                self._trace.shm_at_exit = event.shm_used or self._trace.shm_at_exit
            else:
                self._trace.add(event)

    def is_over(self) -> bool:
        self.read()
        trace, now = self._trace, time.monotonic()
        if TRAINER in self._codes or trace.refusal:
            return True
        if self._over_memory(now):
            return True
        if self._fault_at is None and self._has_fault():
            self._fault_at = now
        if self._fault_at is not None:
            return now > self._fault_at + _GRACE
        return self._has_stalled(now)

    def _has_fault(self) -> bool:
        """Whether something happened after which the loop may wait for ever."""
        trace = self._trace
        if self._codes or trace.shm_full or trace.cuda or trace.unguarded:
            return True
        unseen = (Phase.BOOT, Phase.SEND, Phase.THREAD)
        if any(failure.phase in unseen for failure in trace.failures):
            return True
        # A worker tells what it holds only when it has gained more than it may.
        workers = (use for use in trace.memory.values() if use.worker >= 0)
        return bool(trace.plan.settings.worker_memory) and any(use.holdings for use in workers)

    def _has_stalled(self, now: float) -> bool:
        slots = self._channel.active()
        idle = self._clock.idle_seconds(slots, now)
        if min(idle, now - self._looked_at) > LOOK_SECONDS:
            self._looked_at = now
            self._clock.note_processor_use(slots, now)
            self._note_dead_workers(slots)
        if not self._clock.has_stalled(slots, now):
            return False
        self._trace.stalled_for = idle
        return True

    def _note_dead_workers(self, slots: dict[int, Slot]) -> None:
        """The trainer tells of a death only while it waits for a batch."""
        for number, slot in slots.items():
            if number != TRAINER and not processes.is_alive(slot.pid) and slot.phase != Phase.DONE:
                self._codes.setdefault(number, processes.exit_code(slot.pid))

    def _over_memory(self, now: float) -> bool:
        trace = self._trace
        if not trace.plan.memory_limit:
            return False
        if now > self._measure_at and self._channel.active():
            # Between steps the trainer adds shared memory too. This catches a runaway.
            trace.add(self._container.total(self._channel, trace.loader.inherited_bytes, 0, 0))
            self._measure_at = now + max(_MEMORY_SECONDS, _MEMORY_SHARE * (time.monotonic() - now))
        if not trace.over_memory:
            return False
        self._over_since = self._over_since or now
        return not (self._may_finish_first(now) and psutil.virtual_memory().available > GIB)

    def _may_finish_first(self, now: float) -> bool:
        """What takes the memory can be named only when it has been built."""
        phase = self._channel.slot(TRAINER).phase
        if phase == Phase.SOURCE:
            return now < self._over_since + _SOURCE_SECONDS
        return bool(phase == Phase.SAMPLER and not self._trace.sampler_cost)

    def conclude(self) -> None:
        """Collects the last evidence, while the run's processes are still there."""
        self.read()
        trace, slots = self._trace, self._channel.active()
        if trace.over_memory and TRAINER not in self._codes:
            self._ask_for_memory(slots)
        for number, code in self._codes.items():
            slot = self._channel.slot(number)
            if slot.phase != Phase.DONE and not slot.dismissed and not trace.refusal:
                trace.crashed.append(self._state(number, slot, code))
        timed_out = trace.surfaced and "DataLoader timed out" in trace.surfaced.error.message
        # The referee's processes have no taps to answer with.
        has_taps = not isinstance(trace.plan.program, Referee)
        if has_taps and (trace.stalled_for or timed_out):
            self._ask_for_stacks(slots)
            self._ask_for_hidden_errors(slots)
        self._turn_to_faulty_loader()

    def _ask_for_stacks(self, slots: dict[int, Slot]) -> None:
        waiting = (Phase.IDLE, Phase.LOOP)
        at_work = {number: slot for number, slot in slots.items() if slot.phase not in waiting}
        stuck = at_work or slots
        self._signal(stuck, signals.DUMP_STACK)
        self._wait_until(lambda: all(map(self._channel.dumped_stack, stuck)))
        time.sleep(_DUMP_SECONDS)
        self._trace.stuck = [self._state(number, slot, None) for number, slot in stuck.items()]

    def _ask_for_hidden_errors(self, slots: dict[int, Slot]) -> None:
        """A read that never ends may be one that fails, and is tried again and again."""
        trace = self._trace
        workers = {state.worker for state in trace.stuck if _may_be_retrying(state, trace)}
        asked = {number: slot for number, slot in slots.items() if slot.worker in workers}
        if asked and signals.TRACE_ERRORS:
            self._signal(asked, signals.TRACE_ERRORS)
            self._wait_until(lambda: workers <= {each.place.worker for each in trace.hidden})

    def _turn_to_faulty_loader(self) -> None:
        """One loader's worker may fail while the loop is at another."""
        trace = self._trace
        faulty = [state.place.loader for state in trace.crashed]
        faulty += [failure.place.loader for failure in trace.failures]
        faulty += [use.place.loader for use in trace.cuda]
        if faulty and trace.current not in faulty and faulty[0] in trace.loaders:
            trace.current = faulty[0]

    def _ask_for_memory(self, slots: dict[int, Slot]) -> None:
        trace = self._trace
        trace.memory.clear()
        slots = {number: slot for number, slot in slots.items() if slot.phase != Phase.BOOT}
        self._signal(slots, signals.REPORT_MEMORY)
        self._wait_until(lambda: all(slot.worker in trace.memory for slot in slots.values()))

    def _signal(self, slots: dict[int, Slot], number: int) -> None:
        for slot in slots.values():
            with contextlib.suppress(OSError):
                os.kill(slot.pid, number)

    def _wait_until(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not done() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.read()

    def _state(self, number: int, slot: Slot, code: int | None) -> ProcessState:
        loading = slot.phase in (Phase.FETCH, Phase.COLLATE)
        request, indices = slot.current() if loading else (None, ())
        phase, frames = Phase(slot.phase), self._channel.dumped_stack(number)
        sample = slot.provenance() if phase == Phase.FETCH and len(indices) <= 1 else None
        return ProcessState(slot.worker, phase, indices, request, frames, code, slot.place, sample)
