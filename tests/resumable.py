"""Loaders that save a state, healthy and broken, for the tests of `resume`."""

import itertools
import os
import random
import time
import uuid

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, **{"batch_size": 4, "num_workers": 2, **options})


def own_share(length):
    info = get_worker_info()
    return range(length) if info is None else range(info.id, length, info.num_workers)


def plain(row):
    return {"id": row}


def with_noise(row):
    return {"id": row, "noise": torch.rand(3), "at": time.time(), "pid": os.getpid()}


def only_noise(row):
    return row + torch.rand(3)


def with_a_coin(row):
    return row + torch.rand(3), random.random() < 0.5


def with_a_new_id(row):
    return {"id": uuid.uuid4().hex}


class Table:
    def __init__(self, form=plain, length=48):
        self.form, self.length = form, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.form(index)


class Drawn(Table):
    """Its data is never the same twice."""

    def __init__(self):
        super().__init__()
        self.rows = np.random.default_rng().random((48, 3))

    def __getitem__(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    """It is healthy with `off_by=0`."""

    def __init__(self, form=plain, length=48, off_by=0):
        self.form, self.length, self.off_by, self.position = form, length, off_by, 0

    def rows(self):
        return own_share(self.length)

    def __iter__(self):
        for row in self.rows()[self.position :]:
            self.position += 1
            yield self.form(row)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = max(0, state["position"] + self.off_by)


class Unseeded(Stream):
    """Each instance has an order of its own."""

    def __init__(self, saves_seed):
        super().__init__()
        self.saves_seed, self.seed = saves_seed, random.SystemRandom().getrandbits(32)

    def rows(self):
        rows = list(super().rows())
        random.Random(self.seed).shuffle(rows)
        return rows

    def state_dict(self):
        return super().state_dict() | ({"seed": self.seed} if self.saves_seed else {})

    def load_state_dict(self, state):
        vars(self).update(state)


class Thinned(Stream):
    """It drops other samples in every run."""

    def __iter__(self):
        return (sample for sample in super().__iter__() if random.SystemRandom().random() < 0.7)


class LocalNoise(Stream):
    """Its noise is the same in every unbroken run, and starts again after a resume."""

    def __init__(self, has_id):
        super().__init__()
        self.has_id = has_id

    def __iter__(self):
        rng = np.random.default_rng(self.rows()[0])
        for sample in super().__iter__():
            noisy = sample["id"] + rng.random(3)
            yield (sample["id"], noisy) if self.has_id else noisy


class NeverRewinds(Stream):
    start = 0

    def __iter__(self):
        self.position = self.start
        yield from super().__iter__()

    def load_state_dict(self, state):
        self.start = state["position"]


class Reshuffled(Stream):
    """It saves the rows that are left, and draws the next of them with `rng`."""

    def __init__(self, rng=None):
        super().__init__()
        self.rng, self.left = rng, None

    def __iter__(self):
        self.left = list(self.rows()) if self.left is None else self.left
        while self.left:
            yield plain(self.left.pop((self.rng or random).randrange(len(self.left))))
        self.left = None

    def state_dict(self):
        return {"left": self.left and tuple(self.left)}

    def load_state_dict(self, state):
        self.left = state["left"] and list(state["left"])


class Packed(Stream):
    """It packs documents of 7 tokens into samples of 10."""

    def __init__(self, saves_rest):
        super().__init__(lambda row: range(7 * row, 7 * row + 7), length=64)
        self.saves_rest, self.rest = saves_rest, ()

    def __iter__(self):
        for document in super().__iter__():
            self.rest += tuple(document)
            if len(self.rest) >= 10:
                sample, self.rest = self.rest[:10], self.rest[10:]
                yield torch.tensor(sample)

    def state_dict(self):
        return super().state_dict() | ({"rest": self.rest} if self.saves_rest else {})

    def load_state_dict(self, state):
        vars(self).update(state)


class Misspelt(Stream):
    def load_state_dict(self, state):
        self.position = state["postion"]


class Shuffler:
    """A sampler whose order follows from its epoch, which it counts itself."""

    def __init__(self, saved=("epoch", "position"), length=48):
        self.saved, self.length, self.state = saved, length, {"epoch": 0, "position": 0}

    def __len__(self):
        return self.length

    def __iter__(self):
        order = random.Random(self.state["epoch"]).sample(range(self.length), self.length)
        for index in order[self.state["position"] :]:
            self.state["position"] += 1
            yield index
        self.state.update(epoch=self.state["epoch"] + 1, position=0)

    def state_dict(self):
        return {name: self.state[name] for name in self.saved}

    def load_state_dict(self, state):
        self.state.update(state)


class Aliasing(Shuffler):
    def state_dict(self):
        return self.state


class Skipping:
    """A wrapper that counts its batches, and reads past that many when it resumes."""

    def __init__(self, dataset, off_by=0, change=None, **options):
        self.loader = DataLoader(dataset, batch_size=4, num_workers=2, **options)
        self.off_by, self.change, self.given = off_by, change, 0

    def __iter__(self):
        for batch in itertools.islice(self.loader, self.given, None):
            self.given += 1
            yield self.change(batch) if self.change else batch
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"] + self.off_by


class SavesItsIterator(Skipping):
    def state_dict(self):
        return {"given": self.given, "rest": (batch for batch in ())}


class AsksItsSampler(DataLoader):
    """Its sampler is ahead of the loop by what the workers have prefetched."""

    def state_dict(self):
        return self.sampler.state_dict()

    def load_state_dict(self, state):
        self.sampler.load_state_dict(state)


def doubled(batch):
    return {"id": 2 * batch["id"], "noise": torch.rand(len(batch["id"]))}
