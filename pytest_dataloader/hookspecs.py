"""The hooks by which a project or a package adds checks, kinds of loader and advice.

A hook is a function of the same name in a `conftest.py`, in a pytest plugin, or in a module that an
installed package names in the entry-point group `pytest_dataloader`. The commands have no pytest
config, so the hooks have a plugin manager of their own. Our own checks and libraries use it too.

Every pytest run imports this file, so it imports nothing slow.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from pytest_dataloader.checks.registry import Check, ComparingCheck
    from pytest_dataloader.checks.trace import Trace
    from pytest_dataloader.model.adapter import Adapter
    from pytest_dataloader.model.result import Finding

#: The hooks that a trainer calls, and all of them.
IN_TRAINER = ("pytest_dataloader_adapt", "pytest_dataloader_loader_classes")
NAMES = ("pytest_dataloader_checks", "pytest_dataloader_advise", *IN_TRAINER)
#: Every module in these is a plugin, as pytest's own features are.
_OWN_PLUGINS = ("checks", "libraries", "features.resume.check", "features.script.ranks")
# pytest knows its hooks by this name, and so can take these as they are.
_spec = pluggy.HookspecMarker("pytest")
#: The plugins that pytest or a command has loaded, and that have one of these hooks.
added: list[object] = []
_managers: dict[tuple[object, ...], pluggy.PluginManager] = {}


@_spec
def pytest_dataloader_checks() -> Iterable[Check | ComparingCheck]:
    """Returns checks to add. It is called in the controller, whenever a run is judged."""
    raise NotImplementedError


@_spec(firstresult=True)
def pytest_dataloader_adapt(
    source: Any,
) -> Adapter | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None:
    """Opens up an object of your kind, and returns None for any other. It may be asked twice.

    For a loader with workers of its own making, return an `Adapter`. For an object that holds
    loaders, return those.

    The mapping has the loaders that live at the same time, by the expression that gets each from
    the object, such as `train_loader` or `val_dataloader()`. Several mappings are stages. The
    trainer asks for a stage only when it has finished the one before, so they can be built late.
    """


@_spec
def pytest_dataloader_loader_classes() -> Iterable[str]:
    """Names classes of loader that are not torch's, each as `module:Class`.

    A script, a watched command and an audited test hand us no loader, so theirs are noticed where
    an object of such a class is iterated. The module is not imported for this.
    """
    raise NotImplementedError


@_spec
def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    """Changes `finding.fixes` in place, to give a library's own fix.

    It is called in the controller, once for each finding of a cell, before that is worded.
    """


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        """As in pytest, a hook needs no marker. The plugin's other hooks are pytest's to call."""
        return (super().parse_hookimpl_opts(plugin, name) or {}) if name in NAMES else None


def hooks(own: tuple[str, ...] = ("libraries",)) -> Any:
    """The hooks of these plugins of ours, and of the user's. By default no check is imported."""
    key = (own, *map(id, added))
    if key not in _managers:
        manager = _Manager("pytest")
        manager.add_hookspecs(importlib.import_module(__name__))
        # pluggy calls the last one first, so the user's go before ours.
        plugins = {id(plugin): plugin for plugin in [*_modules_in(own), *_installed(), *added]}
        for name, plugin in plugins.items():
            manager.register(plugin, str(name))
        _managers[key] = manager
    return _managers[key].hook


def checks() -> list[Check | ComparingCheck]:
    return [check for answer in hooks(_OWN_PLUGINS).pytest_dataloader_checks() for check in answer]


def _modules_in(names: Iterable[str]) -> Iterator[object]:
    for name in names:
        module = importlib.import_module(f"pytest_dataloader.{name}")
        yield module
        for inner in pkgutil.walk_packages(getattr(module, "__path__", []), f"{module.__name__}."):
            yield importlib.import_module(inner.name)


@functools.cache
def _installed() -> list[object]:
    from importlib.metadata import entry_points

    return [each.load() for each in entry_points(group="pytest_dataloader")]
