"""What the trainer gives to each of a scan's readers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.child.taps.sample_hooks import SampleHooks
from pytest_dataloader.objects import indices
from pytest_dataloader.system.interpreter import make_importable


@dataclass(frozen=True)
class Importable:
    """A spawned reader unpickles this first, and can then import the dataset's module."""

    module_files: Mapping[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return make_importable, (dict(self.module_files),)


@dataclass(frozen=True)
class Task:
    part: int
    dataset: Any
    is_stream: bool
    #: The index at each position. None if the two are the same.
    keys: Sequence[Any] | None
    #: Whether the loader would read through `__getitems__`, where there is one.
    batched: bool
    worker_init_fn: Callable[[int], object] | None
    hooks: SampleHooks
    #: The number of workers that the dataset is told of. 0 reads as a loader with no workers does.
    workers: int
    seed: int
    #: Holds the board on which readers note what they are doing.
    folder: str

    def shown_index(self, position: int) -> Any:
        """In builtin types. None if it is the position."""
        if self.keys is None:
            return None
        _, (shown,) = indices.plain_request(self.keys[position], batched=False)
        return shown
