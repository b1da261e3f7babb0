"""Changes that `DataLoader` does not offer: wrapping its methods, and taking its workers away."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from pytest_dataloader.compat import patches, torch_internals
from pytest_dataloader.model import changes

__tracebackhide__ = True
#: Is given the loader and a function that makes the real call, and returns the call's result.
Around = Callable[[Any, Callable[[], Any]], Any]


@changes.tap(
    "Loaders of every class are noticed where a script, a test or a constructor iterates them.",
    test="test_every_subclass_is_seen",
)
def hooked(name: str, around: Around) -> contextlib.AbstractContextManager[None]:
    """Wraps a method in `DataLoader` and in its subclasses, also those that are defined later."""

    def hook(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loader = args[0] if args else kwargs.get("self")
        return around(loader, functools.partial(real, *args, **kwargs))

    return patches.hooked_below(DataLoader, name, hook, with_base=True)


class IteratorStandIn:
    """What a hook of `__iter__` returns in place of the real iterator, to see each batch."""

    _real: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask `isinstance` whether an iterator has workers to shut down."""
        return type(self._real)

    def __iter__(self) -> Any:
        return self

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def load_in_process(loader: Any) -> None:
    torch_internals.set_options(
        loader,
        num_workers=0,
        prefetch_factor=None,
        persistent_workers=False,
        timeout=0,
        multiprocessing_context=None,
    )


@contextlib.contextmanager
def in_process_for_now(loader: Any) -> Iterator[None]:
    before = dict(vars(loader))
    load_in_process(loader)
    changed = {name: old for name, old in before.items() if vars(loader)[name] is not old}
    try:
        yield
    finally:
        vars(loader).update(changed)
