"""torchdata.nodes: a pipeline whose workers are the threads or processes of its mappers."""

from __future__ import annotations

import functools
import multiprocessing
import sys
from typing import Any

from pytest_dataloader.model.adapter import Adapter
from pytest_dataloader.objects.graph import attributes, is_a, walk


def pytest_dataloader_loader_classes() -> list[str]:
    return ["torchdata.nodes.loader:Loader"]


def pytest_dataloader_adapt(source: Any) -> Adapter | None:
    nodes = sys.modules.get("torchdata.nodes")
    if not (nodes and isinstance(source, nodes.Loader | nodes.BaseNode)):
        return None
    parts = [part for _, part in walk({"loader": source})]
    # A mapper keeps its options twice, since it hands them on to a node inside it.
    mappers = [
        part for part in parts if is_a(part, nodes.BaseNode) and attributes(part).get("num_workers")
    ]
    datasets = {id(each): each for each in map(_dataset_of, parts) if each is not None}
    return Adapter(
        workers=max((mapper.num_workers for mapper in mappers), default=0),
        set_workers=functools.partial(_set_workers, mappers),
        set_start=functools.partial(_set_start, mappers),
        dataset=next(iter(datasets.values())) if len(datasets) == 1 else None,
        # A node is an iterator, which a loader resets for each epoch.
        iterable=source if isinstance(source, nodes.Loader) else nodes.Loader(source),
    )


def _set_workers(mappers: list[Any], workers: int) -> None:
    for mapper in mappers:
        mapper.num_workers = workers
        if mapper.max_concurrent:
            mapper.max_concurrent = min(mapper.max_concurrent, workers) or None


def _set_start(mappers: list[Any], start: str) -> None:
    for mapper in mappers:
        if mapper.method == "process":
            mapper.multiprocessing_context = start
            mapper._mp_context = multiprocessing.get_context(start)


def _dataset_of(node: Any) -> Any:
    """The dataset that a mapper reads with `dataset.__getitem__`, if it does."""
    function = attributes(node).get("map_fn")
    is_read = getattr(function, "__name__", None) == "__getitem__"
    dataset = getattr(function, "__self__", None) if is_read else None
    return dataset if hasattr(type(dataset), "__len__") else None
