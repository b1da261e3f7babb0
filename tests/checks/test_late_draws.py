"""Generators that draw only in a later part of a chained stream."""

import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info


def share(rows):
    info = get_worker_info()
    return rows[info.id :: info.num_workers] if info else rows


class Plain(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (torch.full((2,), float(row)) for row in share(self.rows))


class Noisy(Plain):
    def __init__(self, rows, mode):
        self.rows, self.mode, self.rng = rows, mode, random.Random(0)

    def __iter__(self):
        rows = list(self.rows)
        if self.mode == "seeds":
            self.rng.seed(int(torch.randint(2**31, ())))
        if self.mode == "buffer":
            rows = list(share(rows))
            while rows:
                yield torch.full((2,), float(rows.pop(self.rng.randrange(len(rows)))))
            return
        if self.mode == "turns":
            yield from share([torch.full((2,), row + self.rng.random()) for row in rows])
            return
        for row in share(rows):
            if self.mode == "by row":
                self.rng.seed(row)
            yield torch.full((2,), row + self.rng.random())


def chain(mode):
    return Plain(range(37)) + Noisy(range(100, 160), mode) + Plain(range(200, 400))


def test_a_copy_is_found_though_the_workers_come_to_it_at_different_places_in_a_batch(find):
    found = find("duplicate-randomness", chain("copied"), batch_size=8)
    assert found.culprits == ["dataset.datasets[0].datasets[1].rng"]
    assert "Seed in Noisy.__iter__" in found.fixes[0]


@pytest.mark.parametrize("mode", ["seeds", "buffer", "turns", "by row"])
def test_one_that_repeats_no_noise_passes(run, mode):
    assert run(chain(mode), batch_size=8).ok
