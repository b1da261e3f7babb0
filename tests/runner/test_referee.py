"""The differential test: the plugin and plain torch must agree on pass or fail.

Each loader runs in the cells at which it is aimed. `ALL_CELLS=1` runs it in the others too.
"""

import multiprocessing
import os
import signal
import threading

import aimed
import loaders
import psutil
import pytest
import torch
from loaders import Numbers

from pytest_dataloader.child.trainer import repairs
from pytest_dataloader.model.cell import cells_of
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job, Surroundings
from pytest_dataloader.runner import baseline
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import examine
from pytest_dataloader.system import openmp

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("can_mount"),
]
AIMED = [(name, start) for name, case in aimed.LOADERS.items() for start in case.cells]
EVERY = [(name, start) for name in aimed.LOADERS for start in ("main", "fork", "spawn")]


def run_by_default(source, start, **settings):
    """As a test with no `start` setting runs this cell, so that the code's own choice stands."""
    chosen = Settings().updated({"spawn": "warm", "ignore": COMPARED, **settings})
    (cell,) = (each for each in cells_of(chosen) if each.id == start)
    job = Job(source, surroundings=Surroundings(chosen_start=baseline.chosen_start()))
    return examine(job, cell, chosen, Caller()).result


def verdict(result):
    return next((found.code for found in result.findings), None)


def skip_if_torch_differs(name):
    if name == "counter_of_the_fork_context":
        if not hasattr(multiprocessing.get_context("fork").Lock(), "_is_fork_ctx"):
            pytest.skip("this Python sends such a lock, and the worker crashes")
    if name == "threaded_workers_after_openmp" and torch.get_num_threads() < 2:
        pytest.skip("torch has one thread")


def hangs_or_tells_of_openmp(result):
    """With an OpenMP that cannot let its pool go, it depends on whether this process has one."""
    return verdict(result) == "hang" or "OpenMP" in result.caveats[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "start"), EVERY if os.environ.get("ALL_CELLS") else AIMED)
def test_the_referee_agrees(name, start):
    skip_if_torch_differs(name)
    case = aimed.LOADERS[name]
    if name == "threaded_workers_after_openmp" and start == "fork" and not openmp.release_pools():
        assert hangs_or_tells_of_openmp(run_by_default(case.build, start, **case.settings))
        return
    result = run_by_default(case.build, start, confirm=True, **case.settings)
    assert verdict(result) == case.cells.get(start, verdict(result))
    if result.referee != "agrees":
        # A warm worker's death reaches no handler of torch's, so whether it would is predicted.
        assert (result.referee, result.findings[0].basis) == ("unable", "predicted")
        assert run_by_default(case.build, start, confirm=True, spawn="cold").referee == "agrees"


@pytest.fixture
def as_in_a_test_with_dl():
    """Lets a loader be built in this process, and then undoes what building it did."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGALRM, signal.SIGUSR1)}
    start = multiprocessing.get_start_method(allow_none=True)
    children = set(psutil.Process().children())
    baseline.watch_start_method()
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    multiprocessing.set_start_method(start, force=True)
    for child in set(psutil.Process().children()) - children:
        if child.status() != psutil.STATUS_ZOMBIE and child.name() == "cat":
            child.kill()
    for child in multiprocessing.active_children():
        child.terminate()


@pytest.mark.parametrize(
    ("name", "start"), [each for each in AIMED if aimed.LOADERS[each[0]].in_test]
)
def test_a_loader_built_in_the_test_gets_the_same_verdict(as_in_a_test_with_dl, name, start):
    skip_if_torch_differs(name)
    case = aimed.LOADERS[name]
    result = run_by_default(case.build(), start, **case.settings)
    if name == "threaded_workers_after_openmp" and not openmp.release_pools():
        assert hangs_or_tells_of_openmp(result)
    else:
        assert verdict(result) == case.cells[start]


def test_a_repair_that_reaches_too_far_is_caught(monkeypatch):
    """One thread in the trainer hides the workers' hang, but not from the referee."""
    if not openmp.release_pools():
        pytest.skip("this OpenMP keeps the pool of earlier tests, which hangs the workers anyway")
    shed = repairs.shed_test_process
    monkeypatch.setattr(
        repairs, "shed_test_process", lambda filters: (shed(filters), torch.set_num_threads(1))
    )
    skip_if_torch_differs("threaded_workers_after_openmp")
    case = aimed.LOADERS["threaded_workers_after_openmp"]
    result = run_by_default(case.build, "fork", confirm=True, **case.settings)
    assert (result.referee, verdict(result)) == ("disagrees", "hang")
    assert "plain torch, in a new interpreter" in result.findings[0].text


def test_a_finding_that_the_referee_does_not_meet_stays(run, monkeypatch):
    monkeypatch.setattr(loaders, "ragged", loaders.missing)
    result = run(lambda: Numbers(at=0, fault=loaders.ragged), "main", {"confirm": True})
    assert (result.referee, result.findings[0].basis) == ("disagrees", "compared")
    assert result.caveats == ["the referee disagrees: plain torch passed after dataset-error"]


def test_the_referee_says_what_it_cannot_run(run):
    dataset = Numbers()
    dataset.lock = threading.Lock()
    result = run(dataset, "main", {"confirm": True})
    assert result.ok and result.referee == "unable" and "cannot be pickled" in result.caveats[0]


@pytest.mark.parametrize(
    ("source", "settings", "basis"),
    [
        (Numbers(at=1, fault=loaders.missing), {}, "observed"),
        (loaders.Blocks(), {"shm": "2M", "shm_backend": "tmpfs"}, "observed"),
        (loaders.Blocks(), {"shm": "2M", "shm_backend": "emulated"}, "predicted"),
        (loaders.Blocks(), {"memory": "20M"}, "predicted"),
        (loaders.Stream(sharded=False), {}, "compared"),
    ],
)
def test_each_finding_has_its_basis(run, source, settings, basis):
    assert [found.basis for found in run(source, settings=settings).findings] == [basis]


def test_a_source_that_cannot_be_called_twice_is_not_blamed(run, tmp_path):
    result = run(lambda: (tmp_path / "out").mkdir() or range(2), "main", {"confirm": True})
    assert result.ok and result.referee == "unable" and "FileExistsError" in result.caveats[0]
