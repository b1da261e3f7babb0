"""Faults that raise nothing."""

import itertools
import os
import random
import time

import loaders
import numpy as np
import pytest
import torch
from loaders import Noisy, Stream, share
from torch.utils.data import Dataset, IterableDataset

from pytest_dataloader.model.codes import COMPARED

BOTH = pytest.mark.parametrize("start", ["fork", "spawn"])
SCALE = 1


class Made(IterableDataset):
    def __init__(self, function):
        self.function, self.rng = function, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.function(self))


def floor_divided(_):
    start, step = share()
    return range(start * (25 // step), (start + 1) * (25 // step))


def endless_with_noise(_):
    return ((n + torch.rand(3) / 100, n) for n in itertools.count())


def shuffled_alike(self):
    while True:
        yield from self.rng.permutation(5000).tolist()


def same_noise(self):
    start, step = share()
    return (n + self.rng.random(2) / 10 for n in itertools.count(start, step))


def seeded_in_iter(_):
    start, step = share()
    np.random.seed(0)
    return (n + np.random.rand(2) / 10 for n in range(start, 64, step))


def packed_but_unsharded(_):
    return torch.arange(30).split(4 + share()[1])


def scaled(_):
    start, step = share()
    return ((n, n * SCALE) for n in range(start, 20, step))


class Masking:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, samples):
        return torch.tensor(samples) * torch.from_numpy(self.rng.random(len(samples)))


class TwoKindsOfNoise(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index) + random.random() / 10


def by_worker_id(worker_id):
    torch.utils.data.get_worker_info().dataset.rng.seed(worker_id)


class Filtering(Dataset):
    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return [index for index in indices if index != 5]


class Scaled(Dataset):
    epoch = 0

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index * SCALE + 100 * self.epoch


def set_epoch(loader, epoch):
    loader.dataset.epoch = epoch


class Seeking(Dataset):
    def __init__(self, path):
        path.write_bytes(bytes(range(64)))
        self.file = path.open("rb", buffering=0)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.01)
        return self.file.read(1)


@BOTH
@pytest.mark.parametrize("length", [24, 5000, None])
def test_an_unsharded_stream(find, start, length):
    find("duplicate-samples", Stream(length, sharded=False), start, {"batches": 30}, batch_size=4)


@pytest.mark.parametrize("function", [endless_with_noise, shuffled_alike])
def test_an_endless_unsharded_stream_with_randomness(run, function):
    (found,) = run(Made(function), settings={"batches": 20}, batch_size=4).findings
    assert found.code in ("duplicate-samples", "duplicate-randomness")


def test_repeats_inside_ready_made_batches(find):
    assert (
        "60 samples arrived"
        in find("duplicate-samples", Made(packed_but_unsharded), batch_size=None).text
    )


def test_a_lost_remainder(find):
    assert "sample = 24" in find("missing-samples", Made(floor_divided), batch_size=4).text


def test_stop_iteration_and_short_batches(find):
    dataset = loaders.Numbers(at=5, fault=iter(()).__next__)
    assert find("missing-samples", dataset).indices == [5]
    assert find("missing-samples", Filtering(), "main", batch_size=4).indices == [4, 5, 6, 7]


@BOTH
@pytest.mark.parametrize("kind", [Noisy, TwoKindsOfNoise])
def test_a_stored_generator(run, find, start, kind):
    assert find("duplicate-randomness", kind(), start, batch_size=4).culprits == ["dataset.rng"]
    assert run(kind(), start, batch_size=4, worker_init_fn=loaders.reseed).ok


def test_a_stored_generator_in_an_endless_stream(find):
    found = find("duplicate-randomness", Made(same_noise), settings={"batches": 20}, batch_size=4)
    assert found.culprits == ["dataset.rng"]


def test_a_constant_seed_inside_the_stream(find):
    assert "numpy.random" in find("duplicate-randomness", Made(seeded_in_iter), batch_size=4).text


@pytest.mark.parametrize("source", [range(1, 33), Stream(64)])
def test_a_generator_in_collate_fn(find, source):
    found = find("duplicate-randomness", source, batch_size=4, collate_fn=Masking())
    assert found.culprits == ["collate_fn.rng"]


@BOTH
def test_the_same_seed_in_every_epoch(run, find, start):
    options = {"batch_size": 4, "shuffle": True, "worker_init_fn": by_worker_id}
    assert find("frozen-randomness", Noisy(), start, {"epochs": 2}, **options).culprits == [
        "dataset.rng"
    ]
    assert run(Noisy(), start, {"epochs": 2, "persistent": True}, **options).ok


@pytest.mark.parametrize("source", [Scaled(), Made(scaled)])
def test_a_global_that_spawn_loses(run, find, monkeypatch, source):
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert find("data-mismatch", source, "spawn").culprits == [f"{__name__}.SCALE"]
    assert run(source, "fork").ok


def test_a_shared_file_position(find, tmp_path):
    found = find("data-mismatch", lambda: Seeking(tmp_path / "records"), batch_size=8)
    assert found.culprits == ["dataset.file"]


@BOTH
def test_stale_workers(run, find, start):
    settings = {"epochs": 2, "persistent": True}
    found = find("stale-worker-state", Scaled(), start, settings, before_epoch=set_epoch)
    assert "dataset.epoch: 0 -> 1" in found.text
    assert run(Scaled(), start, {"epochs": 2}, before_epoch=set_epoch).ok


def test_a_type_that_cannot_be_compared_is_a_caveat(run):
    result = run([object(), object()], collate_fn=len)
    assert result.caveats == ["sample (object) cannot be compared"]


class Logged(Noisy):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def __len__(self):
        return 2400

    def __getitem__(self, index):
        with open(self.path, "a") as log:
            log.write(f"{os.getpid()} {SCALE}\n")
        return super().__getitem__(index)


def test_extra_runs_are_bounded_and_can_be_turned_off(run, tmp_path):
    def reads(name, settings):
        run(Logged(tmp_path / name), settings=settings, batch_size=8, worker_init_fn=loaders.reseed)
        return len((tmp_path / name).read_text().splitlines())

    assert reads("off", {"ignore": COMPARED}) == 2400
    assert 2400 < reads("on", {}) < 3300


def test_a_healthy_loader_starts_its_spawn_workers_once(run, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 3)  # only spawned workers log the 1
    assert run(Logged(tmp_path / "log"), "spawn", batch_size=8, worker_init_fn=loaders.reseed).ok
    lines = set((tmp_path / "log").read_text().splitlines())
    assert sum(line.endswith(" 1") for line in lines) == 2
