"""The plugin's cost, beside the same work done by hand."""

from __future__ import annotations

import importlib.metadata
import json
import statistics
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from torch.utils.data import DataLoader

import pytest_dataloader

from .common import Lines, project, python, seconds
from .data import Tensors, Unsendable

BY_HAND = """
import pytest
from torch.utils.data import DataLoader
from benchmarks.data import Tensors

CELLS = [(s, w, p) for s in ("fork", "spawn") for w in (1, 2, 4) for p in (1, 2, 4)]

@pytest.mark.parametrize("start, workers, prefetch", [(None, 0, None), *CELLS])
def test_it(start, workers, prefetch):
    options = dict(num_workers=workers, prefetch_factor=prefetch, multiprocessing_context=start)
    for batch in DataLoader(Tensors(64), batch_size=4, **options):
        pass
"""
WITH_PLUGIN = """
import pytest
from benchmarks.data import Tensors

@pytest.mark.dataloader(start="main,fork,spawn", workers=[1, 2, 4], prefetch=[1, 2, 4])
def test_it(dl):
    dl.check(Tensors(64), batch_size=4)
"""
ONE_TEST = """
from benchmarks.data import Tensors

def test_it(dl):
    dl.check(Tensors(64), batch_size=4)
"""
#: No run of the plugin can be quicker than this one.
ONLY_IMPORTS = """
import benchmarks.data

def test_it():
    pass
"""
#: Ten loaders, for the three default cells.
LOADERS = """
import pytest
from torch.utils.data import DataLoader
from benchmarks.data import Fields, Tensors

SHAPES = [(4,), (128,), (1, 28, 28), (3, 32, 32), (3, 64, 64)]
DATASETS = [kind(64, shape) for kind in (Tensors, Fields) for shape in SHAPES]

@pytest.mark.parametrize("dataset", DATASETS)
"""
SUITE_BY_HAND = f"""{LOADERS}\
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_it(dataset, start):
    options = dict(num_workers=2 if start else 0, multiprocessing_context=start)
    for batch in DataLoader(dataset, batch_size=4, **options):
        pass
"""
SUITE_WITH_PLUGIN = f"""{LOADERS}\
def test_it(dl, dataset):
    dl.check(dataset, batch_size=4, num_workers=2)
"""
#: Prints a run's seconds, and the test process's peak growth plus the run's own private memory.
ONE_RUN = """
import json, resource, sys, pytest_dataloader
from benchmarks.data import Tensors
def run(length, batches):
    settings = dict(start="fork", batches=batches, epochs=1)
    return pytest_dataloader.check(Tensors(length), {"batch_size": 4}, **settings)[0]
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
run(8, 2)
before = peak()
result = run(*map(int, sys.argv[1:]))
private = sum(each.uss for each in result.memory.processes)
print(json.dumps([result.seconds, peak() - before + private]))
"""
#: Prints a session's seconds. Python's own start and `import pytest` would only add noise.
ONE_SESSION = """
import sys, time, pytest
began = time.perf_counter()
assert pytest.main(sys.argv[1:]) == 0
print(time.perf_counter() - began)
"""
MIB = 2**20


def _pytest(test: str, *options: str, cells: int = 19) -> tuple[float, float]:
    """The sum of pytest's test times, and the wall time."""
    with project(test) as folder:
        wall = seconds(lambda: python("-m", "pytest", "--junitxml=j.xml", *options, folder=folder))
        cases = list(ElementTree.parse(folder / "j.xml").iter("testcase"))
    assert len(cases) == cells
    return sum(float(case.attrib["time"]) for case in cases), wall


def matrix() -> Lines:
    # A warm run is short, so one alone would measure the moment. They go around the long ones.
    warm_runs = [_pytest(WITH_PLUGIN)]
    tests, wall = _pytest(BY_HAND, "-p", "no:dataloader")
    warm_runs.append(_pytest(WITH_PLUGIN))
    cold, cold_wall = _pytest(WITH_PLUGIN, "--dl-spawn=cold", "--dl-epochs=1")
    warm_runs.append(_pytest(WITH_PLUGIN))
    warm_wall = statistics.median(each for _, each in warm_runs)
    text = f"19 cells with no option, by wall time: {wall / warm_wall:.1f} times faster"
    empty = statistics.median(
        _pytest(ONLY_IMPORTS, "-p", "no:dataloader", cells=1)[1] for _ in range(3)
    )
    text += f" ({warm_wall:.1f} s against {wall:.1f} s); one empty test is {wall / empty:.1f} times"
    yield text, wall / warm_wall >= 3.5
    _, short_wall = _pytest(WITH_PLUGIN, "--dl-epochs=1")
    yield f"the same with one epoch: {wall / short_wall:.1f} times faster", True
    text = f"19 cells, cold, with one epoch: {cold / tests:.2f} times the baseline"
    yield f"{text}; by wall time {cold_wall / wall:.2f}", cold / tests <= 1.15


def suite() -> Lines:
    def wall(test: str, *options: str) -> float:
        return _pytest(test, *options, cells=30)[1]

    warm_runs = [wall(SUITE_WITH_PLUGIN)]
    by_hand = wall(SUITE_BY_HAND, "-p", "no:dataloader")
    warm_runs += [wall(SUITE_WITH_PLUGIN) for _ in range(2)]
    warm = statistics.median(warm_runs)
    text = f"10 loaders in 3 cells with no option, by wall time: {by_hand / warm:.1f} times faster"
    yield f"{text} ({warm:.1f} s against {by_hand:.1f} s)", by_hand / warm >= 2.5
    short = wall(SUITE_WITH_PLUGIN, "--dl-epochs=1")
    yield f"the same with one epoch: {by_hand / short:.1f} times faster", True


def alone() -> Lines:
    """The templates start for only one spawn cell here."""

    def wall(*options: str) -> float:
        return _pytest(ONE_TEST, *options, cells=3)[1]

    ratio = statistics.median(wall() / wall("--dl-spawn=cold") for _ in range(3))
    yield f"one bare test: {ratio:.2f} times the time with cold spawn", ratio <= 1


def images() -> Lines:
    loader = DataLoader(Tensors(200 * 32, (3, 224, 224)), batch_size=32, num_workers=2)
    ratio = statistics.median(
        seconds(lambda: pytest_dataloader.check(loader, start="fork", epochs=1))
        / seconds(lambda: sum(1 for _ in loader))
        for _ in range(9)
    )
    yield f"200 image batches under fork: {ratio:.2f} times the plain loop", ratio <= 1.15


def feeder() -> Lines:
    delays = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            clock = Path(folder, "clock")
            source = [0, 1, Unsendable(clock)]
            (result,) = pytest_dataloader.run(source, {"batch_size": None}, start="fork")
            delays.append(time.time() - float(clock.read_text()))
            assert result.findings[0].code == "unpicklable-batch"
    yield f"a feeder thread's fault is diagnosed in at most {max(delays):.2f} s", max(delays) < 1


def startup() -> Lines:
    # Other plugins take far longer than this one, and vary by more than it takes.
    others = importlib.metadata.entry_points(group="pytest11").names - {"dataloader"}
    with project("def test_it(): pass") as folder:

        def one(*more: str) -> float:
            options = [f"-pno:{name}" for name in (*others, *more)]
            return float(python("-c", ONE_SESSION, *options, folder=folder).split()[-1])

        extra = 1000 * statistics.median(one() - one("dataloader") for _ in range(100))
    yield f"pytest's start-up takes {extra:.0f} ms more", extra <= 20


def _in_turns(turns: int, *sizes: tuple[int, int]) -> list[list[float]]:
    """For each length and number of batches: the median seconds and bytes of its runs."""
    rounds = [
        [json.loads(python("-c", ONE_RUN, *map(str, size))) for size in sizes] for _ in range(turns)
    ]
    return [
        [statistics.median(values) for values in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]


def huge() -> Lines:
    small, large = _in_turns(9, (60_000, 1000), (60_000_000, 1000))
    took, held = large[0] / small[0], large[1] / small[1]
    text = f"60 million indices against 60 thousand: time {took:.2f} times, memory {held:.2f} times"
    yield text, max(took, held) <= 1.2


def scaling() -> Lines:
    short, long = _in_turns(3, (10**6, 3000), (10**6, 30_000))
    took, grown = long[0] / short[0], (long[1] - short[1]) / MIB
    text = f"ten times the batches: {took:.1f} times the time, and {grown:.1f} MiB more memory"
    yield text, took <= 12 and grown <= 16
