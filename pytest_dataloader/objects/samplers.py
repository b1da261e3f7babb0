"""Reads how a loader picks its samples, without running its sampler. Runs in the trainer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from pytest_dataloader.objects import sources
from pytest_dataloader.objects.graph import attributes, is_a
from pytest_dataloader.protocol.progress import Sampling

#: A sampler whose `__iter__` uses one of these names draws its order.
_SHUFFLES = {"shuffle", "randperm", "permutation", "multinomial"}
#: Samplers wrap one another, but not without end.
_DEEPEST = 6


def sampling_of(source: sources.Loader) -> Sampling:
    loader = source.inner
    chain = dict(_chain(loader))
    shufflers = [(path, type(each).__name__) for path, each in chain.items() if _shuffles(each)]
    if is_a(loader.dataset, data.IterableDataset):
        chain = {"loader.dataset": loader.dataset}
    return Sampling(
        shuffler=shufflers[-1] if shufflers else None,
        takes_epoch=next((path for path, each in chain.items() if _takes_epoch(each)), None),
        reads_all=_reads_all(loader),
        divides=any(map(_divides, chain.values())),
        drop_last=attributes(loader.batch_sampler).get("drop_last") is True,
        is_ours=not sources.built_loader(loader),
        of_data_module=source.steps.startswith("."),
    )


def _chain(loader: Any) -> Iterator[tuple[str, Any]]:
    """The samplers that are really used, from the outermost."""
    batch_sampler = loader.batch_sampler
    if batch_sampler is None or attributes(batch_sampler).get("sampler") is loader.sampler:
        path, sampler = "loader.sampler", loader.sampler
    else:
        path, sampler = "loader.batch_sampler", batch_sampler
    for _ in range(_DEEPEST):
        yield path, sampler
        inner = [item for item in attributes(sampler).items() if _is_sampler(item[1])]
        if not inner:
            return
        name, sampler = inner[0]
        path += f".{name}"


def _is_sampler(value: Any) -> bool:
    return is_a(value, data.Sampler) or (_takes_epoch(value) and not sources.is_indexed(value))


def _takes_epoch(value: Any) -> bool:
    return hasattr(type(value), "set_epoch")


def _shuffles(sampler: Any) -> bool:
    switch = attributes(sampler).get("shuffle")
    if isinstance(switch, bool):
        return switch
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return bool(code and _SHUFFLES.intersection(code.co_names))


def _reads_all(loader: Any) -> bool:
    batch_sampler = loader.batch_sampler
    if batch_sampler is not None and type(batch_sampler) is not data.BatchSampler:
        return False
    sampler = loader.sampler if batch_sampler is None else batch_sampler.sampler
    own = attributes(sampler)
    if type(sampler) is data.DistributedSampler:
        return bool(own["num_replicas"] == 1)
    if own.get("data_source") is not loader.dataset:
        return False
    if type(sampler) is data.RandomSampler:
        return not own["replacement"] and own.get("_num_samples") is None
    return type(sampler) is data.SequentialSampler


def _divides(sampler: Any) -> bool:
    return type(sampler) is data.DistributedSampler and attributes(sampler)["num_replicas"] > 1
