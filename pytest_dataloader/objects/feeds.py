"""Tells which of a loader's parts decides how many batches come. It runs none of their code."""

from __future__ import annotations

import types
from typing import Any, Literal

from torch.utils import data

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.protocol.progress import Feed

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
    definers = {_definer(outer, method) for method in ("__iter__", "__len__")}
    feed = _inner_feed(inner, is_countable=definers == {data.DataLoader})
    if _is_users(outer, "__len__") or (feed is None and _is_users(outer, "__iter__")):
        return _feed("loader", outer)
    return feed
