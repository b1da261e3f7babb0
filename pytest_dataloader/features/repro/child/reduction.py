"""Takes parts away from the trainer's own copy of the user's loader, as a `Case` says.

The trainer's programs call it. `parts_of` tells the controller what it could take away, and `apply`
carries out one trial of its search. That changes the dataset in place, so it must never run in the
test's own process.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.utils.data as data

from pytest_dataloader.child.trainer.loop import ProgramRunner, Stages
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.features.repro.messages import Case, Parts
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.objects.graph import attributes, is_a, is_array, is_tensor, walk
from pytest_dataloader.protocol.progress import Answer

#: What may be taken away besides attributes. `class` is a loader's subclass or wrapper.
_PARTS = ("class", "collate_fn", "worker_init_fn", "before_epoch", "step", "sampler", "drop_last")
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__")
#: The controller may spend a run on each attribute, so it is offered no more than this.
_MOST_DELETABLE = 200


def apply(case: Case, outer: Any, inner: Any) -> tuple[Any, Any]:
    """Returns what the loop iterates, and the `DataLoader` inside it."""
    batched = inner.batch_sampler is not None
    positions = dict(case.rows)
    is_stream = is_a(inner.dataset, data.IterableDataset)
    for path, holder, name in list(_attributes(inner.dataset)):
        if path in case.deleted:
            del vars(holder)[name]
        elif path in case.thinned:
            rows = vars(holder)[name]
            vars(holder)[name] = {index: rows[index] for index in case.indices(batched)}
        elif path in positions:
            vars(holder)[name] = _rows_at(positions[path], vars(holder)[name], is_stream)
    if "class" in case.without:
        plain = data.DataLoader(inner.dataset, **options_of(case, inner))
        return plain, plain
    if case.order is not None:
        option = "batch_sampler" if batched else "sampler"
        torch_internals.set_options(inner, **{option: case.order})
    return outer, inner


def _rows_at(positions: tuple[int, ...], rows: Any, is_stream: bool) -> Any:
    """A stream goes through its rows. Any other dataset looks them up, so they keep their place."""
    if is_stream:
        return type(rows)(rows[position] for position in positions)
    return {position: rows[position] for position in positions}


def options_of(case: Case, loader: Any) -> dict[str, Any]:
    """The arguments of a plain `DataLoader` that loads as the case does."""
    options = _sampling_options(case, loader)
    defaults = (None, data.default_collate, data.default_convert)
    for name in ("collate_fn", "worker_init_fn"):
        if name not in case.without and getattr(loader, name) not in defaults:
            options[name] = getattr(loader, name)
    return options


def _sampling_options(case: Case, loader: Any) -> dict[str, Any]:
    batched = loader.batch_sampler is not None
    if case.order is not None:
        if batched:
            return {"batch_sampler": list(case.order)}
        return {"batch_size": None, "sampler": list(case.order)}
    # torch clears `batch_size` when it is given a batch sampler.
    if batched and loader.batch_size is None:
        return {"batch_sampler": loader.batch_sampler}
    options = {"batch_size": loader.batch_size}
    if loader.drop_last and "drop_last" not in case.without:
        options["drop_last"] = True
    sampler = loader.sampler
    in_order = type(sampler) is data.SequentialSampler or is_a(loader.dataset, data.IterableDataset)
    if in_order or "sampler" in case.without:
        return options
    if type(sampler) is data.RandomSampler and not sampler.replacement:
        options["shuffle"] = True
    else:
        options["sampler"] = sampler
    return options


def _attributes(dataset: Any) -> Iterator[tuple[str, Any, str]]:
    """The path, holder and name of each attribute of the dataset and the datasets inside it."""
    for path, holder in walk({"dataset": dataset}):
        if (holder is dataset or is_a(holder, data.Dataset)) and hasattr(holder, "__dict__"):
            yield from ((f"{path}.{name}", holder, name) for name in vars(holder))


def parts_of(inner: Any) -> Parts:
    whole = Case(
        start=QUICKEST_START, workers=0, prefetch=0, persistent=False, epochs=1, batches=None
    )
    present = [name.replace("shuffle", "sampler") for name in options_of(whole, inner)]
    deletable, lengths, lists = [], {}, []
    for path, holder, name in _attributes(inner.dataset):
        # What reading a sample names stays, so that the script works once the fault is mended.
        if not _is_named_by_reading(holder, name):
            deletable.append(path)
        value = attributes(holder)[name]
        if _has_rows(value):
            lengths[path] = len(value)
        if type(value) in (list, tuple):
            lists.append(path)
    options = [part for part in _PARTS if part in present]
    return Parts(options, deletable[:_MOST_DELETABLE], lengths, lists)


def _is_named_by_reading(dataset: Any, name: str) -> bool:
    for entry_point in _ENTRY_POINTS:
        method = getattr(type(dataset), entry_point, None)
        code = getattr(method, "__code__", None)
        if code and name in code.co_names:
            return True
    return False


def _has_rows(value: Any) -> bool:
    if is_tensor(value) or is_array(value):
        return bool(value.ndim)
    return is_a(value, (list, tuple, dict))


class Surveying(ProgramRunner):
    def run(self, stages: Stages) -> None:
        self._reporter.emit(Answer(parts_of(next(stages)[0].inner)))
