"""Makes one item for each cell, and notes what a cell must know before its test runs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.plugin.options import CHOSEN, settings_for

#: pytest-timeout's settings for the test, and our deadline within them.
_TIMER = pytest.StashKey[tuple[Any, float]]()
_TEMPLATES = pytest.StashKey[set[Any]]()
_STRAY = pytest.StashKey[bool]()


def _start_template(config: pytest.Config, settings: Settings) -> None:
    controls_workers = config.pluginmanager.has_plugin("dsession")
    if settings.spawn == "warm" and "spawn" in settings.start:
        if not (controls_workers or config.option.collectonly):
            from pytest_dataloader.runner.launchers import warm

            config.stash.setdefault(_TEMPLATES, set()).add(warm.template_for(settings.preload))
            config.add_cleanup(warm.stop_templates)


def start_template_early(config: pytest.Config) -> None:
    """The template then imports torch while the test modules do."""
    _start_template(config, config.stash[CHOSEN].settings)


def await_templates(session: pytest.Session) -> None:
    """Their start is the session's, and must not use up the timeout of the first test."""
    templates = session.config.stash.get(_TEMPLATES, ())
    if templates and any(map(uses_dl, session.items)):
        # This process would only wait, so it gets ready for its own forks meanwhile.
        from pytest_dataloader.compat import torch_internals
        from pytest_dataloader.plugin import (
            fixture,  # noqa: F401
            outcome,  # noqa: F401
        )
        from pytest_dataloader.system import huge_pages

        torch_internals.import_ahead()
        huge_pages.gather()
        for template in templates:
            template.settle()


def add_cells(metafunc: pytest.Metafunc) -> None:
    if "_dl_cell" not in metafunc.fixturenames:
        return
    from pytest_dataloader.model.cell import cells_of, why_unavailable

    try:
        settings = settings_for(metafunc.definition)
    except UsageError:
        return  # The fixture says so, and the other tests still run.
    _start_template(metafunc.config, settings)
    cells = [
        pytest.param(
            cell,
            id=cell.id,
            marks=[pytest.mark.skip(reason=why)] if (why := why_unavailable(cell)) else [],
        )
        for cell in cells_of(settings)
    ]
    metafunc.parametrize("_dl_cell", cells, indirect=True)


def uses_dl(item: pytest.Item) -> bool:
    return "_dl_cell" in getattr(item, "fixturenames", ())


def note_stray_markers(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A marker on a class or a module is in use if any test in it uses `dl`."""
    if config.stash[CHOSEN].audit:
        return
    marked = {
        item: [node for node, _ in item.iter_markers_with_node("dataloader")] for item in items
    }
    in_use = {node for item, nodes in marked.items() if uses_dl(item) for node in nodes}
    # A test chosen by its id may be the only one of its module that was collected.
    partial = any("::" in argument for argument in config.args)
    for item, nodes in marked.items():
        if any(node not in in_use and (node is item or not partial) for node in nodes):
            item.stash[_STRAY] = True


def refuse_stray_marker(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if item.stash.get(_STRAY, False):
        raise UsageError(
            f"{item.name} has a dataloader marker but does not use the dl fixture: "
            f"write def {getattr(item, 'originalname', item.name)}(dl)"
        )


def note_timeout(item: pytest.Item, timeout: Any) -> None:
    seconds = timeout.timeout
    # Leaves time to collect the stacks and to report.
    margin = min(max(1.0, seconds / 5), 5.0, seconds / 2)
    item.stash[_TIMER] = timeout, time.monotonic() + seconds - margin


def deadline_of(item: pytest.Item) -> float | None:
    """The `time.monotonic()` by which a hang must be diagnosed."""
    return item.stash[_TIMER][1] if _TIMER in item.stash else None


@contextlib.contextmanager
def outside_timeout(item: pytest.Item) -> Iterator[None]:
    """For work that the test did not ask for. Its timeout then starts again."""
    timer = item.stash.get(_TIMER, None)
    if timer:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        del item.stash[_TIMER]
    try:
        yield
    finally:
        if timer:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=timer[0])
