"""What a plugin tells of a loader that is not torch's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """Is returned by `pytest_dataloader_adapt`. What it leaves out is not varied or not checked."""

    #: How many workers the loader has now.
    workers: int = 0
    #: Gives it another number. With 0 it must read the same samples in the calling process.
    set_workers: Callable[[int], object] | None = None
    #: The start method that it has chosen itself, or "threads". None is multiprocessing's default.
    start: str | None = None
    #: Gives it another start method. Without this, a method that it has chosen stays.
    set_start: Callable[[str], object] | None = None
    #: With this, each batch is taken apart into its samples before it is compared.
    batch_size: int | None = None
    #: Its samples by index, read with no workers. `scan` reads this, and it names a bad record.
    dataset: Any = None
    #: What the training loop iterates, if that is not the loader itself.
    iterable: Any = None
    #: The `DataLoader` that does its work, if it has one. A cell then varies and watches that.
    torch_loader: Any = None
