"""What `watch` adds to a loading-bound run, and how its memory and its files grow."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from pytest_dataloader.model.units import KIB, MIB

from .common import ROOT, Lines, python, seconds
from .scans import folder_of_photos

_WATCH = "-m", "pytest_dataloader", "watch", "--", sys.executable
_PHOTOS = """
import sys, torch
from benchmarks.scans import Photos

folder, *numbers = sys.argv[1:]
many, side, epochs = map(int, numbers)
loader = torch.utils.data.DataLoader(Photos(folder, many, side), batch_size=32, num_workers=2)
for epoch in range(epochs):
    for batch in loader:
        pass
"""
#: Each epoch has a new loader, new workers and an error that the loop catches.
_RESTLESS = """
import contextlib, sys, torch

class Rows:
    def __len__(self):
        return 501

    def __getitem__(self, index):
        return 1 // (500 - index)

for epoch in range(int(sys.argv[1])):
    with contextlib.suppress(ZeroDivisionError):
        for batch in torch.utils.data.DataLoader(Rows(), num_workers=1):
            pass
"""


def _against_plain(many: int, size: tuple[int, int], side: int, epochs: int) -> tuple[float, float]:
    """The ratio of whole commands, with their start, and the plain one's seconds."""
    with folder_of_photos(many, size) as folder:
        words = "-c", _PHOTOS, folder, str(many), str(side), str(epochs)
        pairs = [
            (seconds(lambda: python(*_WATCH, *words)), seconds(lambda: python(*words)))
            for _ in range(3)
        ]
    return statistics.median(watched / plain for watched, plain in pairs), pairs[-1][1]


def cost() -> Lines:
    ratio, plain = _against_plain(5000, (500, 375), 224, epochs=3)
    yield f"photos of 500 x 375: {ratio:.3f} times a plain run of {plain:.0f} s", ratio <= 1.05
    ratio, plain = _against_plain(40_000, (32, 32), 32, epochs=3)
    yield f"thumbnails of 32 x 32: {ratio:.3f} times a plain run of {plain:.0f} s", True


def _disk_use(folder: str) -> int:
    used = 0
    for path in Path(folder).glob("dl-*/**/*"):
        with contextlib.suppress(OSError):
            used += 512 * path.stat().st_blocks
    return used


def _peaks(epochs: int) -> tuple[int, int]:
    """Of the controller's, the reaper's and the trainer's memory together, and of the files."""
    memory = disk = 0
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "TMPDIR": folder, "PYTHONPATH": str(ROOT)}
        words = [sys.executable, *_WATCH, "-c", _RESTLESS, str(epochs)]
        process = psutil.Popen(words, env=variables, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                reapers = process.children()
                family = [process, *reapers, *(p for each in reapers for p in each.children())]
                memory = max(memory, sum(each.memory_info().rss for each in family))
            disk = max(disk, _disk_use(folder))
            time.sleep(0.1)
    assert process.returncode == 0
    return memory, disk


def growth() -> Lines:
    short, long = _peaks(20), _peaks(200)
    memory, disk = (more / less for more, less in zip(long, short, strict=True))
    what = "100,000 batches against 10,000"
    yield f"{what}: {memory:.3f} times the memory ({long[0] / MIB:.0f} MiB)", memory <= 1.02
    # The log holds what came since the controller last looked, and that varies with its timing.
    yield f"{what}: {disk:.2f} times the files ({long[1] / KIB:.0f} KiB)", disk <= 1.5
