"""500 cells under xdist with faults mixed in: wrong verdicts, and whatever is left behind."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path

import psutil

from .common import Lines, project, python

TEST = """
import ctypes, os, random, signal, threading, time
import psutil, pytest
from benchmarks.data import Tensors

def kill_soon():
    threading.Timer(random.random() / 20, os.kill, (os.getpid(), signal.SIGKILL)).start()
    time.sleep(0.2)

FAULTS = {
    "ok": lambda: None,
    "dataset-error": lambda: 1 / 0,
    "worker-crash": lambda: ctypes.string_at(0),
    "worker-crash.killed": kill_soon,
    "hang": lambda: time.sleep(600),
    "shm-exhausted": lambda: None,
}

class Faulty(Tensors):
    def __getitem__(self, index):
        if index == self.at:
            FAULTS[self.fault]()
        return super().__getitem__(index)

@pytest.fixture(autouse=True)
def descriptors():
    yield
    with open(f"descriptors-{os.getpid()}", "a") as file:
        print(psutil.Process().num_fds(), file=file)

dice = random.Random(0)
MIX = dice.choices(list(FAULTS), [10, 3, 3, 3, 1, 4], k=250)

@pytest.mark.dataloader(start="fork,spawn", spawn="warm", shm="4M", stall=2)
@pytest.mark.parametrize("fault, at", [(fault, dice.randrange(32)) for fault in MIX])
def test_it(dl, fault, at):
    dataset = Faulty(32, (2**17 if fault == "shm-exhausted" else 4,))
    dataset.fault, dataset.at = fault, at
    dl.run(dataset, batch_size=4)
"""


def _expected(nodeid: str) -> list[str]:
    code = nodeid.partition("[")[2].partition("-")[2].rpartition("-")[0].partition(".")[0]
    return [] if code == "ok" else [code]


def soak() -> Lines:
    tag, mounts = uuid.uuid4().hex, Path("/proc/self/mounts")
    mounts_before, shm_before = set(mounts.read_text().splitlines()), set(os.listdir("/dev/shm"))
    with project(TEST) as folder:
        (temp := folder / "temp").mkdir()
        options = "-n", "2", "--dl-json=runs.json", "--basetemp=base"
        python("-m", "pytest", *options, folder=folder, SOAK=tag, TMPDIR=str(temp))
        runs = json.loads((folder / "runs.json").read_text())["runs"]
        counts = [list(map(int, file.read_text().split())) for file in folder.glob("descriptors-*")]
        files = [*temp.iterdir(), *set(os.listdir("/dev/shm")) - shm_before]
    wrong = [
        r["nodeid"] for r in runs if [f["code"] for f in r["findings"]] != _expected(r["nodeid"])
    ]
    environments = [each.info["environ"] or {} for each in psutil.process_iter(["environ"])]
    left = {
        "wrong verdicts": len(wrong),
        "leaked processes": sum(each.get("SOAK") == tag for each in environments),
        "leaked descriptors": sum(max(0, each[-1] - each[0]) for each in counts),
        "leaked mounts": len(set(mounts.read_text().splitlines()) - mounts_before),
        "leaked files": len(files),
    }
    text = ", ".join(f"{many} {what}" for what, many in left.items())
    yield (
        f"{len(runs)} cells: {text} {wrong[:5] or ''}",
        len(runs) == 500 and not any(left.values()),
    )
