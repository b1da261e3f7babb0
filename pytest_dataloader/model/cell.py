"""Cells: the ways to run one loader."""

from __future__ import annotations

import itertools
import multiprocessing
from dataclasses import dataclass

from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.units import count


@dataclass(frozen=True)
class Cell:
    """A start method with worker options. None stands for the loader's own value."""

    id: str
    start: str
    workers: int | None = None
    prefetch: int | None = None
    persistent: bool | None = None

    def __str__(self) -> str:
        if self.start == "main":
            return "no workers"
        parts = [self.start]
        if self.workers:
            parts.append(count(self.workers, "worker"))
        if self.prefetch:
            parts.append(f"prefetch {self.prefetch}")
        return ", ".join([*parts, "persistent"] if self.persistent else parts)


MAIN = Cell("main", "main", 0, None, False)


def cells_of(settings: Settings) -> list[Cell]:
    cells = [MAIN] if "main" in settings.start or 0 in (settings.workers or ()) else []
    for start, workers, prefetch, persistent in itertools.product(
        settings.start,
        settings.workers or [None],
        settings.prefetch or [None],
        settings.persistent or [None],
    ):
        if start != "main" and workers != 0:
            parts = [start, workers and f"w{workers}", prefetch and f"p{prefetch}"]
            name = "-".join(str(part) for part in [*parts, persistent and "persistent"] if part)
            cells.append(Cell(name, start, workers, prefetch, persistent))
    return cells


def why_unavailable(cell: Cell) -> str | None:
    if cell.start in ("main", *multiprocessing.get_all_start_methods()):
        return None
    return f"this platform has no {cell.start} start method"
