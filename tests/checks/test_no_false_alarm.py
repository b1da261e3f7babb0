"""Healthy loaders, each written to trip one of the rules for silent faults."""

import itertools
import multiprocessing
import operator
import random
import time
import uuid

import numpy as np
import pytest
import torch
from loaders import share
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

MODULE_RNG = np.random.default_rng()


class Rows(Dataset):
    def __init__(self):
        self.rng, self.reads = random.Random(0), 0

    def __len__(self):
        return 48


class Stream(IterableDataset):
    def __init__(self):
        self.rng, self.done = random.Random(0), 0

    def mine(self, records):
        start, step = share()
        return itertools.islice(records, start, None, step)


class CountsItsReads(Rows):
    def __getitem__(self, index):
        self.reads += 1
        return index, self.reads


class NamesItsProcess(Rows):
    def __getitem__(self, index):
        return index, multiprocessing.current_process().name, uuid.uuid4().hex


class PicksAMirror(Rows):
    """The copied generator draws, but decides nothing in the data."""

    def __getitem__(self, index):
        self.rng.choice(["east", "west"])
        return index + torch.rand(2) / 10


class SeedsFromTheGlobal(Rows):
    def __getitem__(self, index):
        self.rng.seed(torch.randint(2**31, ()).item())
        return index + self.rng.random()


class NoiseByWorker(Rows):
    def __getitem__(self, index):
        return np.random.default_rng([share()[0], index]).random(2)


class SeedsTheGlobalByIndex(Rows):
    def __getitem__(self, index):
        np.random.seed(index)
        return np.random.rand(2)


class FewLabels(Rows):
    def __getitem__(self, index):
        return index % 2, random.random() < 0.01


class NumberedRandomSamples(Stream):
    def __iter__(self):
        return ((torch.rand(4), number) for number in range(40))


class OwnSeedOwnSamples(Stream):
    def __iter__(self):
        rng = random.Random(share()[0])
        return (rng.randrange(30) for _ in range(40))


class ShuffleBuffer(Stream):
    """Every worker shuffles its own shard with the same draws."""

    def __iter__(self):
        held, info = [], get_worker_info()
        self.rng.seed(info.seed - info.id if info else random.random())
        for record in self.mine(range(100_000)):
            held.append(record)
            if len(held) == 2000:
                yield held.pop(self.rng.randrange(2000))


class NumbersItsOwnSamples(Stream):
    def __iter__(self):
        return enumerate(self.mine(range(100, 140)))


class PacksTokens(Stream):
    def __iter__(self):
        tokens = [t for doc in self.mine(range(40)) for t in range(10 * doc, 10 * doc + 7)]
        return iter(torch.tensor(tokens[: len(tokens) // 16 * 16]).view(-1, 16))


class EqualShards(Stream):
    def __iter__(self):
        return (label for _ in self.mine(range(2)) for label in range(20))


class Resumes(Stream):
    def __iter__(self):
        for record in itertools.islice(self.mine(range(5000)), self.done, None):
            self.done += 1
            yield torch.tensor([record, record])


class DrawsWithReplacement(Stream):
    def __iter__(self):
        while True:
            yield random.randrange(20), time.time()


class OnlyOneWorkerReads(Stream):
    def __iter__(self):
        return iter(range(0 if share()[0] else 30))


class CyclesItsShard(Stream):
    def __iter__(self):
        return ((n, n % 3) for n in itertools.cycle(self.mine(range(12))))


def mix(samples):
    return torch.tensor(samples)[torch.randperm(len(samples))]


def seed_in_full(worker_id):
    get_worker_info().dataset.rng.seed(torch.initial_seed())
    np.random.seed(torch.initial_seed() % 2**32)


CUT = ["cut short after 40 batches", "of the stream were read", "not compared to its end"]
NO_FIELD, OTHER_SAMPLES = "no field identifies a sample", "workers give other samples than main"
#: Any other loader must pass with every comparison made.
CAVEATS = {
    NumberedRandomSamples: [NO_FIELD],
    OwnSeedOwnSamples: [OTHER_SAMPLES],
    ShuffleBuffer: [*CUT, NO_FIELD],
    NumbersItsOwnSamples: [OTHER_SAMPLES],
    PacksTokens: [OTHER_SAMPLES],
    EqualShards: ["1 of the 3 workers gave nothing"],
    Resumes: CUT,
    DrawsWithReplacement: [*CUT, NO_FIELD],
    OnlyOneWorkerReads: ["2 of the 3 workers gave nothing"],
    CyclesItsShard: CUT,
}


@pytest.mark.dataloader(spawn="warm", epochs=2, batches=40, start="fork,spawn", workers=3)
@pytest.mark.parametrize("kind", [*Rows.__subclasses__(), *Stream.__subclasses__()])
def test_healthy(dl, kind):
    caveats, expected = dl.check(kind(), batch_size=4).caveats, CAVEATS.get(kind, [])
    assert len(caveats) == len(expected) and all(map(operator.contains, caveats, expected)), caveats


@pytest.mark.dataloader(start="fork,spawn", spawn="warm", epochs=2)
def test_a_random_collate(dl):
    loader = DataLoader(CountsItsReads(), 4, collate_fn=mix, worker_init_fn=seed_in_full)
    result = dl.check(loader)
    assert (result.batches, result.caveats) == (24, [])


class RarelySkips(IterableDataset):
    def __iter__(self):
        start, step = share()
        return (n for n in range(start, 30, step) if random.random() > 0.015)


@pytest.mark.parametrize("seed", range(12))
def test_a_sample_that_is_dropped_by_chance(run, seed):
    assert run(RarelySkips(), settings={"seed": seed}, batch_size=4).ok


class UsesTheModules(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index + MODULE_RNG.random(2)


@pytest.mark.dataloader(start="fork,spawn", spawn="warm")
def test_a_module_level_generator_is_copied_only_by_fork(dl):
    with dl.finds("duplicate-randomness", match="MODULE_RNG", only="fork"):
        dl.check(UsesTheModules(), batch_size=4)
