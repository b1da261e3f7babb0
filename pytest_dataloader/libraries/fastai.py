"""fastai: its `DataLoader` is no subclass of torch's, and `DataLoaders` holds several."""

from __future__ import annotations

import functools
import sys
from typing import Any

from pytest_dataloader.model.adapter import Adapter


def pytest_dataloader_loader_classes() -> list[str]:
    return ["fastai.data.load:DataLoader"]


def pytest_dataloader_adapt(source: Any) -> Adapter | dict[str, Any] | None:
    if (core := sys.modules.get("fastai.data.core")) and isinstance(source, core.DataLoaders):
        names = ["train", "valid", *(f"loaders[{n}]" for n in range(2, len(source.loaders)))]
        pairs = zip(names, source.loaders, strict=False)
        # A split that is empty gets a loader too.
        return {name: loader for name, loader in pairs if loader.n != 0}
    if (load := sys.modules.get("fastai.data.load")) and isinstance(source, load.DataLoader):
        # torch's iterator is given this object, and takes the default start method.
        options = source.fake_l
        return Adapter(
            workers=options.num_workers,
            set_workers=functools.partial(_set_workers, options),
            dataset=_Items(source) if source.indexed and source.n else None,
        )
    return None


def _set_workers(options: Any, workers: int) -> None:
    options.num_workers = workers
    if not workers:
        options.timeout, options.persistent_workers = 0, False


class _Items:
    """The samples after the item transforms."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return int(self.loader.n)

    def __getitem__(self, index: int) -> Any:
        return self.loader.do_item(index)
