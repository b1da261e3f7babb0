"""The launchers, by their value of the `trainer` setting."""

from __future__ import annotations

from pytest_dataloader.runner.launchers.base import Launcher
from pytest_dataloader.runner.launchers.forked import ForkLauncher
from pytest_dataloader.runner.launchers.fresh import FreshLauncher

FORK, FRESH = ForkLauncher(), FreshLauncher()
LAUNCHERS: dict[str, Launcher] = {launcher.kind: launcher for launcher in (FORK, FRESH)}
