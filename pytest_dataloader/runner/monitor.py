"""Decides when a run is over: finished, failed, stuck or too large. Runs in the supervisor."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import GIB
from pytest_dataloader.protocol import signals
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.faults import ProcessState
from pytest_dataloader.protocol.programs import Referee
from pytest_dataloader.protocol.progress import Exited, Phase
from pytest_dataloader.system import processes

#: After a fault that the loop may never see: time for the loop to show what it does see.
_GRACE = 0.3
#: Start-up may be idle for this many stalls, or these seconds if that is longer.
_STARTUP_STALLS, _STARTUP_SECONDS = 3, 15
#: Imports and a source that keep the processor busy get this many such allowances.
_BUSY_ALLOWANCES = 20
_STARTING = (Phase.BOOT, Phase.SOURCE, Phase.START)
_ANSWER_SECONDS = 2.0


def _cpu_seconds(pid: int) -> float:
    try:
        return float(sum(psutil.Process(pid).cpu_times()[:4]))
    except psutil.Error:
        return 0.0


def _cpu_seconds_with_children(pid: int) -> float:
    try:
        children = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return 0.0
    return _cpu_seconds(pid) + sum(_cpu_seconds(child.pid) for child in children)


class Monitor:
    def __init__(
        self, channel: Channel, trace: Trace, container: Container, deadline: float | None
    ) -> None:
        self._channel, self._trace, self._container = channel, trace, container
        self._deadline = deadline
        #: The referee's processes have no taps, so only its batches show progress.
        self._has_taps = not isinstance(trace.plan.program, Referee)
        self._codes: dict[int, int | None] = {}
        self._ticks: object = None
        self._cpu = 0.0
        self._moved_at = self._busy_at = self._looked_at = self._measure_at = time.monotonic()
        self._fault_at: float | None = None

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
        trace, limit = self._trace, self._trace.plan.settings.worker_memory
        unseen = (Phase.BOOT, Phase.SEND, Phase.THREAD)
        return bool(
            self._codes
            or trace.shm_full
            or trace.cuda
            or trace.unguarded
            or any(failure.phase in unseen for failure in trace.failures)
            or (limit and any(use.holdings and use.worker >= 0 for use in trace.memory.values()))
        )

    def _has_stalled(self, now: float) -> bool:
        trace, slots = self._trace, self._channel.active()
        ticks = [(number, slot.pid, slot.ticks) for number, slot in slots.items()]
        warmed = all(slot.warmed or slot.phase == Phase.IDLE for slot in slots.values())
        if ticks != self._ticks:
            if warmed and trace.delivered:
                trace.longest_wait = max(trace.longest_wait, now - self._moved_at)
            self._ticks, self._moved_at, self._busy_at = ticks, now, now
            return False
        idle = now - self._moved_at
        if now > self._looked_at + 0.5 and idle > 0.5:
            self._looked_at = now
            self._look_at_processes(slots, now)
        stall = trace.plan.settings.stall
        allowance = max(_STARTUP_STALLS * stall, _STARTUP_SECONDS)
        starting = any(slot.phase in _STARTING for slot in slots.values())
        if starting:
            stalled = now - self._busy_at > allowance or idle > _BUSY_ALLOWANCES * allowance
        elif warmed:
            stalled = idle > stall
        else:
            stalled = now - self._busy_at > stall or idle > allowance
        if self._deadline and now > self._deadline:
            quiet = now - self._busy_at if starting or not warmed else idle
            stalled |= quiet > max(0.5, 2 * trace.longest_wait)
        if stalled:
            trace.stalled_for = idle
        return stalled

    def _look_at_processes(self, slots: dict[int, Slot], now: float) -> None:
        cpu = sum(_cpu_seconds(slot.pid) for slot in slots.values() if slot.phase != Phase.LOOP)
        if not self._has_taps and TRAINER in slots:
            cpu = _cpu_seconds_with_children(slots[TRAINER].pid)
        if cpu > self._cpu + 0.02:
            self._busy_at = now
        self._cpu = cpu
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
            self._measure_at = now + max(0.05, 4 * (time.monotonic() - now))
        # A sampler is let finish its list, so that its cost is known.
        drawing = self._channel.slot(TRAINER).phase == Phase.SAMPLER and not trace.sampler_cost
        return trace.over_memory and not (drawing and psutil.virtual_memory().available > GIB)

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
        if (trace.stalled_for or timed_out) and self._has_taps:
            waiting = (Phase.IDLE, Phase.LOOP)
            stuck = {n: slot for n, slot in slots.items() if slot.phase not in waiting} or slots
            self._signal(stuck, signals.DUMP_STACK)
            self._wait_until(lambda: all(map(self._channel.dumped_stack, stuck)))
            time.sleep(0.05)  # a dump is written piece by piece
            trace.stuck = [self._state(number, slot, None) for number, slot in stuck.items()]
        self._turn_to_faulty_loader()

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
        return ProcessState(slot.worker, phase, indices, request, frames, code, slot.place)
