"""Decides which block of a dataset is read next, and when reading on is of no use.

A scan begins with single samples from all over the dataset. If they all fail, the cause is not in
the samples, and the scan stops.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator

from pytest_dataloader.protocol.coverage import Coverage
from pytest_dataloader.protocol.journal import Stretch

_PROBES = 32
#: Each hang takes a whole `stall`, so fewer of them are waited for.
_MOST_HANGS = 4
#: A crash costs the unsent part of a block, and a block costs a message each way.
_LARGEST_BLOCK = 128
#: Each reader gets at least this many blocks, so that they all end at about the same time.
_BLOCKS_PER_READER = 32


class Blocks:
    def __init__(
        self, share: range | None, limit: int | None, done: Coverage, readers: int
    ) -> None:
        """`share` is None for a whole stream."""
        self._done = done
        wanted = range(sys.maxsize) if share is None else share
        wanted = range(wanted.start, min(wanted.stop, limit or sys.maxsize))
        self._size = max(1, min(_LARGEST_BLOCK, len(wanted) // (readers * _BLOCKS_PER_READER)))
        self._probes = range(0)
        if share is not None and not self.gave_a_sample:
            self._probes = wanted[:: max(1, len(wanted) // _PROBES)]
        self._hangs = 0
        self._again: collections.deque[range] = collections.deque()
        self._new = self._divide(wanted)

    def _divide(self, wanted: range) -> Iterator[range]:
        edges = [wanted.start, wanted.stop]
        edges[1:1] = [edge for probe in self._probes for edge in (probe, probe + 1)]
        pieces = list(map(range, edges, edges[1:]))
        # The probes are the pieces at odd places, and go first.
        for piece in [*pieces[1::2], *pieces[::2]]:
            for gap in self._done.gaps(piece):
                for start in range(0, len(gap), self._size):
                    yield gap[start : start + self._size]

    def take(self) -> range | None:
        block = self._again.popleft() if self._again else next(self._new, None)
        if block and self._done.end_at is not None:
            block = range(block.start, min(block.stop, self._done.end_at))
        return block or None

    def put_back(self, *blocks: range) -> None:
        self._again.extend(filter(None, blocks))

    def note(self, stretch: Stretch) -> None:
        self._done.add(stretch)
        self._hangs += sum(fault.code == "hang" for fault in stretch.faults.values())

    @property
    def gave_a_sample(self) -> bool:
        return self._done.failed < self._done.read

    @property
    def is_hopeless(self) -> bool:
        if not self._probes or self.gave_a_sample:
            return False
        unread = (self._done.gaps(range(probe, probe + 1)) for probe in self._probes)
        return self._hangs >= _MOST_HANGS or not any(unread)
