"""Each reproducer of a fault that raises nothing is verified, and passes once the fault is gone."""

import subprocess
import sys

import pytest

HEADER = """\
import multiprocessing.util, os, subprocess, threading, time
import numpy as np
from torch.utils.data import DataLoader, IterableDataset
"""
#: By code: a loader with the fault, and the change that mends it.
FAULTS = {
    "length-mismatch": (
        """
class Evens:
    def __len__(self):
        return 16

    def __iter__(self):
        return iter(range(0, 16, 2))

def build():
    return DataLoader(list(range(16)), sampler=Evens())
""",
        ("return 16", "return 8"),
    ),
    "missing-samples": (
        """
def build():
    return DataLoader(list(range(4)), sampler=(n for n in range(4)))
""",
        ("(n for n in range(4))", "range(4)"),
    ),
    "aliased-samples": (
        """
class Reads:
    def __init__(self):
        self.buffer = np.zeros(2)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.buffer[:] = index
        return {"wave": self.buffer[:]}

def build():
    return DataLoader(Reads(), batch_size=4)
""",
        ("self.buffer[:]}", "self.buffer.copy()}"),
    ),
    "aliased-samples in a stream": (
        """
class Rows(IterableDataset):
    def __iter__(self):
        row = {}
        for number in range(8):
            row["label"] = number
            yield row

def build():
    return DataLoader(Rows(), batch_size=4)
""",
        ("yield row", "yield dict(row)"),
    ),
    "aliased-samples between batches": (
        """
import torch

OUT = torch.zeros(2)

def collate(samples):
    OUT[:] = torch.tensor(samples)
    return OUT[:]

def build():
    return DataLoader(list(range(32)), batch_size=2, collate_fn=collate)
""",
        ("return OUT[:]", "return OUT.clone()"),
    ),
    "dataset-mutated": (
        """
class Boxes:
    def __init__(self):
        self.records = [{"box": [n + 1, 5]} for n in range(8)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        box = self.records[index]["box"]
        box[1] += box[0]
        return np.array(box)

def build():
    return DataLoader(Boxes(), batch_size=2)
""",
        ('box = self.records[index]["box"]', 'box = list(self.records[index]["box"])'),
    ),
    "dataset-mutated by noise": (
        """
class Jittered:
    def __init__(self):
        self.points = np.zeros((8, 3))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        point += np.random.normal(size=3)
        return point

def build():
    return DataLoader(Jittered(), batch_size=2)
""",
        ("point += ", "point = point + "),
    ),
    "hang in a retry loop": (
        """
class Retries:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        while True:
            try:
                return {"label": index}["class"]
            except KeyError:
                time.sleep(1)

def build():
    return DataLoader(Retries())
""",
        ('["class"]', '["label"]'),
    ),
    "slow-shutdown": (
        """
def start(worker):
    threading.Thread(target=time.sleep, args=(99,), daemon=False).start()

def build():
    return DataLoader(list(range(4)), worker_init_fn=start)
""",
        ("daemon=False", "daemon=True"),
    ),
    "process-leak": (
        """
def start(worker):
    subprocess.Popen(["sleep", "40"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

def build():
    return DataLoader(list(range(4)), worker_init_fn=start)
""",
        ('subprocess.Popen(["sleep", "40"]', 'subprocess.run(["true"]'),
    ),
    "worker-crash": (
        """
def close(worker):
    if worker:
        os.abort()

def start(worker):
    multiprocessing.util.Finalize(None, close, args=(worker,), exitpriority=0)

def build():
    return DataLoader(list(range(4)), worker_init_fn=start)
""",
        ("os.abort()", "pass"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_the_script_fails_until_it_is_mended(project, name):
    source, (faulty, mended) = FAULTS[name]
    code, *_ = name.split()
    project.write(HEADER + source, "data.py")
    project.write("from data import build\ndef test_it(dl): dl.check(build)")
    # New workers hide a dataset that changes itself.
    options = {"dataset-mutated": ["--dl-start=main"], "hang": ["--dl-start=main", "--dl-stall=2"]}
    # In every run torch waits 5 s for each worker of each epoch that does not leave.
    options["slow-shutdown"] = ["--dl-start=fork", "--dl-workers=1", "--dl-epochs=1"]
    cell = options.get(code, ["--dl-start=fork"])
    project.pytest("--dl-epochs=2", *cell, "--dl-repro=out", "--dl-repro-budget=3")
    (found,) = project.runs[0]["findings"]
    assert (found["code"], found["reproducer"]["verified"]) == (code, True)
    script = project.path / found["reproducer"]["path"]
    assert faulty in script.read_text()
    script.write_text(script.read_text().replace(faulty, mended))
    subprocess.run([sys.executable, script], check=True, timeout=100)
