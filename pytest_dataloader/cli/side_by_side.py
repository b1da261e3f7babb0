"""Runs a command's cells at the same time, each from a controller of its own."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.system import processes

T = TypeVar("T")


def for_each(work: Callable[[Cell], T], cells: Sequence[Cell], jobs: int) -> list[T]:
    """The results are in the order of the cells."""
    jobs = min(jobs, len(cells))
    if jobs <= 1:
        return [work(cell) for cell in cells]
    context = multiprocessing.get_context(QUICKEST_START)
    with ProcessPoolExecutor(jobs, context, initializer=_follow_the_command) as pool:
        try:
            return list(pool.map(work, cells))
        except BrokenProcessPool:
            raise UsageError("the process that ran a cell was killed; try fewer --jobs") from None
        except BaseException:
            # The reaper of each then ends its run.
            for controller in multiprocessing.active_children():
                controller.kill()
            raise


def _follow_the_command() -> None:
    processes.die_with_parent()
    # Ctrl-C is the command's to handle. A new interpreter would inherit SIG_IGN, but not this.
    signal.signal(signal.SIGINT, lambda *_: None)
