"""Sets a loader up for a cell. Runs in the trainer, which has its own copy of every object."""

from __future__ import annotations

import gc
import itertools
import pickle
import types
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    default_collate,
    default_convert,
)

from pytest_dataloader.child.taps import cuda
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import conditions
from pytest_dataloader.child.trainer.children.foreign_processes import ForeignGroup
from pytest_dataloader.child.trainer.children.worker_processes import WorkerGroup
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.places import Frame, Place
from pytest_dataloader.objects import generators, handlers, records, snapshot
from pytest_dataloader.objects.graph import attributes, is_a, qualified, type_name, walk
from pytest_dataloader.objects.loaders import samplers, sources
from pytest_dataloader.objects.loaders.builders import building_stack, built_at
from pytest_dataloader.objects.loaders.foreign import Proxy
from pytest_dataloader.protocol.programs import Replay, Train
from pytest_dataloader.protocol.progress import Foreign, LoaderInfo

#: Each generator's state is sent to the controller, and a dataset may hold one for each sample.
_MOST_GENERATORS = 100
_PRETENDED_SEED = 0x5EED
#: A `zip` holds a tuple of iterators, which may be generators with frames.
_DEEPEST_HIDING = 4
#: Iterators whose workers are the test process's. Dropping one would shut those down.
_inherited: list[Any] = []


class _GivenOrder:
    """Stands in for a sampler, and yields the requests that it is given."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.order: tuple[Any, ...] = ()

    def __iter__(self) -> Iterator[Any]:
        return map(records.restored, self.order)

    def __len__(self) -> int:
        return len(self.order)

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


@changes.tap(
    "The loader is described. Only torch's own samplers are asked for their length.",
    test="sampler_that_its_length_uses_up",
)
class CellLoader:
    """A `DataLoader` with the options that the cell asks for. Nothing else of it is changed."""

    def __init__(
        self, loader: Any, number: int, default_workers: int = 2, owns_workers: bool = False
    ) -> None:
        """`default_workers` is for a loader that has none of its own."""
        # Weak, since a script's loader may end its persistent workers by going out of scope.
        self._loader = weakref.ref(loader)
        self._plan = current_reporter().plan
        self.group: WorkerGroup | None = None
        self._given_order: _GivenOrder | None = None
        self._first_numbers: dict[str, snapshot.Attribute] = {}
        own_workers = loader.num_workers
        has_processes = not sources.uses_threads(loader)
        if not self._plan.only_watches:
            retire_persistent_workers(loader)
            if has_processes and not owns_workers:
                conditions.vary(loader, self._plan, default_workers)
        workers = loader.num_workers if has_processes else 0
        if workers > own_workers:
            # torch's advice would be about a number that the user did not choose.
            warnings.filterwarnings("ignore", "This DataLoader will create")
        self.info = replace(self._describe(number, workers, own_workers), owns_workers=owns_workers)
        self.describe_state(loader)
        self._add_taps()
        if self._plan.record:
            self._note_generators()

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def roots(self) -> dict[str, Any]:
        loader = self.loader
        return {} if loader is None else sources.parts_of(loader)

    def _describe(self, number: int, workers: int, own_workers: int) -> LoaderInfo:
        loader = self.loader
        is_own_run = isinstance(self._plan.program, Train)
        return LoaderInfo(
            number=number,
            name=type(loader).__name__,
            stream=is_a(loader.dataset, IterableDataset),
            batched=loader.batch_sampler is not None,
            batch_size=loader.batch_size,
            # Asking would call the dataset's `__len__` once more than a watched job does.
            length=None if self._plan.only_watches else sources.length_of(loader),
            workers=workers,
            own_workers=own_workers,
            prefetch=loader.prefetch_factor,
            persistent=loader.persistent_workers,
            pin_memory=bool(loader.pin_memory),
            has_pin_thread=bool(loader.pin_memory and workers) and _sees_a_gpu(),
            classes={} if isinstance(self._plan.program, Replay) else _classes_in(loader),
            has_init=loader.worker_init_fn is not None,
            built_at=built_at(loader),
            built_from=tuple(Frame(*frame) for frame in building_stack(loader)[:-1]),
            custom_collate=loader.collate_fn not in (default_collate, default_convert),
            held=self._plan.settings.held,
            in_order=vars(loader).get("in_order", True),
            feed=samplers.feed_of(loader, loader),
            may_hide_errors=is_own_run and handlers.may_hide_errors({"dataset": loader.dataset}),
        )

    def describe_state(self, outer: Any) -> None:
        """`outer` is what the loop iterates. Only under `resume` is the object itself asked."""
        is_asked = bool(self._plan.settings.resume)
        stateless = sources.stateless_class(outer) if is_asked else None
        passes_calls_on = is_asked and not stateless
        sampler = None if passes_calls_on else sources.sampler_with_state(outer, self.loader)
        self.info = replace(
            self.info,
            has_state=sources.has_state(outer),
            sampler_with_state=sampler,
            stateless=None if sampler else stateless,
        )

    def _add_taps(self) -> None:
        loader, info = self.loader, self.info
        if isinstance(loader, Proxy):
            known = Foreign(loader.workers, can_set_workers=loader.adapter.set_workers is not None)
            self.info = replace(info, name=type(loader.source).__name__, foreign=known)
            self.group = ForeignGroup(loader, info.number, self._note_start)
        elif info.workers:
            self.group = WorkerGroup(loader, info.number)

    def _note_start(self, method: str) -> None:
        if method != self.info.start:
            self.info = replace(self.info, start=method)
            current_reporter().emit(self.info)

    def _note_generators(self) -> None:
        """An extra run first puts them in the state that they had in the cell's own run."""
        stored = generators.stored_in(self.roots)
        for path, state in self._plan.experiment.generators.items():
            if path in stored:
                generators.restore(stored[path], state)
        noted = itertools.islice(stored.items(), _MOST_GENERATORS)
        states = {path: generators.state_of(generator) for path, generator in noted}
        self.info = replace(self.info, generators=states)

    def begin_epoch(self, epoch: int) -> None:
        if self.group:
            start = self.group.begin_epoch(self.loader, epoch)
            self.info = replace(self.info, start=start or self.info.start)

    def note_first_batch(self, epoch: int) -> None:
        """Tells what the sampler, or a script's loop, has changed from one epoch to the next."""
        plan, reporter = self._plan, current_reporter()
        has_epochs = plan.settings.epochs > 1 or reporter.setup.in_script
        is_own_run = isinstance(plan.program, Train) and plan.record
        if epoch > 1 or not (has_epochs and is_own_run and self.info.workers):
            return
        after = snapshot.plain_values(self.roots)
        holders = {id(each.holder): each.holder for each in after.values()}
        first = self._first_numbers.items()
        before = {path: each._replace(holder=holders.get(each.holder)) for path, each in first}
        # Only the holders' ids are kept, since a script may count on its dataset being freed.
        kept = {path: each._replace(holder=id(each.holder)) for path, each in after.items()}
        self._first_numbers = {} if epoch else kept
        if paths := snapshot.changed(before, after):
            changed = snapshot.event(Place(self.info.number, epoch), before, after, paths)
            were = {path: before[path].digest for path in paths}
            values = {path: pickle.dumps(after[path].value) for path in paths}
            reporter.emit(replace(changed, were=were, values=values))

    @property
    def sampler(self) -> Any:
        """The object that draws the indices."""
        batch_sampler = self.loader.batch_sampler
        if batch_sampler is None or type(batch_sampler) is BatchSampler:
            return self.loader.sampler
        return batch_sampler

    def replay(self, order: tuple[Any, ...]) -> None:
        # A persistent iterator keeps the stand-in that it was made with.
        if self._given_order is None:
            self._given_order = _GivenOrder(getattr(self.loader, self._sampler_name))
        self._given_order.order = order
        torch_internals.set_options(self.loader, **{self._sampler_name: self._given_order})

    @property
    def is_replaying(self) -> bool:
        return getattr(self.loader, self._sampler_name) is self._given_order

    def restore_sampler(self) -> None:
        """Undoes `replay`, so that the user's callback finds its own sampler."""
        if self._given_order is not None:
            own = {self._sampler_name: self._given_order.original}
            torch_internals.set_options(self.loader, **own)

    @property
    def _sampler_name(self) -> str:
        return "batch_sampler" if self.info.batched else "sampler"

    def pretend_to_be_worker(self, workers: int) -> None:
        """As a rule the last of this many, since worker 0 often behaves as no worker does."""
        experiment = self._plan.experiment
        own_id = workers - 1 if experiment.pretend_id is None else experiment.pretend_id
        torch_internals.pretend_to_be_worker(
            id=own_id, num_workers=workers, seed=_PRETENDED_SEED, dataset=self.loader.dataset
        )
        if (init := self.roots["worker_init_fn"]) and not experiment.skips_init:
            init(own_id)


def _sees_a_gpu() -> bool:
    return current_reporter().setup.has_gpu or cuda.is_simulated()


def _classes_in(loader: Any) -> dict[str, str]:
    """A library's advice is chosen by these. Base classes count, so a subclass is known too."""
    roots = {
        "dataset": loader.dataset,
        "loader.sampler": loader.sampler,
        "loader.batch_sampler": loader.batch_sampler,
    }
    nearest: dict[type, str] = {}
    for path, value in walk(roots, code=True):
        for kind in type(value).__mro__[:-1]:
            nearest.setdefault(kind, path)
    return {qualified(kind): path for kind, path in nearest.items()}


# Iterators that a loader or its wrapper started before the cell's options were set.
#
# Their workers are not the cell's, so the trainer starts them again. If the test started them, the
# workers are the test process's own, and must be neither read from nor shut down.


def retire(iterator: Any) -> None:
    if not torch_internals.shut_down_own_workers(iterator):
        _inherited.append(iterator)


def retire_persistent_workers(loader: Any) -> None:
    iterator = torch_internals.take_live_iterator(loader)
    had_workers = iterator is not None and loader.persistent_workers
    if had_workers and current_reporter().plan.cell.start != "main":
        current_reporter().caveat(
            "the loader's persistent workers were already running and were started again, so they "
            "saw later changes to the dataset; pass a function that builds the loader"
        )
    retire(iterator)


def _kept_iterators(holder: Any) -> dict[str, Any]:
    """torch keeps `_iterator` itself, and begins it anew for each epoch."""
    own = attributes(holder).items()
    return {n: value for n, value in own if torch_internals.is_iterator(value) and n != "_iterator"}


def is_endless(outer: Any, loader: Any) -> bool:
    """Whether it keeps one iterator for all its epochs, behind a sampler that repeats."""
    is_torchs = type(loader.batch_sampler) in (BatchSampler, type(None))
    repeats = not is_torchs or not type(loader.sampler).__module__.startswith("torch.")
    return repeats and bool(_kept_iterators(loader) or _kept_iterators(outer))


@changes.repair(
    "Workers that the test started are not the cell's, so they are started again.",
    test="test_a_wrapper_that_started_in_the_test",
    blind_spot="A caveat says so for persistent workers, which would have kept older state.",
)
def restart_kept_iterators(outer: Any, loader: Any) -> None:
    """Replaces each iterator that the loader or its wrapper holds as an attribute."""
    for holder in (loader,) if outer is loader else (loader, outer):
        kept = _kept_iterators(holder)
        for name, value in attributes(holder).items():
            if name in kept:
                retire(value)
                again = DataLoader.__iter__(loader) if holder is loader else iter(loader)
                object.__setattr__(holder, name, again)
            else:
                refuse_tests_workers(f"{type_name(holder)}.{name}", value)


def refuse_tests_workers(name: str, value: Any) -> None:
    """An iterator that lies in a generator, a `zip` or their like cannot be replaced."""
    hiding = [value] if _may_hide_an_iterator(value) and type(value) is not tuple else []
    for _ in range(_DEEPEST_HIDING):
        held = gc.get_referents(*hiding)
        if any(map(torch_internals.has_foreign_workers, filter(torch_internals.is_iterator, held))):
            raise UsageError(
                f"{name} is a {type(value).__name__} that reads from workers of the test process: "
                "pass a function that builds the loader"
            )
        hiding = list(filter(_may_hide_an_iterator, held))


def _may_hide_an_iterator(value: Any) -> bool:
    # Before Python 3.11 a generator holds its frame, and the frame holds its values.
    is_builtin = type(value).__module__ in ("builtins", "itertools")
    return is_builtin and (hasattr(value, "__next__") or type(value) in (tuple, types.FrameType))
