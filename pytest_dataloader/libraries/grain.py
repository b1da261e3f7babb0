"""grain: its `DataLoader`, and an `IterDataset` with `mp_prefetch`. Its workers are all spawned."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

from pytest_dataloader.model.adapter import Adapter
from pytest_dataloader.objects.graph import is_a, walk

_PACKAGE = "grain._src.python"


def pytest_dataloader_loader_classes() -> list[str]:
    return [f"{_PACKAGE}.data_loader:DataLoader", f"{_PACKAGE}.dataset.dataset:IterDataset"]


def pytest_dataloader_adapt(source: Any) -> Adapter | None:
    loading = sys.modules.get(f"{_PACKAGE}.data_loader")
    if loading and isinstance(source, loading.DataLoader):
        return Adapter(
            workers=source.multiprocessing_options.num_workers,
            set_workers=functools.partial(_set_loaders_workers, source),
            dataset=source._data_source,
        )
    datasets = sys.modules.get(f"{_PACKAGE}.dataset.dataset")
    if not (datasets and isinstance(source, datasets.IterDataset)):
        return None
    parts = [part for _, part in walk({"loader": source})]
    maps = [part for part in parts if is_a(part, datasets.MapDataset)]
    # A dataset that repeats for ever has the greatest length that there is.
    dataset = next((each for each in maps if len(each) < sys.maxsize), None)
    shards = [part for part in parts if type(part).__name__ == "ProcessPrefetchIterDataset"]
    if not shards:
        return Adapter(set_workers=lambda workers: None, dataset=dataset)
    holders = (
        part for part in parts if is_a(part, datasets.IterDataset) and len(part.parents) == 1
    )
    holder = next(
        (part for part in holders if shards[0] in vars(part.parents[0]).get("_datasets", ())), None
    )
    set_workers = functools.partial(_prefetch_anew, holder, shards[0]) if holder else None
    return Adapter(workers=len(shards), set_workers=set_workers, dataset=dataset)


def _set_loaders_workers(loader: Any, workers: int) -> None:
    options = dataclasses.replace(loader.multiprocessing_options, num_workers=workers)
    loader._multiprocessing_options = options
    for cached in ("_local_num_workers", "_global_num_workers"):
        vars(loader).pop(cached, None)
    loader._dataset = loader._create_dataset()


def _prefetch_anew(holder: Any, shard: Any, workers: int) -> None:
    """`mp_prefetch` has made a shard for each worker, so it is called again on their data."""
    given, options = shard.parents[0].parents[0], {}
    if type(given).__name__ == "_LazyWorkerSliceIterDataset":
        given, options = given.parents[0], {"sequential_slice": given._sequential_slice}
    # grain's own function comes first, and then the user's, with the worker's number bound to it.
    for init in shard._worker_init_fn.args[0][1:]:
        options["worker_init_fn"] = init.func
    kind = sys.modules[f"{_PACKAGE}.options"].MultiprocessingOptions
    holder._parents = (given.mp_prefetch(kind(workers, shard._buffer_size), **options),)
