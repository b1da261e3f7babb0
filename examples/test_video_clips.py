"""Clips of 121 frames, 22.7 MiB each, and three ways to make them fit in 160M."""

import pytest
import torch
from torch.utils.data import Dataset

pytestmark = pytest.mark.dataloader(shm="160M", start="fork")


class Clips(Dataset):
    def __init__(self, frames=121):
        self.frames = frames

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"video": torch.full((self.frames, 3, 256, 256), index, dtype=torch.uint8)}


def test_overflows(dl):
    with dl.finds("shm-exhausted", match=r"batch\['video'\], \[1, 121, 3, 256, 256\]"):
        dl.check(Clips(), num_workers=4, prefetch_factor=2)


def test_fewer_workers_fit(dl):
    dl.check(Clips(), num_workers=2, prefetch_factor=2)


def test_less_prefetch_fits(dl):
    dl.check(Clips(), num_workers=4, prefetch_factor=1)


def test_fewer_frames_fit(dl):
    dl.check(Clips(frames=49), num_workers=4, prefetch_factor=2)
