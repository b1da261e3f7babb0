"""Lightning: the loaders of a data module, or of a model that defines them itself."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

#: A data module's methods, by the stage of Lightning's that calls them.
_METHODS = {
    "fit": ("train_dataloader", "val_dataloader"),
    "test": ("test_dataloader",),
    "predict": ("predict_dataloader",),
}
_PACKAGES = ("lightning", "pytorch_lightning")


def pytest_dataloader_adapt(source: Any) -> Iterator[dict[str, Any]] | None:
    if any(_defines(source, method) for methods in _METHODS.values() for method in methods):
        return _stages(source)
    return None


def _defines(module: Any, method: str) -> bool:
    """Lightning's base classes have every method, and raise in those that are not overridden."""
    function = getattr(type(module), method, None)
    return callable(function) and str(function.__module__).partition(".")[0] not in _PACKAGES


def _stages(module: Any) -> Iterator[dict[str, Any]]:
    """The later stages are set up only when they are asked for, as Lightning does."""
    if _defines(module, "prepare_data"):
        module.prepare_data()
    has_setup = _defines(module, "setup")
    takes_stage = has_setup and bool(inspect.signature(module.setup).parameters)
    if has_setup and not takes_stage:
        module.setup()
    for name, methods in _METHODS.items():
        defined = [method for method in methods if _defines(module, method)]
        if defined and takes_stage:
            module.setup(name)
        yield {f"{method}()": getattr(module, method)() for method in defined}
