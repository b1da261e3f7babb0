"""Several ranks: their cost beside torchrun's, and what is left when one of them is killed."""

from __future__ import annotations

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

from .common import GRACE, ROOT, Lines, project, python, seconds, tagged_processes

LOADER = """
from torch.utils.data import DataLoader, DistributedSampler
from benchmarks.data import Tensors

def build():
    dataset = Tensors(512, (3, 32, 32))
    return DataLoader(dataset, 16, sampler=DistributedSampler(dataset), num_workers=2)
"""
WITH_PLUGIN = f"""{LOADER}
def test_it(dl):
    dl.check(build)
"""
BY_HAND = f"""{LOADER}
import torch.distributed

torch.distributed.init_process_group("gloo")
for batch in build():
    pass
torch.distributed.destroy_process_group()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
#: Each trainer leaves a file that is named after its pid as soon as it runs the source.
KILLED_TEST = """
import os, time
from pathlib import Path
import pytest, torch.distributed as dist
from benchmarks.data import Tensors

def build():
    Path(f"rank-{dist.get_rank()}-{os.getpid()}").touch()
    return Tensors(10**6)

def step(batch):
    dist.barrier()

@pytest.mark.dataloader(world_size=3, shm="32M", spawn="warm", batches="all")
def test_it(dl):
    dl.check(build, batch_size=4, step=step)
"""
KILLS = 16


def speed() -> Lines:
    options = ["--dl-world-size=2", "--dl-start=fork", "--dl-epochs=1", "--dl-json=runs.json"]
    ratios, wall_ratios = [], []
    with project(WITH_PLUGIN) as folder:
        (folder / "train.py").write_text(BY_HAND)
        for _ in range(3):
            wall = seconds(lambda: python("-m", "pytest", *options, folder=folder))
            (run,) = json.loads((folder / "runs.json").read_text())["runs"]
            plain = seconds(
                lambda: python(*TORCHRUN, "--nproc-per-node=2", "train.py", folder=folder)
            )
            ratios.append(run["seconds"] / plain)
            wall_ratios.append(wall / plain)
    ratio, wall_ratio = statistics.median(ratios), statistics.median(wall_ratios)
    text = f"a fork cell with 2 ranks: {ratio:.2f} times torchrun's time"
    yield f"{text}; with pytest's own start {wall_ratio:.2f}", ratio <= 1


def kills() -> Lines:
    dice, left = random.Random(0), Counter[str]()
    for number in range(KILLS):
        # Three kills in four hit a rank, and the fourth hits pytest.
        rank = number % 4 if number % 4 < 3 else None
        left.update(_kill(rank, dice.choice(["fork", "spawn"]), dice.random() ** 2))
    text = ", ".join(f"{many} {what}" for what, many in left.items())
    yield f"a rank or pytest killed {KILLS} times: {text}", not left.total()


def _kill(rank: int | None, start: str, delay: float) -> dict[str, int]:
    tag, shm_before = uuid.uuid4().hex, set(os.listdir("/dev/shm"))
    with project(KILLED_TEST) as folder, tempfile.TemporaryDirectory() as temp:
        with subprocess.Popen(
            [sys.executable, "-m", "pytest", f"--dl-start={start}", "--dl-json=runs.json"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), "SOAK": tag, "TMPDIR": temp},
            stdout=subprocess.DEVNULL,
        ) as process:
            trainer = _trainer_of(rank or 0, folder, process)
            time.sleep(delay)
            os.kill(process.pid if rank is None else trainer, signal.SIGKILL)
        deadline = time.monotonic() + GRACE
        while tagged_processes(tag) and time.monotonic() < deadline:
            time.sleep(0.1)
        files = [*os.listdir(temp), *set(os.listdir("/dev/shm")) - shm_before]
        is_wrong = rank is not None and _blamed(folder) != [("worker-crash", rank)]
    return {
        "wrong verdicts": is_wrong,
        "leaked processes": tagged_processes(tag),
        "leaked files": len(files),
    }


def _trainer_of(rank: int, folder: Path, process: subprocess.Popen[bytes]) -> int:
    while not (mark := next(folder.glob(f"rank-{rank}-*"), None)):
        if process.poll() is not None:
            raise RuntimeError("pytest ended before its ranks began")
        time.sleep(0.005)
    return int(mark.name.rpartition("-")[2])


def _blamed(folder: Path) -> list[tuple[str, int]]:
    (run,) = json.loads((folder / "runs.json").read_text())["runs"]
    return [(found["code"], found["rank"]) for found in run["findings"]]
