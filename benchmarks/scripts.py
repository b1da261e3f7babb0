"""What protecting the user's files adds to the `script` command."""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

from .common import ROOT, Lines, project, python, seconds

_TRAINING = """
import torch

if __name__ == "__main__":
    data = torch.utils.data.TensorDataset(torch.zeros(50_000, 8))
    loader = torch.utils.data.DataLoader(data, batch_size=128, num_workers=2)
    for epoch in range(8):
        for batch in loader:
            pass
        torch.save({"epoch": epoch}, "model.pt")
"""
_RESTRICTED = str(ROOT / "tests" / "restricted.py")


def _ratio(folder: Path, system: str) -> float:
    def run(writes: str) -> float:
        words = "-m", "pytest_dataloader", "script", f"--writes={writes}", "train.py"
        return seconds(lambda: python(_RESTRICTED, system, sys.executable, *words, folder=folder))

    return statistics.median(run("discard") / run("keep") for _ in range(3))


def protection() -> Lines:
    with project("") as folder:
        (folder / "train.py").write_text(_TRAINING)
        for number in range(200):
            (folder / f"module_{number}.py").write_text("# A project has other files too.\n" * 200)
        for system, layer in (("root", "overlays"), ("no-mounts", "a shadow")):
            ratio = _ratio(folder, system)
            yield f"with {layer}: {ratio:.3f} times the time of writes=keep", ratio <= 1.05
