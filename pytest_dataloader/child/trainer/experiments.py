"""The experiments that the trainer makes in an extra run, beside its loop."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, SequentialSampler

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import generators, inherited, records, stores
from pytest_dataloader.objects.graph import Edge
from pytest_dataloader.objects.loaders import samplers, sources
from pytest_dataloader.protocol.faults import Copied, Inherited
from pytest_dataloader.protocol.progress import Counted, LastRequests, Phase
from pytest_dataloader.protocol.samples import Stores

#: A sampler may be endless, so one that outlasts either of these is left uncounted.
_SECONDS = 2.0
_MOST_REQUESTS = 200_000


@changes.experiment(
    "Asking for a length runs the user's code, so only a run that reads no sample does it.",
    test="test_the_cells_own_run_never_asks_for_the_length",
)
def report_counts(outer: Any, inner: Any) -> None:
    """Asks a loader for its length, and counts its sampler's requests. No sample is read.

    Both run the user's code, which the plain loop would not run just then, so neither is ever done
    in the cell's own run.
    """
    reporter = current_reporter()
    experiment = reporter.plan.experiment
    reporter.slot.enter(Phase.SAMPLER)
    length = _length_of(outer) if experiment.ask_length else None
    sampled = _run_sampler(inner) if experiment.count_requests else None
    reporter.emit(Counted(length, sampled.requests if sampled else None))
    reporter.slot.enter(Phase.CALLBACK)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except Exception:
        # Raising is how a loader says that it has no length.
        return None


class _Sampled(NamedTuple):
    requests: int
    last: Any
    earlier: Any


def _run_sampler(loader: Any, earlier: int = -1) -> _Sampled | None:
    """Keeps the last request, and the one with the number `earlier`. None if it does not end."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    deadline = time.monotonic() + _SECONDS
    requests, last, kept = 0, None, None
    for requests, last in enumerate(sampler, 1):
        if requests <= earlier + 1:
            kept = copy.copy(last)
        if requests > _MOST_REQUESTS or time.monotonic() > deadline:
            return None
    return _Sampled(requests, last, kept)


def report_last(loader: Any, earlier: int) -> None:
    """Tells of the sampler's last request, and of the one with this number. No sample is read."""
    reporter = current_reporter()
    reporter.slot.enter(Phase.SAMPLER)
    batched = loader.batch_sampler is not None
    if requests := _by_arithmetic(loader, earlier) or _by_iterating(loader, earlier):
        last, control = (records.KeyMaker().request_of(each, batched)[0] for each in requests)
        reporter.emit(LastRequests(last, control))
    reporter.slot.enter(Phase.CALLBACK)


def _by_arithmetic(loader: Any, earlier: int) -> tuple[Any, Any] | None:
    """For torch's own samplers, which may have many millions of indices.

    A shuffle puts the highest index anywhere, so any batch that holds it will do.
    """
    batching = loader.batch_sampler
    sampler = loader.sampler if batching is None else getattr(batching, "sampler", None)
    if not samplers.reads_all(loader):
        return None
    length = len(loader.dataset)
    if batching is None:
        return length - 1, earlier
    size, start = batching.batch_size, length - batching.batch_size
    if type(sampler) is SequentialSampler or not getattr(sampler, "shuffle", True):
        start = (len(batching) - 1) * size
    indices = range(length)
    return list(indices[start : start + size]), list(indices[earlier * size :][:size])


def _by_iterating(loader: Any, earlier: int) -> tuple[Any, Any] | None:
    sampled = _run_sampler(loader, earlier)
    return (sampled.last, sampled.earlier) if sampled else None


@changes.experiment(
    "A loader gets another batch size, or a pickled copy of its objects.",
    test="test_the_attribute_that_does_not_survive_pickling_is_named",
)
def alter(loader: Any) -> None:
    reporter = current_reporter()
    experiment = reporter.plan.experiment
    if size := experiment.batch_size:
        if not (loader.batch_size and type(loader.batch_sampler) is BatchSampler):
            raise UsageError("the loader's own batch sampler sets the size")
        torch_internals.set_options(loader, batch_size=size)
        loader.batch_sampler.batch_size = size
    if experiment.copy_but_for is not None:
        copied = inherited.pickled_copy(sources.parts_of(loader), experiment.copy_but_for)
        torch_internals.set_options(loader, **copied.roots)
        reporter.emit(Copied(tuple(copied.changed), tuple(copied.opaque)))


def report_inherited(roots: Mapping[str, Any]) -> None:
    handles, variables = tuple(inherited.handles(roots)), inherited.variables(roots)
    has_hashes, length = inherited.depends_on_hashes(roots), _length_of(roots["dataset"])
    current_reporter().emit(Inherited(handles, variables, has_hashes, length))


# The experiment that reads the same samples several times.
#
# Passes that have one seed must draw the same numbers, also from the dataset's own generators. Then
# only what reading has left behind can make their samples differ.


@changes.experiment(
    "A run that reads its samples again winds the dataset's own generators back.",
    test="test_each_way_to_spoil_a_record_is_named",
)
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
