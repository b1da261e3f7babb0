"""Keeps the way pytest imports from becoming the cause of a finding.

`ItemRunner` asks here, before each run, which modules a spawned worker could not find by name.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType

import pytest

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.protocol.job import Surroundings
from pytest_dataloader.runner import baseline


def _conftests(config: pytest.Config) -> dict[str, ModuleType]:
    """By a name that leads to each. Several may be called `conftest`, and only one keeps that."""
    plugins = config.pluginmanager.get_plugins()
    files = {
        str(each.__file__): each
        for each in plugins
        if isinstance(each, ModuleType) and each.__name__.endswith("conftest")
    }
    named = {}
    for number, (_, module) in enumerate(sorted(files.items())):
        keeps_its_name = sys.modules.get(module.__name__) is module
        named[module.__name__ if keeps_its_name else f"conftest_{number}"] = module
    return named


@functools.lru_cache(maxsize=1)
def _imported_by_pytest(*state: object) -> dict[str, ModuleType]:
    """Kept until `state` changes: after a fork, a look at every module costs a page fault each."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and type(vars(module).get("__loader__")).__name__ == "AssertionRewritingHook"
    }


def _loaded_by_path(item: pytest.Item) -> dict[str, str]:
    """The files of test modules and conftests, which a spawned worker may not find by name."""
    # An import puts its module last, even one that was removed and is imported again.
    newest = id(next(reversed(sys.modules.values())))
    modules = _imported_by_pytest(len(sys.modules), newest) | _conftests(item.config)
    if own := getattr(item, "module", None):
        modules[own.__name__] = own
    files = {name: str(module.__file__) for name, module in modules.items()}
    return {name: file for name, file in files.items() if origin_of(file) == "user"}


def surroundings_of(item: pytest.Item) -> Surroundings:
    conftests = _conftests(item.config)
    renamed = {name: module for name, module in conftests.items() if name != module.__name__}
    return Surroundings(_loaded_by_path(item), renamed, baseline.chosen_start())
