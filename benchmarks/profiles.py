"""Whether `profile` names a planted bottleneck, and how its choice compares with a full search."""

from __future__ import annotations

import itertools
import json
import statistics
import subprocess
import sys
import time
import warnings
from typing import Any

import torch

from . import bottlenecks
from .common import ROOT, Lines

PLANTED = {
    "decoding": "computing",
    "sleeping": "waiting",
    "collating": "collate",
    "huge_batches": "large-batches",
    "slow_sample": "slow-samples",
    "decoding_longer": "computing",
    "slow_sample_longer": "slow-samples",
}
#: The range that `profile` searches on a small machine, in steps of a factor of two or four.
_GRID = [(0, None), *itertools.product((1, 2, 4, 8, 16, 32), (1, 2, 8, 32))]
#: The largest batches are left out of the grid where they would need more than this.
_SHM = 2 * 2**30

Setting = tuple[int, int | None]


def _epoch(name: str, setting: Setting, step: float = 0.0) -> float:
    """The seconds of one epoch of plain torch."""
    own = getattr(bottlenecks, name)()
    workers, prefetch = setting
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = torch.utils.data.DataLoader(
            own.dataset,
            own.batch_size,
            collate_fn=own.collate_fn,
            num_workers=workers,
            prefetch_factor=prefetch,
        )
        began = time.perf_counter()
        for _ in loader:
            if step:
                time.sleep(step)
    return time.perf_counter() - began


def _profile(name: str, *options: str) -> Any:
    target = f"benchmarks.bottlenecks:{name}"
    words = [sys.executable, "-m", "pytest_dataloader", "profile", target, "--json", *options]
    return json.loads(subprocess.run(words, cwd=ROOT, capture_output=True, check=True).stdout)


def _grid_for(name: str) -> list[Setting]:
    own = getattr(bottlenecks, name)()
    batch = own.collate_fn([own.dataset[index] for index in range(own.batch_size)])
    return [each for each in _GRID if each[0] * (each[1] or 0) * batch.nbytes < _SHM]


def choices() -> Lines:
    for name, planted in PLANTED.items():
        began = time.perf_counter()
        made = _profile(name, f"--shm={_SHM}")
        taken = time.perf_counter() - began
        yield f"{name}: the bottleneck is {made['bottleneck']}", made["bottleneck"] == planted
        epochs = {setting: _epoch(name, setting) for setting in _grid_for(name)}
        best = min(epochs, key=epochs.__getitem__)
        chosen = made["best"]["workers"], made["best"]["prefetch"]
        # The least of many times is partly luck, so the two are timed again, by turns.
        rounds = 0 if chosen == best else 3
        pairs = [(_epoch(name, chosen), _epoch(name, best)) for _ in range(rounds)]
        ratio = statistics.median([ours / theirs for ours, theirs in pairs] or [1])
        yield f"{name}: {chosen} takes {ratio:.2f} times as long as the best, {best}", ratio <= 1.1
        share = taken / sum(epochs.values())
        yield f"{name}: {taken:.0f} s, which is {share:.2f} of the search", share <= 1 / 3


def waits() -> Lines:
    """The wait of a step is worked out from a run with no step, so it is held to a real one."""
    for name, step in (("sleeping", 0.004), ("slow_sample", 0.01)):
        made = _profile(name, "--workers=2", f"--step-ms={1000 * step}")
        (trial,) = (each for each in made["trials"] if each["workers"] == 2)
        batches = len(getattr(bottlenecks, name)())
        real = _epoch(name, (2, trial["prefetch"]), step)
        ratio = batches * (step + trial["wait"]) / real
        yield f"{name}: {ratio:.2f} times the epoch with a real step", 0.85 <= ratio <= 1.15
