"""The reader's own PyG dataset, which keeps each graph in a file."""

from pathlib import Path

import torch
from torch_geometric.data import Dataset


class Graphs(Dataset):
    def len(self):
        return len(list(Path(self.root).glob("*.pt")))

    def get(self, index):
        return torch.load(Path(self.root, f"{index}.pt"), weights_only=False)
