"""Takes parts away from the trainer's own copy of the user's loader, as a `Case` says."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.utils.data as data

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.graph import attributes, is_a, is_array, is_tensor, walk
from pytest_dataloader.protocol.case import Case, Parts

#: What may be taken away besides attributes. `class` is a loader's subclass or wrapper.
PARTS = ("class", "collate_fn", "worker_init_fn", "before_epoch", "step", "sampler", "drop_last")
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__")


def apply(case: Case, outer: Any, inner: Any) -> tuple[Any, Any]:
    """Returns what the loop iterates, and the `DataLoader` inside it."""
    batched = inner.batch_sampler is not None
    for path, holder, name in list(_attributes(inner.dataset)):
        if path in case.deleted:
            del vars(holder)[name]
        elif path in case.thinned:
            rows = vars(holder)[name]
            vars(holder)[name] = {index: rows[index] for index in case.indices(batched)}
    if "class" in case.without:
        plain = data.DataLoader(inner.dataset, **options_of(case, inner))
        return plain, plain
    if case.order is not None:
        torch_internals.set_options(
            inner, **{"batch_sampler" if batched else "sampler": case.order}
        )
    return outer, inner


def options_of(case: Case, loader: Any) -> dict[str, Any]:
    """The arguments of a plain `DataLoader` that loads as the case does."""
    batches, sampler = loader.batch_sampler, loader.sampler
    options: dict[str, Any] = {}
    if case.order is not None and batches is not None:
        options["batch_sampler"] = list(case.order)
    elif case.order is not None:
        options |= {"batch_size": None, "sampler": list(case.order)}
    elif batches is not None and loader.batch_size is None:
        options["batch_sampler"] = batches
    else:
        options["batch_size"] = loader.batch_size
        if loader.drop_last and "drop_last" not in case.without:
            options["drop_last"] = True
        in_order = type(sampler) is data.SequentialSampler or is_a(
            loader.dataset, data.IterableDataset
        )
        if not in_order and "sampler" not in case.without:
            shuffles = type(sampler) is data.RandomSampler and not sampler.replacement
            options |= {"shuffle": True} if shuffles else {"sampler": sampler}
    for name in ("collate_fn", "worker_init_fn"):
        usual = (None, data.default_collate, data.default_convert)
        if name not in case.without and getattr(loader, name) not in usual:
            options[name] = getattr(loader, name)
    return options


def _attributes(dataset: Any) -> Iterator[tuple[str, Any, str]]:
    """Of the dataset, and of the datasets inside it."""
    for path, holder in walk({"dataset": dataset}):
        if (holder is dataset or is_a(holder, data.Dataset)) and hasattr(holder, "__dict__"):
            yield from ((f"{path}.{name}", holder, name) for name in vars(holder))


def parts_of(inner: Any) -> Parts:
    present = options_of(Case("fork", 0, 0, False, 1, None), inner)
    parts = [name.replace("shuffle", "sampler") for name in present]
    deletable, long = [], {}
    for path, holder, name in _attributes(inner.dataset):
        # What reading a sample names stays, so that the script works once the fault is mended.
        methods: list[Any] = [getattr(type(holder), each, None) for each in _ENTRY_POINTS]
        if not any(name in m.__code__.co_names for m in methods if hasattr(m, "__code__")):
            deletable.append(path)
        value = attributes(holder)[name]
        if is_a(value, (list, tuple, dict)) or (
            (is_tensor(value) or is_array(value)) and value.ndim
        ):
            long[path] = len(value)
    return Parts([part for part in PARTS if part in parts], deletable[:200], long)
