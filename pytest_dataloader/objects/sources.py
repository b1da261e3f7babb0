"""Turns a source into a loader, and finds the torch `DataLoader` at its heart."""

from __future__ import annotations

import importlib
import inspect
import os
import threading
import traceback
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.settings import DECLARED
from pytest_dataloader.objects import several
from pytest_dataloader.objects.graph import is_a, safe_repr, type_name, walk
from pytest_dataloader.protocol.job import Job, Script, Target

_FORMS = "a dataset, one or several DataLoaders, or a function of no arguments that returns those"
_OURS = "_dataloader_made_for_dataset"
_NEEDS_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context")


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


def stages(loaders: list[Loader]) -> list[list[Loader]]:
    """The loaders that live together, in the order that they are run."""
    numbers = sorted({each.stage for each in loaders})
    return [[each for each in loaders if each.stage == number] for number in numbers]


def is_loader(value: Any) -> bool:
    return is_a(value, DataLoader) and "num_workers" in vars(value)


def _is_indexed(value: Any) -> bool:
    indexable = hasattr(type(value), "__getitem__") or hasattr(type(value), "__getitems__")
    return indexable and not is_a(value, (str, bytes, os.PathLike, IterableDataset, DataLoader))


def inner_loaders(value: Any) -> dict[str, Any]:
    """The real loaders in a loader or a wrapper. A map-style dataset's are its own business."""
    if is_a(value, (list, tuple, dict)):
        items = value.values() if is_a(value, dict) else value
        if not is_loader(next(iter(items), None)):
            return {}
    elif not hasattr(type(value), "__iter__") or (
        _is_indexed(value) and hasattr(type(value), "__getitems__")
    ):
        return {}
    near = walk({"loader": value}, stop=is_loader)
    return {path: item for path, item in near if is_loader(item) and path.count(".") <= 4}


def is_function(source: Any) -> bool:
    data = _is_indexed(source) or hasattr(type(source), "__iter__")
    is_value = data or several.is_data_module(source)
    return callable(source) and (isinstance(source, type) or not is_value)


def is_built(source: Any) -> bool:
    """Whether its objects were made before the trainer began, and not by the trainer."""
    return not (is_function(source) or isinstance(source, Script | Target))


def dataset_of(source: Any) -> Any:
    """The part of a built source that holds its data."""
    inner = list(inner_loaders(source).values())
    return inner[0].dataset if len(inner) == 1 else source


def resolved(job: Job) -> Job:
    """Imports a command's target. Runs in the trainer."""
    if not isinstance(job.source, Target):
        return job
    name = job.source.module
    try:
        found: Any = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if origin_of(each.filename) == "user"]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise UsageError(
            f"importing {name} raised {type(error).__name__}{where}: {error}"
        ) from None
    for step in job.source.attribute.split("."):
        if not hasattr(found, step):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise UsageError(f"{name} has no {step!r}; {suggest(step, public[:30])}")
        found = getattr(found, step)
    job = replace(job, source=found)
    check_job(job)
    return job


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
    for name, callback in (("before_epoch", job.before_epoch), ("step", job.step)):
        if callback is not None and not callable(callback):
            raise UsageError(f"{name} must be a function, not {safe_repr(callback)}")
    if type(job.keep) is not int or job.keep < 0:
        raise UsageError(f"keep must be a number of batches, such as 2, not {safe_repr(job.keep)}")
    if isinstance(job.source, Script):
        if not os.path.isfile(job.source.path):
            raise UsageError(f"there is no script at {job.source.path!r}")
    elif is_function(job.source):
        try:
            inspect.signature(job.source).bind()
        except TypeError as error:
            raise UsageError(f"the source must be {_FORMS}, but it is {error}") from None
        except ValueError:  # a builtin with no signature
            pass


def build(job: Job) -> list[Loader]:
    made = job.source() if is_function(job.source) else job.source
    is_module = several.is_data_module(made)
    if not (is_module or several.holds_loaders(made, lambda each: bool(inner_loaders(each)))):
        return [_one_loader(made, job)]
    loaders: list[Loader] = []
    for part in several.parts_of(made):
        if not inner_loaders(part.value):
            raise UsageError(
                f"{part.label} is {safe_repr(part.value)} ({type_name(part.value)}), and not a "
                "DataLoader: return only the loaders"
            )
        one = _one_loader(part.value, job)
        # A data module often gives one loader for two purposes.
        if not any(one.inner is each.inner for each in loaders):
            stage = several.stage_of(part.label)
            loaders.append(replace(one, label=part.label, steps=part.steps, stage=stage))
    if not loaders:
        raise UsageError(f"{type_name(made)} gave no loader")
    return loaders


def _one_loader(made: Any, job: Job) -> Loader:
    batches_a_stream = bool(job.loader_args) and is_a(made, IterableDataset)
    inner = {} if batches_a_stream else inner_loaders(made)
    if len(inner) > 1:
        raise UsageError(
            f"{type_name(made)} holds {len(inner)} loaders ({', '.join(list(inner)[:4])}), which "
            "cannot be varied as one: check each of them"
        )
    if inner and job.loader_args:
        raise UsageError(
            f"{', '.join(job.loader_args)} can go only with a dataset, and the source is a loader: "
            "give them to its constructor"
        )
    if inner:
        (loader,) = inner.values()
        _refuse_threads(loader)
        return Loader(made, loader)
    if not (_is_indexed(made) or is_a(made, IterableDataset)):
        what = "the source returned" if is_function(job.source) else "the source is"
        raise UsageError(f"{what} {safe_repr(made)} ({type_name(made)}); it must be {_FORMS}")
    arguments = dict(job.loader_args)
    assumed = "num_workers" not in arguments and any(map(arguments.get, _NEEDS_WORKERS))
    loader = DataLoader(made, **arguments, **({"num_workers": 2} if assumed else {}))
    vars(loader)[_OURS] = True
    return Loader(loader, loader)


def built_loader(loader: Any) -> bool:
    """Whether the source gave this loader, and not just its dataset."""
    return _OURS not in vars(loader)


def uses_threads(loader: Any) -> bool:
    process = getattr(loader.multiprocessing_context, "Process", None)
    threaded = isinstance(process, type) and issubclass(process, threading.Thread)
    return threaded or getattr(loader, "worker_method", None) == "thread"


def _refuse_threads(loader: Any) -> None:
    if uses_threads(loader):
        raise UsageError(
            f"{type_name(loader)} uses threads as workers, and a cell varies processes: "
            "check its dataset, or build it with process workers"
        )
