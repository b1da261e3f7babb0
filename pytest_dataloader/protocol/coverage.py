"""Which positions of a dataset a scan has read. The trainer and the controller each keep count."""

from __future__ import annotations

import bisect

from pytest_dataloader.protocol.journal import Stretch


class Coverage:
    """Neighbouring stretches are joined, so its size does not grow with the dataset's."""

    def __init__(self) -> None:
        #: The start and the stop of each range that was read, in order.
        self._edges: list[int] = []
        self.read = self.failed = 0
        #: How a stream came to its end, and its length up to there.
        self.end: str | None = None
        self.end_at: int | None = None

    def gaps(self, within: range) -> list[range]:
        first = bisect.bisect_right(self._edges, within.start)
        last = bisect.bisect_left(self._edges, within.stop)
        edges = [within.start, *self._edges[first:last], within.stop]
        # After an odd number of edges, a position has been read.
        edges = edges[first % 2 :]
        return [gap for gap in map(range, edges[::2], edges[1::2]) if gap]

    def add(self, stretch: Stretch) -> list[range]:
        """Returns the positions that are new, so that no sample is counted twice."""
        if stretch.end:
            self.end, self.end_at = stretch.end, stretch.positions.stop
        new = self.gaps(stretch.positions)
        for positions in new:
            self.read += len(positions)
            self.failed += sum(position in positions for position in stretch.faults)
            for edge in (positions.start, positions.stop):
                self._toggle(edge)
        return new

    def _toggle(self, edge: int) -> None:
        """Where a new range touches an old one, their common edge goes."""
        place = bisect.bisect_left(self._edges, edge)
        if self._edges[place : place + 1] == [edge]:
            del self._edges[place]
        else:
            self._edges.insert(place, edge)
