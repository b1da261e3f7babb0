"""`--dl-audit`: checks each distinct loader at the moment that a test begins to iterate it.

The checks run in forks, so the test then gets the data and the random state that it would have.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

import pytest
from torch.utils.data import DataLoader

from pytest_dataloader.checks import text
from pytest_dataloader.compat import loader_hooks
from pytest_dataloader.model import changes
from pytest_dataloader.model.cell import cells_of, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.objects.loaders import builders, sources
from pytest_dataloader.plugin.item_runner import ItemRunner
from pytest_dataloader.plugin.timeouts import outside_timeout
from pytest_dataloader.protocol.job import Job


@changes.tap(
    "An audit notices each loader that a test iterates.",
    test="test_an_audit_finds_the_one_faulty_loader",
)
class Audit:
    def __init__(self, config: pytest.Config) -> None:
        self._item: pytest.Item | None = None
        self._pid = os.getpid()
        self._kinds: set[str] = set()
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        hooks = contextlib.ExitStack()
        hooks.enter_context(builders.noting_builders())
        hooks.enter_context(loader_hooks.hooked("__iter__", self._iterate))
        hooks.enter_context(loader_hooks.hooked_foreign("__iter__", self._iterate))
        config.add_cleanup(hooks.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item = item
        try:
            return (yield)
        finally:
            self._item = None

    def _iterate(self, loader: Any, real: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        # One that starts its workers as it is built is met again when it is whole.
        is_whole = sources.is_loader(loader) or not is_a(loader, DataLoader)
        if is_whole and not builders.is_being_built(loader):
            self._check_if_new(loader)
        return real()

    def _check_if_new(self, loader: Any) -> None:
        # A run's own processes inherit the hook, and must not audit the loader that they run.
        in_test_process = os.getpid() == self._pid
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not (self._item and in_test_process and in_main_thread):
            return
        if self._loaders.get(id(loader)) is loader:
            return
        self._loaders[id(loader)] = loader
        kind = builders.kind_of(loader)
        if kind not in self._kinds:
            self._kinds.add(kind)
            with outside_timeout(self._item):
                self._check(self._item, loader, kind)

    def _check(self, item: pytest.Item, loader: Any, kind: str) -> None:
        built = builders.built_at(loader)
        where = text.place(built) if built else "an unknown line"
        name = f"{item.nodeid} ({where})"
        try:
            item_runner = ItemRunner(item)
            for cell in cells_of(item_runner.settings):
                if not why_unavailable(cell):
                    result = item_runner.run(Job(loader), cell, name, quiet=True)
                    item_runner.record(result, name).update(built_at=where, audit_key=kind)
        except UsageError as error:
            item.warn(pytest.PytestWarning(f"the loader at {where} was not audited: {error}"))
