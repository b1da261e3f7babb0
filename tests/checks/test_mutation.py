"""A dataset that changes its own data as it is read, and healthy ones that look like it."""

import random

import numpy as np
import pytest
import torch
from pasting import as_list, code_in, editor_fixture, values_of  # noqa: F401

TWO_EPOCHS = {"epochs": 2}
CENTRED = """
    import copy

    class Centred:
        def __init__(self):
            self.rows = np.arange(32.0).reshape(16, 2)

        def __len__(self):
            return 16

        def __getitem__(self, index):
            record = self.rows[index]
            # FIX
            record -= 1
            return record
"""


@pytest.mark.parametrize(("start", "persistent"), [("main", False), ("fork", True)])
def test_it_is_named_and_the_fix_works(run, find, editor, start, persistent):
    settings = {**TWO_EPOCHS, "persistent": persistent}
    found = find("dataset-mutated", editor.save(CENTRED).Centred(), start, settings)
    assert (found.culprits, found.indices, found.basis) == (["dataset.rows"], [0], "compared")
    mended = editor.save(CENTRED, fix=code_in(found)[0]).Centred()
    rows = values_of(run(mended, start, settings, step=as_list))
    assert rows == 2 * [[2 * n - 1, 2 * n] for n in range(16)]


def test_workers_that_hide_it_are_not_blamed(find, editor):
    found = find("dataset-mutated", editor.save(CENTRED).Centred(), "fork", TWO_EPOCHS)
    assert found.without_workers and "workers hide it" in found.text


class Halves(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index].div_(2)


class HalvesShared:
    def __init__(self):
        self.rows = torch.ones(4, 2).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index].div_(2)


@pytest.mark.parametrize(
    ("source", "start", "culprit"),
    [
        pytest.param(
            lambda: Halves(torch.ones(4, 2)), "spawn", "dataset.tensors[0]", marks=pytest.mark.slow
        ),
        (HalvesShared, "fork", "dataset.rows"),
    ],
)
def test_new_workers_inherit_writes_to_shared_tensors(find, source, start, culprit):
    found = find("dataset-mutated", source, start, TWO_EPOCHS)
    assert found.culprits == [culprit] and "workers hide it" not in found.text


TABLE = np.arange(64.0).reshape(16, 4)


class Stored:
    def __init__(self, read, make):
        self.read, self.data = read, make()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.read(self.data, index)


def annotations():
    return [{"box": [n + 1, 2, 3, 4], "label": n % 3} for n in range(16)]


def to_corners(data, index):
    box = data[index]["box"]
    box[2] += box[0]
    return torch.tensor(box)


def from_zero(data, index):
    data[index]["label"] -= 1
    return data[index]["label"]


def take_label(data, index):
    return data[index].pop("label", -1)


def cut_out(data, index):
    data[index, random.randrange(4)] = -1
    return data[index]


def flip(data, index):
    data[index] = data[index, ::-1].copy()
    return 2 * data[index]


def centre_a_global(data, index):
    TABLE[index] -= 1
    return TABLE[index]


def scale_in_the_cache(data, index):
    return data.setdefault(index, torch.ones(2)).mul_(2)


@pytest.mark.parametrize(
    ("read", "make", "culprit"),
    [
        (to_corners, annotations, "dataset.data"),
        (from_zero, annotations, "dataset.data"),
        (take_label, annotations, "dataset.data"),
        (cut_out, TABLE.copy, "dataset.data"),
        (flip, TABLE.copy, "dataset.data"),
        (scale_in_the_cache, dict, "dataset.data"),
        (centre_a_global, dict, f"{__name__}.TABLE"),
    ],
)
def test_each_way_to_spoil_a_record_is_named(find, read, make, culprit):
    assert find("dataset-mutated", Stored(read, make), "main", TWO_EPOCHS).culprits == [culprit]


class ByName:
    def __init__(self):
        self.names = [f"scene {n}" for n in range(5000)]
        self.points = {name: np.ones(3) for name in self.names}
        self.rng = np.random.default_rng()

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        points = self.points[self.names[index]]
        points += self.rng.normal(size=3)
        return points.copy()


def test_noise_that_piles_up_far_into_a_dataset(find):
    found = find("dataset-mutated", ByName(), "main", {**TWO_EPOCHS, "batches": 2}, shuffle=True)
    assert found.culprits == ["dataset.points"] and "piles up" in found.text


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, scale):
        self.rows, self.scale, self.epoch = TABLE.copy(), scale, 0

    def __iter__(self):
        self.epoch += 1
        np.random.default_rng(self.epoch).shuffle(self.rows)
        for row in self.rows:
            row *= self.scale
            yield row


def test_a_stream_may_shuffle_its_rows_but_not_change_them(run, find):
    assert find("dataset-mutated", Rows(2), "main", TWO_EPOCHS).culprits == ["dataset.rows"]
    assert run(Rows(1), "main", TWO_EPOCHS).findings == []


class Healthy:
    def __init__(self):
        self.cache, self.reads, self.rng = {}, [0] * 16, random.Random(0)

    def __len__(self):
        return 16


class FillsACache(Healthy):
    def __getitem__(self, index):
        return self.cache.setdefault(index, np.full(2, index))


class CachesAndAugments(FillsACache):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.rng.random()


class CountsEachSamplesReads(Healthy):
    def __getitem__(self, index):
        self.reads[index] += 1
        return np.full(2, index), self.reads[index]


class TellsOfAHit(FillsACache):
    def __getitem__(self, index):
        return "cache" if index in self.cache else "disk", super().__getitem__(index)


class TakesViewsInTurn(Healthy):
    def __getitem__(self, index):
        self.reads[index] += 1
        return np.full(2, index + self.reads[index] % 2)


class ShufflesItsPoints(Healthy):
    def __getitem__(self, index):
        points = self.cache.setdefault(index, np.arange(8) + index)
        np.random.shuffle(points)
        return points


class MixesWithEarlierSamples(Healthy):
    def __getitem__(self, index):
        self.cache[self.rng.randrange(8)] = np.full(2, index)
        return index + self.rng.choice([*self.cache.values()])


@pytest.mark.parametrize(
    "kind",
    [
        FillsACache,
        CachesAndAugments,
        CountsEachSamplesReads,
        TellsOfAHit,
        TakesViewsInTurn,
        ShufflesItsPoints,
        MixesWithEarlierSamples,
    ],
)
def test_a_look_alike_stays_silent(run, kind):
    result = run(kind(), "main", TWO_EPOCHS, shuffle=True)
    assert (result.findings, result.caveats) == ([], [])
