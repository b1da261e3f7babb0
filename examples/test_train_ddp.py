"""An unchanged DDP script under the real torchrun: one that forgets set_epoch, and its repair."""

from pathlib import Path

import pytest

# Each run starts torchrun and two interpreters, so these are left out unless -m slow is given.
pytestmark = [pytest.mark.slow, pytest.mark.dataloader(start="fork")]

SCRIPT = Path(__file__).with_name("train_ddp.py")


def test_every_epoch_has_one_order(dl):
    with dl.finds("frozen-shuffle", match="set_epoch"):
        dl.script(SCRIPT, nproc_per_node=2)


def test_set_epoch_mends_it(dl):
    result = dl.script(SCRIPT, "--set-epoch", nproc_per_node=2)
    assert (result.world_size, result.batches) == (2, 8)
