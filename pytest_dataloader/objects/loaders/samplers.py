"""Reads how a loader picks its samples, without running its sampler. Runs in the trainer."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any, Literal

from torch.utils import data

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.graph import attributes, is_a, walk
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.objects.loaders.foreign import Proxy
from pytest_dataloader.protocol.progress import Feed, Sampling

#: A sampler whose `__iter__` uses one of these names draws its order.
_SHUFFLES = {"shuffle", "randperm", "permutation", "multinomial"}
#: Samplers wrap one another, but not without end.
_DEEPEST = 6
#: These give as many indices as their length says, in every epoch.
_SOUND_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


def sampling_of(source: sources.Loader) -> Sampling:
    loader = source.inner
    chain = dict(_chain(loader))
    shufflers = [(path, type(each).__name__) for path, each in chain.items() if _shuffles(each)]
    if is_a(loader.dataset, data.IterableDataset):
        chain = {"loader.dataset": loader.dataset}
    return Sampling(
        shuffler=shufflers[-1] if shufflers else None,
        takes_epoch=next((path for path, each in chain.items() if _takes_epoch(each)), None),
        reads_all=reads_all(loader),
        divides=any(map(_divides, chain.values())),
        drop_last=attributes(loader.batch_sampler).get("drop_last") is True,
        is_ours=not sources.built_loader(loader),
        of_data_module="_dataloader()" in source.steps,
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


def epoch_takers(loader: Any) -> dict[str, Any]:
    """The parts of a loader that have `set_epoch`. The inner ones come first."""
    objects = walk({"loader": loader}, stop=torch_internals.is_iterator)
    return dict(reversed([(path, value) for path, value in objects if _takes_epoch(value)]))


def set_every_epoch(loader: Any, epoch: int) -> None:
    """Stands in for `before_epoch`. An outer part may pass on its own epoch, so it is last."""
    for part in epoch_takers(loader).values():
        part.set_epoch(epoch)


def _shuffles(sampler: Any) -> bool:
    switch = attributes(sampler).get("shuffle")
    if isinstance(switch, bool):
        return switch
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return bool(code and _SHUFFLES.intersection(code.co_names))


def reads_all(loader: Any) -> bool:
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


# Tells which of a loader's parts decides how many batches come. It runs none of their code.


def _definer(value: Any, method: str) -> type | None:
    return next((kind for kind in type(value).__mro__ if method in vars(kind)), None)


def _place_of(value: Any, method: str) -> Frame | None:
    definer = _definer(value, method)
    function = vars(definer)[method] if definer else None
    # A decorator, or the hook around a script's loaders, stands before the user's function.
    while is_a(function, types.FunctionType) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    if not is_a(function, types.FunctionType):
        return None
    code = function.__code__  # type: ignore[union-attr]
    return Frame(code.co_filename, code.co_firstlineno, method, code.co_firstlineno)


def _is_users(value: Any, method: str) -> bool:
    place = _place_of(value, method)
    return place is not None and origin_of(place.file) == "user"


def _feed(
    role: Literal["sampler", "batch sampler", "dataset", "loader"],
    value: Any,
    is_countable: bool = False,
) -> Feed:
    definer = _definer(value, "__len__")
    length_class = definer.__name__ if definer else None
    name = type(value).__name__
    return Feed(role, name, length_class, _place_of(value, "__len__"), is_countable)


def _inner_feed(loader: Any, is_countable: bool) -> Feed | None:
    if is_a(loader.dataset, data.IterableDataset):
        return _feed("dataset", loader.dataset)
    sampler, batch_sampler = loader.sampler, loader.batch_sampler
    if type(batch_sampler) is data.BatchSampler:
        sampler, batch_sampler = batch_sampler.sampler, None
    if batch_sampler is None:
        feed = _feed("sampler", sampler, is_countable)
    else:
        feed, sampler = _feed("batch sampler", batch_sampler, is_countable), batch_sampler
    return None if type(sampler) in _SOUND_SAMPLERS else feed


def feed_of(outer: Any, inner: Any) -> Feed | None:
    """`outer` is what the loop iterates, and `inner` is the `DataLoader` in it."""
    if is_a(inner, Proxy):
        return _feed("loader", outer)
    definers = {_definer(outer, method) for method in ("__iter__", "__len__")}
    feed = _inner_feed(inner, is_countable=definers == {data.DataLoader})
    if _is_users(outer, "__len__") or (feed is None and _is_users(outer, "__iter__")):
        return _feed("loader", outer)
    return feed
