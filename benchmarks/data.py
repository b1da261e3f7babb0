"""The benchmarks' datasets."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch


@dataclass
class Tensors:
    length: int
    shape: tuple[int, ...] = (4,)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return torch.full(self.shape, float(index))


class Fields(Tensors):
    def __getitem__(self, index: int) -> Any:
        image = super().__getitem__(index)
        return {"image": image, "mask": image[0] > 0, "label": index, "name": str(index)}


class Ragged(Tensors):
    def __getitem__(self, index: int) -> Any:
        return torch.ones(self.shape[0] * (1 + index * 7 % 11))


class Views(Tensors):
    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index)[:16]


class Table(Tensors):
    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        super().__init__(length, shape)
        self.rows = torch.zeros(length, *shape)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def pad(samples: list[Any]) -> Any:
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)


def share_by_name(worker_id: int) -> None:
    torch.multiprocessing.set_sharing_strategy("file_system")


@dataclass
class Unsendable:
    """Notes the time at which the feeder thread fails on it."""

    clock: Path

    def __reduce__(self) -> NoReturn:
        if not self.clock.exists():
            self.clock.write_text(str(time.time()))
        raise TypeError("cannot be sent")
