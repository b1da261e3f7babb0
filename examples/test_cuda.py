"""CUDA from a worker. No GPU is needed: without one, the move is simulated."""

import torch
from torch.utils.data import Dataset


class Points(Dataset):
    def __init__(self, device):
        self.device = device

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((3,), float(index)).to(self.device)


def test_moving_in_the_dataset_is_caught(dl):
    with dl.finds("cuda-in-worker", match="__getitem__", only=["fork", "spawn", "forkserver"]):
        dl.check(Points("cuda"), batch_size=2)


def test_moving_in_the_training_step_is_fine(dl):
    result = dl.check(Points("cpu"), batch_size=2, step=lambda batch: batch.to("cuda").is_cuda)
    assert result.steps == [True] * 4
