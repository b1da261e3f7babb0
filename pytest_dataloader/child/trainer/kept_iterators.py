"""Iterators that a loader or its wrapper started before the cell's options were set.

Their workers are not the cell's, so the trainer starts them again. If the test started them, the
workers are the test process's own, and must be neither read from nor shut down.
"""

from __future__ import annotations

import gc
import types
from typing import Any

from torch.utils.data import DataLoader

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects.graph import attributes, is_a, type_name

#: Iterators whose workers are the test process's. Dropping one would shut those down.
_inherited: list[Any] = []


def _retire(iterator: Any) -> None:
    if not torch_internals.shut_down_own_workers(iterator):
        _inherited.append(iterator)


def retire_persistent_workers(loader: Any) -> None:
    iterator = torch_internals.take_live_iterator(loader)
    had_workers = iterator is not None and loader.persistent_workers
    if had_workers and current_reporter().plan.cell.start != "main":
        current_reporter().caveat(
            "the loader's persistent workers were already running and were started again, so they "
            "saw later changes to the dataset; pass a function that builds the loader"
        )
    _retire(iterator)


def restart(outer: Any, loader: Any) -> None:
    """Replaces each iterator that the loader or its wrapper holds as an attribute."""
    for holder in (loader,) if outer is loader else (loader, outer):
        for name, value in attributes(holder).items():
            if torch_internals.is_iterator(value) and name != "_iterator":
                _retire(value)
                again = DataLoader.__iter__(loader) if holder is loader else iter(loader)
                object.__setattr__(holder, name, again)
            elif is_a(value, types.GeneratorType) and _reads_tests_workers(value):
                raise UsageError(
                    f"{type_name(holder)}.{name} is a generator that reads from workers of the "
                    "test process: pass a function that builds the loader"
                )


def _reads_tests_workers(generator: Any) -> bool:
    # Before Python 3.11 a generator holds its frame, and the frame holds its values.
    held = gc.get_referents(generator, generator.gi_frame)
    iterators = filter(torch_internals.is_iterator, held)
    return any(map(torch_internals.has_foreign_workers, iterators))
