"""Watches the sampler as it draws one request: its errors, and the memory of its first draw."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.usage import SamplerCost
from pytest_dataloader.system import memory

#: Only a sampler that takes this many bytes is asked for its length, which runs the user's code.
_COSTLY_SAMPLER = 2**24


def draw(next_request: Callable[[], Any], cell_loader: CellLoader, is_first: bool) -> Any:
    reporter = current_reporter()
    # A shuffling sampler builds its whole list of indices at the first draw.
    measures = is_first and reporter.plan.memory_limit
    heap_before = _heap() if measures else 0
    reporter.slot.enter(Phase.SAMPLER)
    try:
        request = next_request()
        if measures:
            reporter.emit(_cost(cell_loader, _heap() - heap_before))
        return request
    except StopIteration:
        raise
    except BaseException as error:
        reporter.report(Phase.SAMPLER, error)
        raise
    finally:
        reporter.slot.enter(Phase.LOOP)


def _heap() -> int:
    return memory.read(os.getpid()).heap


def _cost(cell_loader: CellLoader, grown: int) -> SamplerCost:
    sampler, loader = cell_loader.sampler, cell_loader.loader
    indices = None
    if grown >= _COSTLY_SAMPLER:
        with contextlib.suppress(Exception):
            # A batch sampler's own length counts batches.
            indices = len(sampler if sampler is loader.sampler else loader.dataset)
    return SamplerCost(type(sampler).__name__, indices, grown)
