"""Two epochs in a real trainer, with batches of 16 MiB: `python train.py LIBRARY [RUNS]`.

It knows nothing of the plugin. Each run has a process of its own, forked after the imports.
"""

from __future__ import annotations

import importlib
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

BATCH, EPOCHS, STEP_SECONDS = 4, 2, 0.04


class Volumes:
    def __init__(self, batches: int) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return self.batches * BATCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": torch.full((1024, 1024), float(index))}


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x: Any) -> dict[str, Any]:
        time.sleep(STEP_SECONDS)
        return {"loss": (self.weight * x[:, 0, 0].clone()).mean()}


def loader(batches: int) -> Any:
    return DataLoader(Volumes(batches), batch_size=BATCH, num_workers=2, prefetch_factor=2)


def with_lightning(lightning: Any) -> None:
    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch)["loss"]

        def validation_step(self, batch: Any) -> None:
            self.model(**batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=EPOCHS, val_check_interval=0.5, **quiet)
    trainer.fit(Module(), loader(16), loader(8))


def with_accelerate(accelerate: Any) -> None:
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(16))
    for _ in range(EPOCHS):
        for batch in batches:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()


def with_transformers(transformers: Any) -> None:
    arguments = transformers.TrainingArguments(
        output_dir="out",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=4,
        dataloader_num_workers=2,
        dataloader_prefetch_factor=2,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.Trainer(Model(), arguments, train_dataset=Volumes(16)).train()


def main(name: str, runs: str = "") -> None:
    train: Callable[[Any], None] = globals()[f"with_{name}"]
    library = importlib.import_module(name)
    if not runs:
        train(library)
        return
    # transformers imports its parts at their first use.
    getattr(library, "Trainer", None)
    for _ in range(int(runs)):
        process = multiprocessing.get_context("fork").Process(target=train, args=(library,))
        process.start()
        # A full /dev/shm can also be a hang.
        process.join(120)
        print("trained" if process.exitcode == 0 else "failed", flush=True)
        process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
