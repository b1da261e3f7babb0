"""Starts the warm templates at a session's first run, and waits for them only in a spawn cell.

By then the test modules and the fixtures have set their variables, and the `main` and `fork` cells
run while the templates import torch.
"""

from __future__ import annotations

import pytest

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.plugin.options import CONFIGURED
from pytest_dataloader.plugin.timeouts import outside_timeout
from pytest_dataloader.runner.launchers import warm
from pytest_dataloader.system import huge_pages

_HAS_BEGUN = pytest.StashKey[bool]()


def prepare(item: pytest.Item, cell: Cell, settings: Settings) -> None:
    __tracebackhide__ = True
    if not (settings.spawns_warm and "spawn" in settings.start):
        return
    config = item.config
    if _HAS_BEGUN not in config.stash:
        config.stash[_HAS_BEGUN] = True
        config.add_cleanup(warm.stop_templates)
        # `-k` may have left out every spawn cell.
        if config.stash[CONFIGURED].audit or any(map(_is_spawn_cell, item.session.items)):
            warm.start(settings.preload)
            torch_internals.import_ahead()
            huge_pages.gather()
    if cell.start == "spawn" and not warm.are_ready(settings.preload):
        # Their start is the session's, and must not use up the timeout of one test.
        with outside_timeout(item):
            warm.get_ready(settings.preload)


def _is_spawn_cell(item: pytest.Item) -> bool:
    cell = item.callspec.params.get("_dl_cell") if hasattr(item, "callspec") else None
    return cell is not None and cell.start == "spawn"
