"""A scan's speed against a plain loop, and how its time and memory grow, on JPEG files."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader

import pytest_dataloader
from pytest_dataloader.model.units import MIB

from .common import ROOT, Lines, seconds

_WORKERS = 2
_ORIGINALS = 100


class Photos:
    """It holds no list of its files, so all memory that grows with them is the scan's."""

    def __init__(self, folder: str, length: int, side: int) -> None:
        self.folder, self.length, self.side = folder, length, side

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(f"{self.folder}/{index}.jpg").resize((self.side, self.side))
        return torch.from_numpy(numpy.array(image)).permute(2, 0, 1) / 255, index % 10


class Forgiving(Photos):
    """It gives the next photo in place of a bad one, so the scan must listen for hidden errors."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        try:
            return super().__getitem__(index)
        except Exception:
            return self[(index + 1) % self.length]


@contextlib.contextmanager
def folder_of_photos(many: int, size: tuple[int, int]) -> Iterator[str]:
    """Most files are links to the first ones, which spares the disk."""
    with tempfile.TemporaryDirectory() as folder:
        for index in range(_ORIGINALS):
            bands = [Image.effect_noise((40, 30), 60).resize(size) for _ in range(3)]
            Image.merge("RGB", bands).save(f"{folder}/{index}.jpg", quality=90)
        for index in range(_ORIGINALS, many):
            os.link(f"{folder}/{index % _ORIGINALS}.jpg", f"{folder}/{index}.jpg")
        yield folder


def _scan_all(photos: Photos) -> None:
    result = pytest_dataloader.scan(photos, workers=_WORKERS)
    assert result.ok and result.complete


def _against_plain(many: int, size: tuple[int, int], side: int) -> float:
    with folder_of_photos(many, size) as folder:
        photos = Forgiving(folder, many, side)
        loader = DataLoader(photos, batch_size=32, num_workers=_WORKERS)
        return statistics.median(
            seconds(lambda: sum(1 for _ in loader)) / seconds(lambda: _scan_all(photos))
            for _ in range(3)
        )


def speed() -> Lines:
    ratio = _against_plain(5000, (500, 375), 224)
    yield f"photos of 500 x 375: {ratio:.2f} times as fast as the plain loop", ratio >= 0.9
    ratio = _against_plain(40_000, (32, 32), 32)
    yield f"thumbnails of 32 x 32: {ratio:.2f} times as fast as the plain loop", True


def _command(folder: str, many: int) -> tuple[float, int]:
    """Its time, and the most that all its processes held together."""
    arguments = [f"--arg=folder={folder}", f"--arg=length={many}", "--arg=side=32"]
    words = ["-m", "pytest_dataloader", "scan", f"{__name__}:Photos", f"--workers={_WORKERS}"]
    began, peak = time.perf_counter(), 0
    quiet = subprocess.DEVNULL
    process = psutil.Popen(
        [sys.executable, *words, *arguments], cwd=ROOT, stdout=quiet, stderr=quiet
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.2)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


def growth() -> Lines:
    with folder_of_photos(200_000, (32, 32)) as folder:
        short, long = _command(folder, 20_000), _command(folder, 200_000)
        # Starting the command would flatter the ratio, so the library's time is judged.
        few, all_ = Photos(folder, 20_000, 32), Photos(folder, 200_000, 32)
        took = statistics.median(
            seconds(lambda: _scan_all(all_)) / seconds(lambda: _scan_all(few)) for _ in range(3)
        )
    grown = (long[1] - short[1]) / MIB
    yield f"200,000 files against 20,000: {took:.1f} times the time", took <= 11
    yield f"the command: {long[0] / short[0]:.1f} times the time, {grown:.1f} MiB more", grown <= 20
