"""Wrong verdicts, and whatever is left behind.

First come 500 cells under xdist with faults mixed in. Then pytest is killed again and again, while
it reduces a fault or verifies its reproducer. Last, one of several ranks is killed, or pytest.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

from . import ranks
from .common import GRACE, ROOT, Lines, project, python, tagged_processes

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

#: Each read of the bad file leaves a mark, so the marks tell how far the reproducer has got.
KILLED_TEST = """
import os, sys, time
import pytest, torch

class Prices(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        with open(f"data/{index}.txt") as file:
            text = file.read()
        if text == "4,5" and torch.utils.data.get_worker_info():
            # The mark's folder is no plain path, which would make it the script's data.
            with open(os.environ["MARKS"][1:], "a") as marks:
                marks.write("r" if "pytest" in sys.modules else "v")
            time.sleep(0.1)
            return float(text)
        return torch.zeros(4)

@pytest.mark.dataloader(start="fork", shm="8M", repro_data=True)
def test_it(dl):
    dl.check(Prices(), batch_size=4)
"""
#: A trial leaves the first mark, and a script the second.
MARKS = {"reducing": "r", "verifying": "v"}
KILLS = 18
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def _expected(nodeid: str) -> list[str]:
    code = nodeid.partition("[")[2].partition("-")[2].rpartition("-")[0].partition(".")[0]
    return [] if code == "ok" else [code]


def soak() -> Lines:
    yield from cells()
    yield from kills()
    yield from ranks.kills()


def cells() -> Lines:
    tag, mounts = uuid.uuid4().hex, Path("/proc/self/mounts")
    mounts_before, shm_before = set(mounts.read_text().splitlines()), set(os.listdir("/dev/shm"))
    with project(TEST) as folder:
        (temp := folder / "temp").mkdir()
        options = "-n", "2", "--dl-epochs=1", "--dl-json=runs.json", "--basetemp=base"
        python("-m", "pytest", *options, folder=folder, SOAK=tag, TMPDIR=str(temp))
        runs = json.loads((folder / "runs.json").read_text())["runs"]
        counts = [list(map(int, file.read_text().split())) for file in folder.glob("descriptors-*")]
        files = [*temp.iterdir(), *set(os.listdir("/dev/shm")) - shm_before]
    wrong = [
        r["nodeid"] for r in runs if [f["code"] for f in r["findings"]] != _expected(r["nodeid"])
    ]
    left = {
        "wrong verdicts": len(wrong),
        "leaked processes": tagged_processes(tag),
        "leaked descriptors": sum(max(0, each[-1] - each[0]) for each in counts),
        "leaked mounts": len(set(mounts.read_text().splitlines()) - mounts_before),
        "leaked files": len(files),
    }
    text = ", ".join(f"{many} {what}" for what, many in left.items())
    yield (
        f"{len(runs)} cells: {text} {wrong[:5] or ''}",
        len(runs) == 500 and not any(left.values()),
    )


def kills() -> Lines:
    dice, left, killed = random.Random(0), Counter[str](), Counter[str]()
    marks = _marks_of_a_whole_run()
    for number in range(KILLS):
        stage = list(MARKS)[number % len(MARKS)]
        sent = SIGNALS[number % len(SIGNALS)]
        # The cell's own run leaves the first mark.
        moments = [at for at, mark in enumerate(marks, 1) if mark == MARKS[stage] and at > 1]
        was_killed, found = _kill(dice.choice(moments), dice.random() / 5, sent)
        killed[stage] += was_killed
        left.update(found)
    stages = " and ".join(f"{many} times while {stage}" for stage, many in killed.items())
    text = ", ".join(f"{many} {what}" for what, many in left.items())
    yield f"pytest killed {stages}: {text}", killed.total() == KILLS and not left.total()


@contextlib.contextmanager
def _pytest(folder: Path, marks: Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    (folder / "data").mkdir()
    for index in range(32):
        (folder / "data" / f"{index}.txt").write_text("4,5" if index == 21 else "1.5")
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--dl-repro=out"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "MARKS": f"@{marks}", **variables},
        stdout=subprocess.DEVNULL,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        yield process


def _marks_of_a_whole_run() -> str:
    with project(KILLED_TEST) as folder, tempfile.NamedTemporaryFile("r") as marks:
        with _pytest(folder, Path(marks.name)) as process:
            process.wait()
        return marks.read()


def _kill(moment: int, delay: float, sent: int) -> tuple[bool, dict[str, int]]:
    """Signals pytest after that many marks. Returns whether that ended it, and what was left."""
    tag, mounts = uuid.uuid4().hex, Path("/proc/self/mounts")
    mounts_before, shm_before = set(mounts.read_text().splitlines()), set(os.listdir("/dev/shm"))
    with (
        project(KILLED_TEST) as folder,
        tempfile.TemporaryDirectory() as temp,
        tempfile.NamedTemporaryFile() as marks,
    ):
        with _pytest(folder, Path(marks.name), SOAK=tag, TMPDIR=temp) as process:
            while process.poll() is None and os.path.getsize(marks.name) < moment:
                time.sleep(0.01)
            time.sleep(delay)
            process.send_signal(sent)
        deadline = time.monotonic() + GRACE
        while tagged_processes(tag) and time.monotonic() < deadline:
            time.sleep(0.1)
        files = [*os.listdir(temp), *set(os.listdir("/dev/shm")) - shm_before]
        # No output is due before the script has been verified.
        outputs = list(folder.glob("out/*"))
    return process.returncode in (-sent, pytest.ExitCode.INTERRUPTED), {
        "leaked processes": tagged_processes(tag),
        "leaked mounts": len(set(mounts.read_text().splitlines()) - mounts_before),
        "leaked files": len(files),
        "unfinished outputs": len(outputs),
    }
