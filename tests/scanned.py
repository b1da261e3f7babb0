"""Datasets for the scan's tests. The commands import them by this file's path."""

import ctypes
import os
import time

import torch
from torch.utils.data import Dataset, IterableDataset


class Flawed(Dataset):
    """`flaws` maps an index to what is wrong there."""

    def __init__(self, length=100, flaws=None, pause=0.0):
        self.length, self.flaws, self.pause = length, flaws or {}, pause

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.pause:
            time.sleep(self.pause)
        sample = {"image": torch.zeros(3, 2, 2), "label": index}
        match self.flaws.get(index):
            case "error":
                raise OSError(f"record {index} is truncated")
            case "segfault":
                ctypes.string_at(0)
            case "exit":
                os._exit(3)
            case "hang":
                time.sleep(600)
            case "grey":
                sample["image"] = torch.zeros(1, 2, 2)
            case "nan":
                sample["image"][0, 0, 0] = float("nan")
            case "no label":
                del sample["label"]
        return sample


def six_flaws(length: int = 200_000):
    places = [length * share // 100 + 1 for share in (0, 20, 45, 60, 75, 99)]
    flaws = ["error", "segfault", "error", "hang", "error", "grey"]
    return Flawed(length, dict(zip(places, flaws, strict=True)))


class Generated(IterableDataset):
    def __init__(self, flaws=None, length=50):
        self.samples = Flawed(length, flaws)

    def __iter__(self):
        for position in range(len(self.samples)):
            yield self.samples[position]


class Mapped(Generated):
    """`map` goes on after an error, which a generator cannot."""

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class Texts(Dataset):
    """Each file holds a number. Every read also opens the file of labels."""

    def __init__(self, root: str):
        self.root = root
        self.names = sorted(set(os.listdir(root)) - {"labels"})

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        with (
            open(f"{self.root}/labels") as labels,
            open(f"{self.root}/{self.names[index]}") as file,
        ):
            return int(file.read()), labels.read()
