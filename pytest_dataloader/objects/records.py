"""Follows an index through torch's `Subset` and `ConcatDataset` to the record that it stands for.

It is called before each read, in whichever process loads, so it runs none of the user's code. A
subclass that reads in its own way is not followed, since its index may mean anything.
"""

from __future__ import annotations

import bisect
import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from pytest_dataloader.objects.graph import is_array, is_tensor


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
