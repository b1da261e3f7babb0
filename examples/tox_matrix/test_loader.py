import torch
from torch.utils.data import DataLoader, TensorDataset


def build_loader():
    images = TensorDataset(torch.zeros(64, 3, 64, 64), torch.arange(64))
    return DataLoader(images, batch_size=8, shuffle=True, num_workers=2)


def test_loads(dl):
    dl.check(build_loader)
