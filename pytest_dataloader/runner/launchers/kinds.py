"""The launchers, by their value of the `trainer` setting."""

from __future__ import annotations

import sys

from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.runner.launchers.base import Launcher
from pytest_dataloader.runner.launchers.forked import ForkLauncher

if sys.platform == "win32":
    from pytest_dataloader.runner.launchers.windows import WindowsLauncher as FreshLauncher
else:
    from pytest_dataloader.runner.launchers.fresh import FreshLauncher

FORK, FRESH = ForkLauncher(), FreshLauncher()
LAUNCHERS: dict[str, Launcher] = {launcher.kind: launcher for launcher in (FORK, FRESH)}
#: For runs in which the kind of trainer is not in question.
QUICKEST = FORK if CAN_FORK else FRESH
