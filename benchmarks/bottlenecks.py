"""Loaders with one planted bottleneck each. Each is given 1 worker, as a user might.

The two with the shortest epochs also come four times as long.
"""

from __future__ import annotations

import io
import time
from typing import Any

import numpy as np
import torch
from PIL import Image


class Rows:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return torch.full((16,), index)


class Jpegs(Rows):
    def __init__(self, length: int) -> None:
        super().__init__(length)
        pixels = np.random.default_rng(0).integers(0, 256, (375, 500, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        self.encoded = file.getvalue()

    def __getitem__(self, index: int) -> Any:
        image = Image.open(io.BytesIO(self.encoded)).convert("RGB")
        return torch.from_numpy(np.array(image.crop((0, 0, 64, 64))))


class Remote(Rows):
    def __getitem__(self, index: int) -> Any:
        time.sleep(0.002)
        return super().__getitem__(index)


class Clips(Rows):
    clip = torch.zeros(3, 16, 128, 128)

    def __getitem__(self, index: int) -> Any:
        return self.clip


class OneSlow(Rows):
    def __getitem__(self, index: int) -> Any:
        if index % 2560 == 700:
            time.sleep(1.0)
        sum(range(20_000))
        return super().__getitem__(index)


def _compare_all_pairs(samples: list[Any]) -> Any:
    return torch.tensor([[int((one == other).sum()) for one in samples] for other in samples])


def _loader(dataset: Rows, batch_size: int, **options: Any) -> Any:
    return torch.utils.data.DataLoader(dataset, batch_size, num_workers=1, **options)


def decoding() -> Any:
    return _loader(Jpegs(1280), 16)


def sleeping() -> Any:
    return _loader(Remote(4096), 8)


def collating() -> Any:
    return _loader(Rows(9600), 32, collate_fn=_compare_all_pairs)


def huge_batches() -> Any:
    return _loader(Clips(1024), 8)


def slow_sample() -> Any:
    return _loader(OneSlow(2560), 16)


def decoding_longer() -> Any:
    return _loader(Jpegs(4 * 1280), 16)


def slow_sample_longer() -> Any:
    return _loader(OneSlow(4 * 2560), 16)
