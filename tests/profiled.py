"""Loaders for `profile`. Each bottleneck is so large that a busy machine cannot hide it."""

import itertools
import os
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Rows:
    def __init__(self, work=None, length=64):
        self.work, self.length = work, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index if self.work is None else self.work(index)


def wait(index):
    time.sleep(0.005)  # <the network>
    return index


def waiting():
    return DataLoader(Rows(wait), 4, num_workers=1)


def computing():
    return DataLoader(Rows(lambda index: burn(0.005) or index), 4, num_workers=1)


def collate():
    return DataLoader(Rows(), 4, num_workers=1, collate_fn=lambda rows: burn(0.03) or rows)


def large_batches():
    clip = torch.zeros(2**21)
    return DataLoader(Rows(lambda index: clip, 128), 4, num_workers=1)


def stumble(index):
    if index == 50:
        with open(__file__):
            time.sleep(0.3)
    return index


def slow_samples():
    return DataLoader(Subset(Rows(stumble), range(10, 64)), 2, num_workers=1)


def start_up():
    return DataLoader(Rows(), 16, num_workers=1, worker_init_fn=slow_start)


def slow_start(worker):
    time.sleep(0.3)


def persistent():
    return DataLoader(
        Rows(wait, 16), 4, num_workers=1, worker_init_fn=slow_start, persistent_workers=True
    )


class Reusing(DataLoader):
    """Its workers start once, behind a sampler that never ends."""

    batches = None

    def __len__(self):
        return 4

    def __iter__(self):
        if self.batches is None:
            self.batches = super().__iter__()
        return itertools.islice(self.batches, len(self))


def reusing():
    endless = itertools.cycle(range(16))
    return Reusing(Rows(wait, 16), 4, sampler=endless, num_workers=1, worker_init_fn=slow_start)


def threaded():
    square = np.ones((500, 500))
    return DataLoader(Rows(lambda index: (square @ square)[0], 128), 4, num_workers=2)


class Unsharded(IterableDataset):
    def __iter__(self):
        return map(wait, range(32))


def unsharded():
    return DataLoader(Unsharded(), 4, num_workers=1)


def two_shards(index):
    if (worker := get_worker_info()) and worker.num_workers > 2:
        raise ValueError("fewer shards than workers")
    return wait(index)


def few_shards():
    return DataLoader(Rows(two_shards), 4, num_workers=1)


def late_error():
    return DataLoader(Rows(lambda index: index if index != 60 else os.stat("gone")), num_workers=1)
