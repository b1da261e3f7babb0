"""Datasets for the tests, at module level so that spawned workers can import them."""

import ctypes
import itertools
import os
import random
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

MIB = 2**20


def share():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Numbers(Dataset):
    """Calls `fault()` at one index."""

    def __init__(self, length=8, at=None, fault=None):
        self.length, self.at, self.fault = length, at, fault

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.at:
            return self.fault()
        return torch.tensor([index, index + 1])


def missing():
    raise FileNotFoundError("no such record")


def segfault():
    ctypes.string_at(0)


def sleep():
    time.sleep(600)


def leave():
    os._exit(7)


def ragged():
    return torch.zeros(5, dtype=torch.int64)


class Blocks(Dataset):
    def __init__(self, size=MIB, length=24):
        self.size, self.length = size, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), index % 256, dtype=torch.uint8)


def stack(samples):
    """Makes the batch in private memory, so that the feeder thread must move it."""
    return torch.stack(samples)


class Stream(IterableDataset):
    def __init__(self, length=24, sharded=True):
        self.length, self.sharded = length, sharded

    def __iter__(self):
        start, step = share() if self.sharded else (0, 1)
        return itertools.islice(itertools.count(), start, self.length, step)


class Noisy(Dataset):
    def __init__(self):
        self.rng = random.Random(1)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index + self.rng.random() / 10


def reseed(worker_id):
    info = get_worker_info()
    info.dataset.rng.seed(info.seed)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.running = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.running)
