"""Makes one item for each cell, and notes what a cell must know before its test runs."""

from __future__ import annotations

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.plugin.options import CHOSEN, settings_for, uses_dl
from pytest_dataloader.plugin.templates import start_template

_STRAY = pytest.StashKey[bool]()


def add_cells(metafunc: pytest.Metafunc) -> None:
    if "_dl_cell" not in metafunc.fixturenames:
        return
    from pytest_dataloader.model.cell import cells_of, why_unavailable

    try:
        settings = settings_for(metafunc.definition)
    except UsageError:
        return  # The fixture says so, and the other tests still run.
    start_template(metafunc.config, settings)
    cells = [
        pytest.param(
            cell,
            id=cell.id,
            marks=[pytest.mark.skip(reason=why)] if (why := why_unavailable(cell)) else [],
        )
        for cell in cells_of(settings)
    ]
    metafunc.parametrize("_dl_cell", cells, indirect=True)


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
