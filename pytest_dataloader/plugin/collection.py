"""Makes one item for each cell, and refuses a marker on a test that does not use `dl`.

pytest's collection hooks call this. A wrong marker fails its own test, never the collection.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.plugin.options import CONFIGURED, settings_for, uses_dl

if TYPE_CHECKING:
    from pytest_dataloader.model.cell import Cell

_STRAY = pytest.StashKey[bool]()


def add_cells(metafunc: pytest.Metafunc) -> None:
    if "_dl_cell" not in metafunc.fixturenames:
        return
    from pytest_dataloader.model.cell import cells_of

    try:
        settings = settings_for(metafunc.definition)
    except UsageError:
        return  # The fixture says so, and the other tests still run.
    cells = [_parameter_for(cell) for cell in cells_of(settings)]
    metafunc.parametrize("_dl_cell", cells, indirect=True)


def _parameter_for(cell: Cell) -> object:
    from pytest_dataloader.model.cell import why_unavailable

    marks = []
    if why := why_unavailable(cell):
        marks.append(pytest.mark.skip(reason=why))
    return pytest.param(cell, id=cell.id, marks=marks)


def note_stray_markers(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A marker on a class or a module is in use if any test in it uses `dl`."""
    if config.stash[CONFIGURED].audit:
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
