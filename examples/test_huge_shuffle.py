"""With shuffle=True each worker seems to cost gigabytes. It is the sampler's list, held once.

For the full size: EXAMPLE_SAMPLES=60000000 pytest examples/test_huge_shuffle.py
"""

import os

import pytest
from permutation_sampler import PermutationSampler
from torch.utils.data import Dataset

SAMPLES = int(os.environ.get("EXAMPLE_SAMPLES", 25_000_000))
within_the_limit = pytest.mark.dataloader(memory="768M", start="fork", batches=20)


class Dummy(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index


@within_the_limit
def test_the_index_list_is_blamed(dl):
    with dl.finds("memory-limit", match=r"RandomSampler.* \d\d bytes per index.*training process"):
        dl.check(Dummy(), batch_size=64, shuffle=True)


@within_the_limit
def test_the_permutation_sampler_fits(dl):
    dl.check(Dummy(), batch_size=64, sampler=PermutationSampler(SAMPLES))


@pytest.mark.parametrize("length", [0, 1, 17, 50_000])
def test_every_epoch_is_a_full_permutation(length):
    assert sorted(PermutationSampler(length)) == list(range(length))


def test_every_epoch_has_a_new_order():
    sampler = PermutationSampler(1000)
    assert sum(one == other for one, other in zip(sampler, sampler, strict=True)) < 20
