"""What a plugin tells of a loader that is not torch's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """Is returned by `pytest_dataloader_adapt`. What it leaves out is not varied or not checked."""

    #: How many workers the loader has now. They may be processes or threads.
    workers: int = 0
    #: Gives it another number. With 0 it must read the same samples in the calling process.
    set_workers: Callable[[int], object] | None = None
    #: Gives it another start method, where it does not follow multiprocessing's default.
    set_start: Callable[[str], object] | None = None
    #: Its samples by index, which `scan` reads in place of its batches.
    dataset: Any = None
    #: What the training loop iterates, if that is not the loader itself.
    iterable: Any = None
