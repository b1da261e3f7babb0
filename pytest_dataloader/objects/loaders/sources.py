"""Tells what kind of thing a source is, and finds the torch `DataLoader` at a wrapper's heart.

None of this calls the source, so the controller may use it as well as the trainer.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader.model.adapter import Adapter
from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.settings import DECLARED
from pytest_dataloader.objects.graph import is_a, safe_repr, walk
from pytest_dataloader.objects.loaders import foreign, held
from pytest_dataloader.objects.loaders.held import is_loader as is_loader
from pytest_dataloader.protocol.job import Job, Script, Target

FORMS = "a dataset, one or several loaders, or a function of no arguments that returns those"
LOADER_ARGUMENTS = list(inspect.signature(DataLoader.__init__).parameters)[2:]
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
_SAMPLERS = ("batch_sampler", "batch_sampler.sampler", "sampler")
_DEEPEST = 4
#: A whole word of a loader's name, with an ending as in `valset`, `testloader` or `val2017`.
_ENDING = r"(s|set|data|loader|dataloader|dl)?\d*"
_PURPOSES = {
    "train": re.compile(rf"train(ing)?{_ENDING}"),
    "validate": re.compile(rf"(val|valid|validate|validation|eval|evaluate|evaluation){_ENDING}"),
    "test": re.compile(rf"test(ing)?{_ENDING}"),
    "predict": re.compile(rf"predict(ion)?{_ENDING}"),
}
#: Only as a name's first word: `dev0` is a device, and `std_dev` a deviation.
_DEVELOPMENT_SET = re.compile(r"dev(set|loader)?")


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
    #: If it is a host: the part of it that iterates other loaders, and those seen in that.
    holder: Mapping[str, Any] = field(default_factory=dict)
    held: Mapping[str, Any] = field(default_factory=dict)
    #: If it is held: what the training loop iterates.
    host: Any = None

    @property
    def in_loop(self) -> Any:
        """What `before_epoch` is given."""
        return self.outer if self.host is None else self.host


def is_indexed(value: Any) -> bool:
    indexable = hasattr(type(value), "__getitem__") or hasattr(type(value), "__getitems__")
    return indexable and not is_a(value, (str, bytes, os.PathLike, IterableDataset, DataLoader))


def parts_of(loader: Any) -> dict[str, Any]:
    """The user's objects that a worker gets, by the names that findings give them."""
    parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    return {"loader": loader.source, **parts} if is_a(loader, foreign.Proxy) else parts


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
    return {path: item for path, item in loaders.items() if path.count(".") <= held.DEEPEST}


def is_function(source: Any) -> bool:
    if not callable(source):
        return False
    if isinstance(source, type) or inspect.isroutine(source):
        return True
    if is_indexed(source) or hasattr(type(source), "__iter__"):
        return False
    return foreign.ask_plugins(source) is None


def is_built(source: Any) -> bool:
    """Whether its objects were made before the trainer began, and not by the trainer."""
    return not (is_function(source) or isinstance(source, Script | Target))


def dataset_of(source: Any) -> Any:
    """The part of a built source that holds its data."""
    inner = list(inner_loaders(source).values())
    return inner[0].dataset if len(inner) == 1 else source


def check_job(job: Job) -> None:
    """Refuses what can be seen to be wrong before any process starts."""
    for name in job.loader_args:
        if name in DECLARED:
            raise UsageError(
                f"{name} is a setting, not an argument of DataLoader: "
                f"write @pytest.mark.dataloader({name}=...)"
            )
        if name not in LOADER_ARGUMENTS:
            hint = suggest(name, LOADER_ARGUMENTS)
            raise UsageError(f"{name!r} is not an argument of DataLoader; {hint}")
    for name in ("before_epoch", "step", "sample_id", "each_sample"):
        callback = getattr(job, name)
        if not (callback is None or callable(callback) or isinstance(callback, Target)):
            raise UsageError(f"{name} must be a function, not {safe_repr(callback)}")
    if type(job.keep) is not int or job.keep < 0:
        raise UsageError(f"keep must be a number of batches, such as 2, not {safe_repr(job.keep)}")
    if is_function(job.source):
        try:
            inspect.signature(job.source).bind()
        except TypeError as error:
            raise UsageError(f"the source must be {FORMS}, but it is {error}") from None
        except ValueError:  # It is a builtin with no signature.
            pass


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


def has_state(loader: Any) -> bool:
    """Asks only its class, so that none of the user's code runs."""
    return all(hasattr(type(loader), name) for name in ("state_dict", "load_state_dict"))


def sampler_with_state(outer: Any, inner: Any) -> str | None:
    """Its path in the loader, if what the loop iterates has no state of its own."""
    for path in () if has_state(outer) else _SAMPLERS:
        with contextlib.suppress(AttributeError):
            if has_state(functools.reduce(object.__getattribute__, path.split("."), inner)):
                return path
    return None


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


# Takes apart a source that gives several loaders.


class NamedLoader(NamedTuple):
    label: str
    #: What leads to it from the source's value, such as `['val']`.
    steps: str
    value: Any


def purpose_of(label: str) -> str:
    """What a loader's name says that it is for. One that says nothing, as `values` does, trains."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)
    words = re.findall(r"[^\W_]+", spaced.lower())
    for purpose, pattern in _PURPOSES.items():
        if any(map(pattern.fullmatch, words)):
            return purpose
    return "validate" if words and _DEVELOPMENT_SET.fullmatch(words[0]) else "train"


def _stage_of(label: str) -> int:
    """Testing and predicting come after training. Any other loader may live beside the rest."""
    return {"test": 1, "predict": 2}.get(purpose_of(label), 0)


def adapted(value: Any) -> Iterable[Mapping[str, Any]] | None:
    """Its stages of loaders, if it is of a kind that a plugin knows, such as a data module."""
    stages: Iterable[Mapping[str, Any]] | Adapter | None = foreign.ask_plugins(value)
    if isinstance(stages, Adapter):
        return None
    return [stages] if isinstance(stages, Mapping) else stages


def holds_loaders(value: Any, counts: Callable[[Any], bool]) -> bool:
    """A list may also be a dataset, so its first item decides."""
    for _ in range(_DEEPEST):
        if not is_a(value, (list, tuple, dict)):
            break
        kind: Any = list if is_a(value, list) else tuple
        value = next(iter(dict.values(value)) if is_a(value, dict) else kind.__iter__(value), None)
        if counts(value):
            return True
    return False


def stages_of(container: Any) -> Iterator[list[NamedLoader]]:
    """The loaders of a dict, a list or a tuple, in the stages that their names tell."""
    parts = list(_items(NamedLoader("", "", container)))
    for stage in sorted({_stage_of(part.label) for part in parts}):
        yield [part for part in parts if _stage_of(part.label) == stage]


def named_in(stage: Mapping[str, Any]) -> list[NamedLoader]:
    """The loaders of one stage that a plugin gave. `val_dataloader()` is called `val`."""
    wholes = (
        NamedLoader(
            expression.removesuffix("()").removesuffix("_dataloader"), f".{expression}", value
        )
        for expression, value in stage.items()
    )
    return [part for whole in wholes for part in _items(whole)]


def _items(whole: NamedLoader) -> Iterator[NamedLoader]:
    if not is_a(whole.value, (list, tuple, dict)):
        if whole.value is not None:
            yield whole
        return
    named = is_a(whole.value, dict)
    for key, item in whole.value.items() if named else enumerate(whole.value):
        label = str(key) if named and not whole.label else f"{whole.label or 'loaders'}[{key!r}]"
        yield from _items(NamedLoader(label, f"{whole.steps}[{key!r}]", item))
