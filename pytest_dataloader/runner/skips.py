"""Tells when a cell means nothing for a loader that is not torch's, since another does the same.

Only a run shows whether such a loader starts processes, and how. So a cell is skipped after it has
run, and never if it has failed.
"""

from __future__ import annotations

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN, cells_of


def why_needless(trace: Trace) -> str | None:
    loaders = list(trace.loaders.values())
    if not (loaders and all(info.foreign for info in loaders)):
        return None
    name, cell, cells = loaders[0].name, trace.plan.cell, cells_of(trace.plan.settings)
    ran = {info.start for info in loaders if info.start}
    can_set_workers = any(info.foreign and info.foreign.can_set_workers for info in loaders)
    if cell == MAIN:
        is_covered = ran and not can_set_workers and cells != [MAIN]
        return f"{name} has no setting for no workers" if is_covered else None
    has_workers = any(info.any_workers for info in loaders)
    alike = [each for each in cells if each != MAIN]
    if can_set_workers:
        alike = [each for each in alike if each.workers == cell.workers]
    if not ran:
        is_as_main = MAIN in cells and not (can_set_workers and has_workers)
        same = MAIN if is_as_main else next(iter(alike), cell)
        why = f"{name} starts no process"
    else:
        start = ran.pop() if len(ran) == 1 else cell.start
        same = next((each for each in alike if each.start == start), cell)
        why = f"{name} starts its processes with {start}"
        if start == cell.start:
            why = f"{name} takes no such setting"
    return None if same == cell else f"{why}, so the {same.id} cell does the same"
