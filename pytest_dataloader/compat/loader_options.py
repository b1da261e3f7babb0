"""Takes a loader's workers away, which torch does not allow once the loader is built."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.compat import torch_internals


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
