"""The reader's own datasets, which the tests of `docs/libraries.md` import."""

from pathlib import Path

import numpy as np
from torch.utils.data import Dataset, IterableDataset


class Arrays(Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).rglob("*.npy"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index])


class Unsplit(IterableDataset):
    """Nothing divides it between workers."""

    def __init__(self, folder):
        self.paths = sorted(Path(folder).rglob("*.npy"))

    def __iter__(self):
        return map(np.load, self.paths)


class Texts(Dataset):
    def __init__(self, folder, tokenizer):
        self.paths, self.tokenizer = sorted(Path(folder).glob("*.txt")), tokenizer

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.tokenizer(self.paths[index].read_text("utf-8"))
