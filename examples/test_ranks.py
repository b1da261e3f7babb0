"""Loaders that go wrong only on several ranks, and their repairs."""

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = pytest.mark.dataloader(world_size=2, start="fork")
ROWS = range(65)


def sliced():
    """Rank 0 gets 33 rows, which is one batch more than the 32 of rank 1."""
    return DataLoader(ROWS[dist.get_rank() :: dist.get_world_size()], batch_size=4)


def sampled():
    return DataLoader(ROWS, batch_size=4, sampler=DistributedSampler(ROWS))


def test_one_rank_runs_out_first(dl):
    with dl.finds("uneven-ranks", match="rank 1: 8 batches"):
        dl.check(sliced)


@pytest.mark.dataloader(epochs=2)
def test_the_shuffle_needs_set_epoch(dl):
    with dl.finds("frozen-shuffle"):
        dl.check(sampled)
    dl.check(sampled, before_epoch=lambda loader, epoch: loader.sampler.set_epoch(epoch))
