"""Reads one trainer of a command that may run for days, in space that does not grow.

A command may also catch an error and go on. So a fault is forgotten once the loop is past it, and
cannot be taken for the cause of a later failure.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.batches import ShmFull
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Exited, LoaderInfo, Note, PassDone
from pytest_dataloader.runner.seat_watch import SeatWatch

#: Of the passes, the loaders and the faults, only this many of the last are kept.
_KEPT = 32


class WatchedSeat(SeatWatch):
    def __init__(self, channel: Channel, trace: Trace) -> None:
        super().__init__(channel, trace)
        #: Since its start. The trace counts only the passes that it still has.
        self.batches = 0
        #: It has been part of a failure that was reported.
        self.is_reported = False
        self._given: Counter[int] = Counter()
        #: The loaders whose pass has ended or has raised, since the last batch.
        self._left: set[int] = set()
        #: Each fault, with its loader and the batches that this had given.
        self._faults: list[tuple[Failure | ShmFull | Exited, int, int]] = []

    def read(self) -> None:
        super().read()
        self.channel.forget_received()
        self._trim()

    def _take(self, event: object) -> None:
        trace = self.trace
        match event:
            case Failure() | ShmFull() | Exited():
                self._note_fault(event)
            case LoaderInfo():
                # A new pass has new workers, or has dropped what the old ones had prefetched.
                self._forget(lambda loader, given: loader == event.number)
            case Note(kind="batch_from"):
                self.batches += 1
                self._given[event.value] += 1
                trace.reraised, trace.died_leaving = 0, []
                left, self._left = self._left - {event.value}, set()
                self._forget(lambda loader, given: loader in left or self._is_past(loader, given))
            case PassDone():
                self._left.add(event.loader)
            case Note(kind="reraised"):
                self._left.add(trace.current)
        super()._take(event)

    def _note_fault(self, event: Failure | ShmFull | Exited) -> None:
        loader = event.place.loader if isinstance(event, Failure) else self.trace.current
        if isinstance(event, Failure) and event.place.worker < 0:
            self._left.add(loader)
        self._faults.append((event, loader, self._given[loader]))
        if len(self._faults) > _KEPT:
            self._drop(self._faults.pop(0)[0])

    def _is_past(self, loader: int, given: int) -> bool:
        """A worker may meet a fault as many batches before the loop does as are prefetched."""
        info = self.trace.loaders.get(loader)
        return not info or self._given[loader] > given + info.prefetched

    def _forget(self, is_over: Callable[[int, int], bool]) -> None:
        for fault in [each for each in self._faults if is_over(*each[1:])]:
            self._faults.remove(fault)
            self._drop(fault[0])

    def _drop(self, event: Failure | ShmFull | Exited) -> None:
        trace = self.trace
        trace.failures = [each for each in trace.failures if each is not event]
        trace.shm_full = [each for each in trace.shm_full if each is not event]
        if isinstance(event, Exited) and event.slot != TRAINER:
            self._codes.pop(event.slot, None)

    def _trim(self) -> None:
        trace = self.trace
        for done in trace.passes[:-_KEPT]:
            trace.batches_from[done.loader] -= done.batches
        for events in (trace.passes, trace.exit_waits, trace.died_leaving, trace.caveats):
            del events[:-_KEPT]
        if len(trace.loaders) > _KEPT:
            # The first loaders may be the ones that last, as when only validation is built anew.
            in_use = {
                trace.current,
                *(batch.place.loader for batch in list(trace.batches)[-_KEPT:]),
            }
            for number in sorted(trace.loaders)[_KEPT // 2 : -_KEPT // 2]:
                if number not in in_use:
                    del trace.loaders[number], trace.batches_from[number], self._given[number]

    def go_on(self) -> None:
        """After a stall has been reported. It may yet end."""
        self.trace.stalled_for, self.trace.stuck, self.trace.crashed = None, [], []

    def _ask_for_hidden_errors(self, slots: object, deadline: object) -> None:
        """That would trace the user's code, in a run that may go on."""
