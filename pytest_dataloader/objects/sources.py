"""Tells what kind of thing a source is, and finds the torch `DataLoader` at a wrapper's heart.

None of this calls the source, so the controller may use it as well as the trainer.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from dataclasses import dataclass
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.settings import DECLARED
from pytest_dataloader.objects import several
from pytest_dataloader.objects.graph import is_a, safe_repr, walk
from pytest_dataloader.protocol.job import Job, Script, Target

FORMS = "a dataset, one or several DataLoaders, or a function of no arguments that returns those"
_OURS = "_dataloader_made_for_dataset"
#: These samplers' length is that of a dataset, which torch asks for anyway.
_COUNTABLE = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    tuple,
    range,
)
#: A loader that lies deeper in an object than this is no part of a wrapper around it.
_DEEPEST_WRAPPING = 4


@dataclass(frozen=True)
class Loader:
    """One loader of a source."""

    #: What the training loop iterates, and the `DataLoader` inside it; often the same.
    outer: Any
    inner: Any
    #: Where there are several: its name, what leads to it from the source's value, and its stage.
    label: str | None = None
    steps: str = ""
    stage: int = 0


def is_loader(value: Any) -> bool:
    return is_a(value, DataLoader) and "num_workers" in vars(value)


def is_indexed(value: Any) -> bool:
    indexable = hasattr(type(value), "__getitem__") or hasattr(type(value), "__getitems__")
    return indexable and not is_a(value, (str, bytes, os.PathLike, IterableDataset, DataLoader))


def inner_loaders(value: Any) -> dict[str, Any]:
    """The real loaders in a loader or a wrapper. A map-style dataset's are its own business."""
    if is_a(value, (list, tuple, dict)):
        items = value.values() if is_a(value, dict) else value
        if not is_loader(next(iter(items), None)):
            return {}
    elif not hasattr(type(value), "__iter__") or (
        is_indexed(value) and hasattr(type(value), "__getitems__")
    ):
        return {}
    near = walk({"loader": value}, stop=is_loader)
    loaders = {path: item for path, item in near if is_loader(item)}
    return {path: item for path, item in loaders.items() if path.count(".") <= _DEEPEST_WRAPPING}


def is_function(source: Any) -> bool:
    holds_data = is_indexed(source) or hasattr(type(source), "__iter__")
    is_value = holds_data or several.is_data_module(source)
    return callable(source) and (isinstance(source, type) or not is_value)


def is_built(source: Any) -> bool:
    """Whether its objects were made before the trainer began, and not by the trainer."""
    return not (is_function(source) or isinstance(source, Script | Target))


def dataset_of(source: Any) -> Any:
    """The part of a built source that holds its data."""
    inner = list(inner_loaders(source).values())
    return inner[0].dataset if len(inner) == 1 else source


def check_job(job: Job) -> None:
    """Refuses what can be seen to be wrong before any process starts."""
    known = list(inspect.signature(DataLoader.__init__).parameters)[2:]
    for name in job.loader_args:
        if name in DECLARED:
            raise UsageError(
                f"{name} is a setting, not an argument of DataLoader: "
                f"write @pytest.mark.dataloader({name}=...)"
            )
        if name not in known:
            raise UsageError(f"{name!r} is not an argument of DataLoader; {suggest(name, known)}")
    for name in ("before_epoch", "step", "sample_id", "each_sample"):
        callback = getattr(job, name)
        if not (callback is None or callable(callback) or isinstance(callback, Target)):
            raise UsageError(f"{name} must be a function, not {safe_repr(callback)}")
    if type(job.keep) is not int or job.keep < 0:
        raise UsageError(f"keep must be a number of batches, such as 2, not {safe_repr(job.keep)}")
    if isinstance(job.source, Script):
        _check_script(job.source)
    elif is_function(job.source):
        try:
            inspect.signature(job.source).bind()
        except TypeError as error:
            raise UsageError(f"the source must be {FORMS}, but it is {error}") from None
        except ValueError:  # It is a builtin with no signature.
            pass


def _check_script(script: Script) -> None:
    if script.is_module and not all(map(str.isidentifier, script.path.split("."))):
        raise UsageError(f"{script.path!r} is not a module's name, such as package.train")
    if not (script.is_module or os.path.isfile(script.path)):
        raise UsageError(f"there is no script at {script.path!r}")


def length_of(loader: Any) -> int | None:
    """The plain loop never asks for it, so no `__len__` of the user's own may be run for it."""
    batch_sampler, sampler = loader.batch_sampler, loader.sampler
    if type(batch_sampler) is data.BatchSampler:
        sampler = batch_sampler.sampler
    elif batch_sampler is not None:
        sampler = batch_sampler
    if type(sampler) in _COUNTABLE:
        with contextlib.suppress(Exception):
            return len(sampler if batch_sampler is None else batch_sampler)
    return None


def asks_for_length(loader: Any) -> bool:
    """Whether torch itself calls the dataset's `__len__` before it starts any worker."""
    batch_sampler = loader.batch_sampler
    if batch_sampler is not None and type(batch_sampler) is not data.BatchSampler:
        return False
    sampler = loader.sampler if batch_sampler is None else batch_sampler.sampler
    return type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def stateless_class(loader: Any) -> str | None:
    """Its class's name, unless it can save and load a state. A wrapper may pass the calls on."""
    with contextlib.suppress(Exception):
        if callable(loader.state_dict) and callable(loader.load_state_dict):
            return None
    return type(loader).__name__


def mark_as_ours(loader: Any) -> None:
    vars(loader)[_OURS] = True


def built_loader(loader: Any) -> bool:
    """Whether the source gave this loader, and not just its dataset."""
    return _OURS not in vars(loader)


def uses_threads(loader: Any) -> bool:
    process = getattr(loader.multiprocessing_context, "Process", None)
    threaded = isinstance(process, type) and issubclass(process, threading.Thread)
    return threaded or getattr(loader, "worker_method", None) == "thread"
