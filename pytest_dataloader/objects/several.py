"""Takes apart a source that gives several loaders: a dict, a list, a tuple or a data module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pytest_dataloader.objects.graph import is_a

#: A data module's methods, by the stage of Lightning's that calls them.
_METHODS = {
    "fit": ("train_dataloader", "val_dataloader"),
    "test": ("test_dataloader",),
    "predict": ("predict_dataloader",),
}
_LIGHTNING = ("lightning", "pytorch_lightning")
_DEEPEST = 4


class Part(NamedTuple):
    label: str
    #: What leads to it from the source's value, such as `['val']`.
    steps: str
    value: Any


def _stage_of(label: str) -> int:
    """Testing and predicting come after training. Any other loader may live beside the rest."""
    later = [label.lower().startswith(word) for word in ("test", "predict")]
    return 1 + later.index(True) if any(later) else 0


def _defines(value: Any, method: str) -> bool:
    """Lightning's base classes have every method, and raise in those that are not overridden."""
    function = getattr(type(value), method, None)
    return callable(function) and str(function.__module__).partition(".")[0] not in _LIGHTNING


def is_data_module(value: Any) -> bool:
    return any(_defines(value, method) for methods in _METHODS.values() for method in methods)


def holds_loaders(value: Any, is_loader: Callable[[Any], bool]) -> bool:
    """A list may also be a dataset, so its first item decides."""
    for _ in range(_DEEPEST):
        if not is_a(value, (list, tuple, dict)):
            break
        kind: Any = list if is_a(value, list) else tuple
        value = next(iter(dict.values(value)) if is_a(value, dict) else kind.__iter__(value), None)
        if is_loader(value):
            return True
    return False


def stages_of(value: Any) -> Iterator[list[Part]]:
    """A data module's later stages are set up only when they are asked for, as Lightning does."""
    if not is_data_module(value):
        parts = list(_items(Part("", "", value)))
        for stage in sorted({_stage_of(part.label) for part in parts}):
            yield [part for part in parts if _stage_of(part.label) == stage]
        return
    if _defines(value, "prepare_data"):
        value.prepare_data()
    has_setup = _defines(value, "setup")
    takes_stage = has_setup and bool(inspect.signature(value.setup).parameters)
    if has_setup and not takes_stage:
        value.setup()
    for name, methods in _METHODS.items():
        defined = [method for method in methods if _defines(value, method)]
        if defined and takes_stage:
            value.setup(name)
        yield [part for method in defined for part in _parts_from(value, method)]


def _parts_from(module: Any, method: str) -> Iterator[Part]:
    label = method.removesuffix("_dataloader")
    return _items(Part(label, f".{method}()", getattr(module, method)()))


def _items(whole: Part) -> Iterator[Part]:
    if not is_a(whole.value, (list, tuple, dict)):
        if whole.value is not None:
            yield whole
        return
    named = is_a(whole.value, dict)
    for key, item in whole.value.items() if named else enumerate(whole.value):
        label = str(key) if named and not whole.label else f"{whole.label or 'loaders'}[{key!r}]"
        yield from _items(Part(label, f"{whole.steps}[{key!r}]", item))
