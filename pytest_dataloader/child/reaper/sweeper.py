"""The sweeper: a fork of the controller that removes files if the controller is killed.

`runner/launchers/sweeping.py` calls `run` in the fork. It is for files that exist while no reaper
does. Reapers that start later inherit the pipe's other end, so the sweeper acts only after they
have ended their processes, and nothing can make the files again.

On Windows the sweeper is a new interpreter.
"""

from __future__ import annotations

import gc
import glob
import os
import time
from collections.abc import Iterable
from typing import NoReturn

from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.system.files import remove_tree

#: Windows is only then ending the run's processes, whose open files cannot be removed.
_ENDING_SECONDS = 2.0


def run(patterns: Iterable[str], from_controller: int) -> NoReturn:
    """A byte means that the controller lives, and sees to the files by itself."""
    try:
        # A collection here would run the finalizers of the test's garbage a second time.
        gc.disable()
        if CAN_FORK:
            # A signal to the test's process group must not end this process too.
            os.setsid()
        if not os.read(from_controller, 1):
            if not CAN_FORK:
                time.sleep(_ENDING_SECONDS)
            for pattern in patterns:
                for path in glob.glob(pattern):
                    remove_tree(path)
    finally:
        os._exit(0)
