"""A sampler's indices: the record that each stands for, its form as plain data, and how it is read.

An index is followed through torch's `Subset` and `ConcatDataset` before each read, in whichever
process loads, so that runs none of the user's code. A subclass that reads in its own way is not
followed, since its index may mean anything.
"""

from __future__ import annotations

import bisect
import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from pytest_dataloader.objects.graph import is_a, is_array, is_tensor, safe_repr

#: No real index is nested deeper. This also stops at a list that holds itself.
_DEEPEST = 4


def _reads_as(dataset: Any, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def is_view(dataset: Any) -> bool:
    return _reads_as(dataset, Subset) or _reads_as(dataset, ConcatDataset)


def record_of(dataset: Any, index: Any) -> str | None:
    """An expression such as `dataset.datasets[1][12]`. None if the index leads nowhere else."""
    path, index = innermost(dataset, index)
    return None if path == "dataset" else f"{path}[{index}]"


def innermost(dataset: Any, index: Any) -> tuple[str, Any]:
    """The expression of the dataset that holds the record, and the record's index there."""
    path = "dataset"
    try:
        position = operator.index(index)
        while is_view(dataset):
            step, dataset, position = _one_step(dataset, position)
            path += step
    except (TypeError, LookupError):
        return "dataset", index
    return path, position


def _one_step(view: Any, index: int) -> tuple[str, Any, int]:
    own = vars(view)
    if _reads_as(view, Subset):
        indices = own["indices"]
        if not (type(indices) in (list, tuple, range) or is_array(indices) or is_tensor(indices)):
            raise TypeError("reading these indices would run their own code")
        return ".dataset", own["dataset"], operator.index(indices[index])
    ends = own["cumulative_sizes"]
    if index < 0:
        index += ends[-1]
    part = bisect.bisect_right(ends, index)
    begin = ends[part - 1] if part else 0
    return f".datasets[{part}]", own["datasets"][part], index - begin


# An index goes to the controller, which may send it back for a replay, so it must hold none of
# the user's classes.


def plain(index: Any, depth: int = 0) -> Any:
    """The index in builtin types. Raises TypeError if it has no such form."""
    if type(index) in (int, str, float, bool):
        return index
    if is_tensor(index) or is_array(index):
        return index.tolist()
    if type(index) in (list, tuple) and depth < _DEEPEST:
        return type(index)(plain(item, depth + 1) for item in index)
    if is_a(index, str):
        return str(index)
    return operator.index(index)


def plain_request(request: Any, batched: bool) -> tuple[Any, tuple[Any, ...]]:
    """A sampler's request in builtin types, or None; and its indices, for showing."""
    try:
        copy = plain(request)
        return copy, tuple(copy) if batched else (copy,)
    except TypeError:
        is_batch = batched and is_a(request, (list, tuple, range))
        items = list(request) if is_batch else [request]
        if all(type(item) is int for item in items):
            return items, tuple(items)
        return None, tuple(safe_repr(item) for item in items)


def read_samples(dataset: Any, request: Any, batched: bool) -> Any:
    """What torch's fetcher would give to `collate_fn`, or a list of the one unbatched sample."""
    if not batched:
        return [dataset[request]]
    if read_together := getattr(dataset, "__getitems__", None):
        return read_together(request)
    return [dataset[index] for index in request]


def read_sample(dataset: Any, index: Any, batched: bool = True) -> Any:
    """Reads one sample as torch would read it. `__getitems__` may give a batch in any form."""
    samples = read_samples(dataset, [index] if batched else index, batched)
    return samples[0] if type(samples) is list and len(samples) == 1 else samples
