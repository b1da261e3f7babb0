"""Adds up a run's memory as a container would. The supervisor and the trainer both do so."""

from __future__ import annotations

import collections
import os
from dataclasses import dataclass, replace

from pytest_dataloader.model.units import MIB
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.usage import MemoryTotal
from pytest_dataloader.system.memory import read, runtime_heap

#: A run's memory is counted at most this often, until the shares move by fewer bytes than this.
_COUNTS, _SETTLED = 5, 4 * MIB


@dataclass(frozen=True)
class Container:
    """Counts a run's memory as if its trainer were a training script, not a fork of the tests.

    The heap that the trainer inherits is taken out, and that of a bare interpreter put in.
    """

    #: The processes outside the run that share its inherited pages.
    relatives: tuple[int, ...] = ()
    correction: int = 0

    @classmethod
    def around_this_process(cls, trainers: int) -> Container:
        correction = trainers * runtime_heap() - read(os.getpid()).heap_share
        return cls((os.getpid(),), correction)

    def with_relative(self, pid: int) -> Container:
        """Adds the reaper, which shares the inherited pages too."""
        return replace(self, relatives=(*self.relatives, pid)) if self.relatives else self

    def total(self, channel: Channel, inherited: int, shared: int, pinned: int) -> MemoryTotal:
        # A fork or an exit during the count shifts every share, and pages then count twice.
        outside = self._outside()
        # Each rank would build its own copy of what the test built, and pin its own batches.
        inherited, pinned = inherited * channel.ranks, pinned * channel.ranks
        for _ in range(_COUNTS):
            parts = self._parts(channel, outside + self.correction + inherited)
            before, outside = outside, self._outside()
            if abs(outside - before) < _SETTLED:
                break
        return MemoryTotal(parts, shared, pinned)

    def _outside(self) -> int:
        return sum(read(pid).heap_share for pid in self.relatives)

    def _parts(self, channel: Channel, base: int) -> dict[int, int]:
        # Workers of several loaders or ranks have the same ids, and are added up.
        parts = collections.Counter({-1: base})
        slots = (item for each in channel.group for item in each.active().items())
        for number, slot in slots:
            reading = read(slot.pid)
            if number == TRAINER:
                parts[-1] += reading.heap_share
            elif slot.is_fork:
                # Pages that a fork shares were made by the trainer, so they are put down to it.
                parts[slot.worker] += reading.heap_private
                parts[-1] += reading.heap_share - reading.heap_private
            else:
                parts[slot.worker] += reading.heap
        return dict(parts)
