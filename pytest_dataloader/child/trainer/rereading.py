"""The experiment that reads the same samples several times. The loop calls it, in the trainer.

Passes that have one seed must draw the same numbers, also from the dataset's own generators. Then
only what reading has left behind can make their samples differ.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.objects import generators, stores
from pytest_dataloader.objects.graph import Edge
from pytest_dataloader.protocol.stores import Stores


class Rereading:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots, self._reporter = roots, current_reporter()
        self._experiment = self._reporter.plan.experiment
        self._states_by_seed: dict[int | None, list[tuple[Any, bytes]]] = {}
        #: They are kept alive, so that no new store gets the id of an old one.
        self._seen: list[Edge] = []

    def rewind(self, seed: int | None) -> None:
        if not self._experiment.rewind:
            return
        stored = generators.stored_in(self._roots).values()
        states = [(generator, generators.state_of(generator)) for generator in stored]
        for generator, state in self._states_by_seed.setdefault(seed, states):
            generators.restore(generator, state)

    def report_stores(self) -> None:
        if indices := self._experiment.watch_stores:
            found = stores.find(self._roots)
            self._seen += found
            read = stores.read(found, self._roots["dataset"], indices)
            self._reporter.emit(Stores(self._reporter.slot.place, read))
