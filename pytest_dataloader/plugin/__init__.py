"""The pytest entry point. Every pytest run loads it, so all that is slow is imported on use."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dataloader import hookspecs
from pytest_dataloader.plugin import collection, options
from pytest_dataloader.plugin.stash import RUNS
from pytest_dataloader.runner import baseline

if TYPE_CHECKING:
    from pytest_dataloader.model.cell import Cell
    from pytest_dataloader.plugin.fixture import LoaderFixture


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_plugin_registered(plugin: object, manager: pytest.PytestPluginManager) -> None:
    if any(hook.name in hookspecs.NAMES for hook in manager.get_hookcallers(plugin) or ()):
        hookspecs.added.append(plugin)


def pytest_unconfigure(config: pytest.Config) -> None:
    # pytest may run again in this process, with other conftests.
    own = config.pluginmanager.get_plugins()
    hookspecs.added[:] = [plugin for plugin in hookspecs.added if plugin not in own]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "dataloader(**settings): settings for the dl fixture, such as shm='256M'"
    )
    configured = config.stash[options.CONFIGURED] = options.Configured.from_config(config)
    config.stash[RUNS] = []
    if not hasattr(config, "workerinput"):
        from pytest_dataloader.plugin.summary import Summary

        config.pluginmanager.register(Summary(config), "dataloader-summary")
    if configured.audit:
        from pytest_dataloader.plugin.audit import Audit

        config.pluginmanager.register(Audit(config), "dataloader-audit")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    collection.add_cells(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    collection.note_stray_markers(config, items)


@pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_before_fixtures(item: pytest.Item) -> None:
    baseline.note_warning_filters()
    if options.uses_dl(item) or item.config.stash[options.CONFIGURED].audit:
        baseline.watch_start_method()


def pytest_runtest_setup(item: pytest.Item) -> None:
    collection.refuse_stray_marker(item)


def pytest_runtest_logfinish() -> None:
    baseline.stop_watching()


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> None:
    from pytest_dataloader.plugin import timeouts

    timeouts.note_timeout(item, settings)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    runs = item.config.stash[RUNS]
    item.config.stash[RUNS] = []
    raised_by_us = call.excinfo and call.excinfo.type.__module__.startswith("pytest_dataloader")
    if not (runs or raised_by_us):
        return (yield)
    from pytest_dataloader.plugin import outcome

    outcome.add_properties(item, runs)
    report = yield
    outcome.amend(report, call, runs)
    return report


@pytest.fixture
def _dl_cell(request: pytest.FixtureRequest) -> Cell | None:
    return getattr(request, "param", None)


@pytest.fixture
def dl(request: pytest.FixtureRequest, _dl_cell: Cell | None) -> LoaderFixture:
    """Runs a dataset or DataLoader in this test's cell: `dl.check(dataset, batch_size=8)`."""
    __tracebackhide__ = True
    from pytest_dataloader.plugin.fixture import LoaderFixture

    return LoaderFixture(request.node, _dl_cell)
