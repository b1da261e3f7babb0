"""4 workers x 2 batches x 36.75 MiB is 294 MiB, yet 300M is too small: the loop holds two more."""

import pytest
import torch
from torch.utils.data import Dataset

pytestmark = pytest.mark.dataloader(shm="300M", start="fork")


class Images(Dataset):
    def __len__(self):
        return 64 * 12

    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index))


def test_four_workers_overflow(dl):
    with dl.finds("shm-exhausted", match=r"needs about 367\.\d MiB"):
        dl.check(Images(), batch_size=64, num_workers=4, prefetch_factor=2)


def test_two_workers_fit(dl):
    result = dl.check(Images(), batch_size=64, num_workers=2, prefetch_factor=2)
    assert result.shm.peak < 222 * 2**20
