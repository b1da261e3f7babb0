"""Calls a source, and finds the loaders in what it gives.

The trainer and the referee call `stages`, and so does the test process under `--pdb`. This runs the
user's code: the source function, and a data module's methods.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader.model.adapter import Adapter
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.graph import is_a, safe_repr, type_name
from pytest_dataloader.objects.loaders import foreign, held, sources
from pytest_dataloader.objects.loaders.sources import Loader
from pytest_dataloader.protocol.job import Job

#: torch refuses these arguments without workers.
_NEEDS_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context")


def stages(job: Job, settings: Settings, started: Sequence[Any] = ()) -> Iterator[list[Loader]]:
    """The loaders that live together. Each stage is built only when it is asked for.

    `started` is filled by the caller with the loaders that the source itself iterates.
    """
    for stage in _stages(job, started):
        yield [_with_held(loader, settings.datasets_own_workers) for loader in stage]


def _with_held(loader: Loader, owns_workers: bool | None) -> Loader:
    """A black box may iterate loaders too, though none can be seen in it beforehand."""
    inner = loader.inner
    if is_a(inner, foreign.Proxy):
        holder = {"loader": inner.source}
    elif inner.num_workers or owns_workers is False:
        return loader
    elif owns_workers or held.owns_workers(inner.dataset):
        holder = {"dataset": inner.dataset}
    else:
        return loader
    return replace(loader, holder=holder, held=held.loaders_in(holder))


def _stages(job: Job, started: Sequence[Any]) -> Iterator[list[Loader]]:
    made = job.source() if sources.is_function(job.source) else job.source
    named: Iterable[list[sources.NamedLoader]]
    if (adapted := sources.adapted(made)) is not None:
        named = map(sources.named_in, adapted)
    elif sources.holds_loaders(made, lambda item: _is_loader(item, is_a(made, dict))):
        named = sources.stages_of(made)
    else:
        yield [_one_loader(made, job, started)]
        return
    seen: list[Any] = []
    for number, parts in enumerate(named):
        stage = []
        for part in parts:
            loader = _named_loader(part, job)
            # A data module often gives one loader for two purposes.
            if not any(loader.inner is each for each in seen):
                seen.append(loader.inner)
                stage.append(replace(loader, stage=number))
        if stage:
            yield stage
    if not seen:
        raise UsageError(f"{type_name(made)} gave no loader")


def _is_loader(value: Any, is_named: bool) -> bool:
    """In a list, an object that can merely be iterated may be a sample."""
    is_known = sources.inner_loaders(value) or foreign.adapter_for(value)
    return bool(is_known) or (is_named and foreign.is_black_box(value))


def _foreign_loader(made: Any, adapter: Adapter | None, job: Job) -> Loader:
    if job.loader_args:
        raise UsageError(
            f"{', '.join(job.loader_args)} can go only with a dataset, and {type_name(made)} is "
            "neither indexed nor an IterableDataset"
        )
    proxy = foreign.Proxy(made, adapter)
    return Loader(proxy.dataset.loader, proxy)


def _named_loader(part: sources.NamedLoader, job: Job) -> Loader:
    if not _is_loader(part.value, is_named=True):
        raise UsageError(
            f"{part.label} is {safe_repr(part.value)} ({type_name(part.value)}), and not a "
            "DataLoader: return only the loaders"
        )
    return replace(_one_loader(part.value, job, ()), label=part.label, steps=part.steps)


def _one_loader(made: Any, job: Job, started: Sequence[Any]) -> Loader:
    if adapter := foreign.adapter_for(made):
        return _foreign_loader(made, adapter, job)
    is_dataset = sources.is_indexed(made) or is_a(made, IterableDataset)
    batches_a_stream = bool(job.loader_args) and is_a(made, IterableDataset)
    inner = {} if batches_a_stream else sources.inner_loaders(made)
    if not (inner or is_dataset) and len(started) == 1 and hasattr(type(made), "__iter__"):
        # The wrapper keeps its loader's iterator, and not the loader.
        inner = {"loader": started[0]}
    if len(inner) == 1:
        return Loader(made, _only_loader(inner, job))
    if inner or (not is_dataset and foreign.is_iterable(made)):
        return _foreign_loader(made, None, job)
    if not is_dataset:
        what = "the source returned" if sources.is_function(job.source) else "the source is"
        raise UsageError(
            f"{what} {safe_repr(made)} ({type_name(made)}); it must be {sources.FORMS}. "
            f"For another kind of object, write a {foreign.HOOK} hook"
        )
    arguments = dict(job.loader_args)
    if any(map(arguments.get, _NEEDS_WORKERS)):
        arguments.setdefault("num_workers", 2)
    loader = DataLoader(made, **arguments)
    sources.mark_as_ours(loader)
    return Loader(loader, loader)


def _only_loader(inner: dict[str, Any], job: Job) -> Any:
    if job.loader_args:
        raise UsageError(
            f"{', '.join(job.loader_args)} can go only with a dataset, and the source is a loader: "
            "give them to its constructor"
        )
    (loader,) = inner.values()
    if sources.uses_threads(loader):
        raise UsageError(
            f"{type_name(loader)} uses threads as workers, and a cell varies processes: "
            "check its dataset, or build it with process workers"
        )
    return loader
