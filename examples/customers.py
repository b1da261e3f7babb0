"""Four customer records, of which one may be missing."""

import torch
from torch.utils.data import Dataset


class Customers(Dataset):
    def __init__(self, missing=None):
        self.missing = missing

    def __len__(self):
        return 4

    def __getitem__(self, index):
        path = f"data/customer_{index + 1:03}.pt"
        if index == self.missing:
            raise FileNotFoundError(f"missing training sample: {path}")
        return torch.full((3,), float(index))
