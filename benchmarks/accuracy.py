"""Whether the emulated backend and the sizer agree with a real tmpfs."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from typing import Any

import pytest_dataloader
from pytest_dataloader.model.codes import COMPARED

from .common import Lines
from .data import Fields, Ragged, Table, Tensors, Views, pad, share_by_name

IMAGE = (3, 128, 128)
LOADERS: list[tuple[str, Any, dict[str, Any]]] = [
    ("fork", Tensors(256, IMAGE), {"batch_size": 16, "num_workers": 1, "prefetch_factor": 1}),
    ("fork", Tensors(256, IMAGE), {"batch_size": 16, "num_workers": 2}),
    ("fork", Tensors(256, IMAGE), {"batch_size": 16, "num_workers": 4}),
    ("spawn", Tensors(256, IMAGE), {"batch_size": 8, "num_workers": 2, "prefetch_factor": 4}),
    ("forkserver", Tensors(128, IMAGE), {"batch_size": 16, "num_workers": 1}),
    ("fork", Tensors(40, IMAGE), {"batch_size": 16, "num_workers": 4}),
    ("fork", Tensors(128, IMAGE), {"batch_size": 8, "worker_init_fn": share_by_name}),
    ("fork", Tensors(64, IMAGE), {"batch_size": 8, "collate_fn": list}),
    ("fork", Tensors(64, (16,)), {"batch_size": 4}),
    ("spawn", Fields(128, IMAGE), {"batch_size": 8, "persistent_workers": True}),
    ("fork", Ragged(96, (20_000,)), {"batch_size": 3, "collate_fn": pad, "shuffle": True}),
    ("fork", Views(16, (2**19,)), {"batch_size": None}),
    ("spawn", Table(64, IMAGE), {"batch_size": 4}),
]
KIB = 1024


def _run(start: str, dataset: Any, arguments: dict[str, Any], **settings: Any) -> Any:
    options = {"start": start, "spawn": "warm", "ignore": COMPARED, **settings}
    return pytest_dataloader.run(dataset, arguments, **options)[0]


def _smallest_that_passes(start: str, dataset: Any, arguments: dict[str, Any], guess: int) -> int:
    low, high = guess // 2, 2 * guess
    while high - low > max(4 * KIB, guess // 500):
        middle = (low + high) // (8 * KIB) * 4 * KIB
        if middle <= low:
            break
        passes = _run(start, dataset, arguments, shm=middle, shm_backend="tmpfs").ok
        low, high = (low, middle) if passes else (middle, high)
    return high


def peaks() -> Lines:
    for start, dataset, arguments in LOADERS:
        real, emulated = (
            _run(start, dataset, arguments, shm="4G", shm_backend=backend).shm.peak
            for backend in ("tmpfs", "emulated")
        )
        minimum = pytest_dataloader.size(
            dataset, arguments, start=start, shm_backend="emulated", epochs=1
        ).minimum
        smallest = _smallest_that_passes(start, dataset, arguments, real)
        agrees = abs(emulated - real) <= max(0.02 * real, 256 * KIB)
        yield (
            f"{type(dataset).__name__:8}{start:11}tmpfs peak {real / KIB:8,.0f} KiB, emulated "
            f"{(emulated - real) / KIB:+.0f} KiB; minimum {minimum / smallest:.3f} of the smallest",
            agrees and abs(minimum / smallest - 1) <= 0.05,
        )


def edge() -> Lines:
    loader = LOADERS[1]
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count() or 1):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        for backend in ("tmpfs", "emulated"):
            peak = _run(*loader, shm="4G", shm_backend=backend).shm.peak
            above, below = (
                [_run(*loader, shm=int(peak * share), shm_backend=backend) for _ in range(20)]
                for share in (1.03, 0.97)
            )
            passed = sum(result.ok for result in above)
            failed = sum(
                [each.code for each in result.findings] == ["shm-exhausted"] for result in below
            )
            text = (
                f"{backend}, all cores busy: {passed} of 20 pass at +3%, {failed} of 20 fail at -3%"
            )
            yield text, passed == failed == 20
