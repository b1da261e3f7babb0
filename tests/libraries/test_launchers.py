"""Scripts whose ranks other libraries start. Each rank imports its library, so these are slow."""

import importlib.util

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.dataloader(start="fork")]

ROWS = """
import os, sys, torch
from torch.utils.data import DataLoader, Dataset

FAULT = sys.argv[1]

class Rows(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if FAULT == "raise" and os.environ.get("LOCAL_RANK") == "1":
            raise KeyError("no such record")
        return torch.full((2,), float(index))
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)

if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[2], max_epochs=2, logger=False,
        enable_progress_bar=False, use_distributed_sampler=FAULT != "unsplit",
    )
    train = DataLoader(Rows(), batch_size=4, shuffle=True, num_workers=1)
    trainer.fit(Model(), train, DataLoader(Rows(), batch_size=8))
"""
ACCELERATE = """
import accelerate

if __name__ == "__main__":
    accelerator = accelerate.Accelerator(cpu=True)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    loader = DataLoader(Rows(), batch_size=4, shuffle=True, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(2):
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
    accelerator.end_training()
"""


def skip_without(library):
    """pytester would unload a library that the test imports, and torch does not survive that."""
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")


@pytest.fixture
def lightning(dl, project):
    skip_without("lightning")
    script = project.write(ROWS + LIGHTNING, "train.py")
    return lambda fault, strategy="ddp": dl.script(script, fault, strategy)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_a_healthy_lightning_script(lightning, strategy):
    result = lightning("none", strategy)
    assert (result.world_size, result.caveats) == (2, [])
    assert max(each.batches for each in result.loaders) == 16


@pytest.mark.dataloader(batches=3)
def test_lightning_saves_no_checkpoint_after_a_cut(lightning, project):
    result = lightning("none")
    assert "cut short after 3 batches" in result.caveats
    assert any(path.endswith(".ckpt") for path in result.dropped)
    assert list(project.path.rglob("*.ckpt")) == []


def test_an_error_in_lightnings_second_rank(dl, lightning):
    with dl.finds("dataset-error", match="raised KeyError.*rank 1 of 2"):
        lightning("raise")


def test_lightning_without_its_sampler(dl, lightning):
    with dl.finds("duplicate-samples", match="every rank reads the whole dataset"):
        lightning("unsplit")


@pytest.fixture
def accelerate(dl, project):
    skip_without("accelerate")
    script = project.write(ROWS + ACCELERATE, "train.py")
    # With no GPU, only this option has accelerate start ranks. Port 0 is any that is free.
    options = "--multi_gpu", "--num_processes=2", "--main_process_port=0", "--rdzv_backend=c10d"
    return lambda fault: dl.script(
        "accelerate.commands.launch", *options, script, fault, module=True
    )


def test_a_healthy_accelerate_script(accelerate):
    result = accelerate("none")
    assert (result.world_size, result.batches) == (2, 16)


def test_an_error_under_accelerate_launch(dl, accelerate):
    with dl.finds("dataset-error", match="raised KeyError.*rank 1 of 2"):
        accelerate("raise")
