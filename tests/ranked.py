"""Sources for several ranks, broken and healthy. Each rank calls one for itself."""

import itertools
import random
import uuid

import torch
import torch.distributed as dist
from loaders import Numbers, share
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset


def set_epoch(loader, epoch):
    loader.sampler.set_epoch(epoch)


def sampled(dataset, batch_size=4, drop_last=False, **options):
    sampler = DistributedSampler(dataset, drop_last=drop_last, **options)
    return DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last)


def split():
    return sampled(Numbers(32))


def padded():
    return sampled(Numbers(33))


def trimmed():
    return sampled(Numbers(37), drop_last=True)


def in_order():
    return sampled(Numbers(32), shuffle=False)


def unsplit():
    return DataLoader(Numbers(32), 4, shuffle=True)


def own_share(length=32):
    rows = range(dist.get_rank(), length, dist.get_world_size())
    return Subset(Numbers(length), rows)


def holds_its_share():
    return DataLoader(own_share(), 4, shuffle=True)


def one_row_over():
    return DataLoader(own_share(33), 4)


def split_twice():
    return sampled(own_share(64))


def long_and_split_twice():
    return sampled(range(dist.get_rank(), 80_001, dist.get_world_size()))


def own_file():
    """Stands for a file that each rank reads, so a group of one sees only the first."""
    return sampled([f"part {dist.get_rank()}, line {line}" for line in range(32)])


def names_its_rank():
    return sampled([(row, 1000 * dist.get_rank() + row) for row in range(8000)])


def made_up_by_rank():
    generator = torch.Generator().manual_seed(dist.get_rank())
    return sampled(torch.rand(32, 3, generator=generator))


def unseeded_names():
    return sampled([uuid.uuid4().hex for _ in range(32)])


def weighted():
    """Each rank draws from all the data, on purpose."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * 64, 32, generator=generator)
    return DataLoader(Numbers(64), 4, sampler=sampler)


def split_from_a_set():
    names = list({f"record-{number}" for number in range(32)})
    return DataLoader(names[dist.get_rank() :: dist.get_world_size()], 4)


class Augmented(Numbers):
    def __getitem__(self, index):
        return index, torch.rand(2)


def augmented():
    return sampled(Augmented(48))


def seeded_alike():
    torch.manual_seed(7)
    return augmented()


def seeded_by_rank():
    torch.manual_seed(7 + dist.get_rank())
    return augmented()


class Records(IterableDataset):
    """`deal` picks this process's records."""

    def __init__(self, deal, length=50):
        self.deal, self.length = deal, length
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def __iter__(self):
        records = itertools.islice(itertools.count(), self.length)
        return self.deal(self, records)


def by_worker_alone(self, records):
    worker, workers = share()
    return itertools.islice(records, worker, None, workers)


def by_shard(self, records):
    worker, workers = share()
    return itertools.islice(records, self.rank * workers + worker, None, self.world_size * workers)


def stream(deal, length=50):
    return lambda: DataLoader(Records(deal, length), 4)


class Shuffled(IterableDataset):
    def __init__(self):
        self.epoch = 0
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return by_shard(self, random.Random(self.epoch).sample(range(64), 64))


def shuffled_stream():
    return DataLoader(Shuffled(), 4)
