"""What the looks and the ledger cost, and whether the bare test is right on drawn pipelines."""

from __future__ import annotations

import json
import os
import statistics

from .common import ROOT, Lines, project, python, seconds

_BARE = """
from torch.utils.data import DataLoader, DistributedSampler
from benchmarks.data import Tensors

def test_plain(dl):
    dl.check(Tensors(256, (3, 32, 32)), batch_size=16, num_workers=2)

def test_distributed(dl):
    def build():
        data = Tensors(256, (3, 32, 32))
        sampler = DistributedSampler(data) if torch.distributed.is_initialized() else None
        return DataLoader(data, 16, sampler=sampler, num_workers=2)
    import torch.distributed
    dl.check(build)
"""
#: Prints a run's seconds, the bytes of its ledger, and how far the controller's peak has risen.
_STREAM = """
import json, pickle, resource, sys, torch
from pytest_dataloader.model.cell import cells_of
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.ledger import Rows
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import examine

class Feed(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        return ((row, row % 10) for row in range(start, self.length, step))

def run(length):
    settings = Settings().updated(dict(start="fork", epochs=1, batches="all"))
    return examine(Job(Feed(length), {"batch_size": 250}), *cells_of(settings), settings, Caller())
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
run(500)
before, examined = peak(), run(int(sys.argv[1]))
assert examined.result.ok and not examined.result.caveats
stored = sum(len(pickle.dumps(each)) for each in examined.trace.all(Rows))
print(json.dumps([examined.result.seconds, stored, peak() - before]))
"""
_PIPELINES = """
import functools, sys
from collections import Counter
from hypothesis import Phase, given, settings
from pipelines import CODES, Pipeline, pipelines

outcomes = Counter()
# A pipeline that is drawn again is not run again.
verdict = functools.cache(Pipeline.verdict)

@settings(max_examples=int(sys.argv[1]), derandomize=True, deadline=None, database=None,
          phases=[Phase.generate])
@given(pipelines())
def judge(pipeline):
    is_right = verdict(pipeline) == CODES[pipeline.fault]
    outcomes["faulty" if pipeline.fault else "healthy", is_right] += 1
    if not is_right:
        print(pipeline, "gave", verdict(pipeline))

judge()
print(*(outcomes[kind, is_right] for kind in ("faulty", "healthy") for is_right in (True, False)))
"""


def cost() -> Lines:
    off = "--dl-epochs=1", "--dl-world-size=1", "--dl-resume=off"
    with project(_BARE) as folder:

        def run(test: str, *options: str) -> float:
            return seconds(lambda: python("-m", "pytest", "-k", test, *options, folder=folder))

        for test in ("plain", "distributed"):
            bare, without = run(test), run(test, *off)
            yield (
                f"a {test} loader in 3 cells: {bare:.1f} s, and {without:.1f} s with no looks",
                True,
            )


def ledger() -> Lines:
    short, long = 20_000, 200_000
    runs = [[json.loads(python("-c", _STREAM, str(n))) for n in (short, long)] for _ in range(3)]
    took = statistics.median(more[0] / fewer[0] for fewer, more in runs)
    yield f"ten times the samples: {took:.1f} times the time", took <= 11
    stored, peak = ((runs[0][1][n] - runs[0][0][n]) / (long - short) for n in (1, 2))
    text = f"a sample of two fields: {stored:.0f} bytes, and {peak:.0f} while runs are compared"
    yield text, 0 < stored <= 100


def pipelines() -> Lines:
    """It takes most of an hour, so DRAWS may ask for fewer."""
    draws = os.environ.get("DRAWS", "2000")
    printed = python("-c", _PIPELINES, draws, PYTHONPATH=str(ROOT / "tests"))
    *wrong, counts = printed.splitlines()
    yield from ((line, False) for line in dict.fromkeys(wrong))
    found, missed, passed, false_alarms = map(int, counts.split())
    text = f"{found} faults found, {missed} missed; {passed} passed, {false_alarms} false alarms"
    yield text, not (missed or false_alarms)
