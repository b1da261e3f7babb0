"""Loaders that are not torch's: black boxes, and those that an adapter opens up."""

import multiprocessing
import os
import re
import threading
import time
from pathlib import Path

import pooled
import pytest
import torch
import torch.distributed as dist
from pooled import Pooled

import pytest_dataloader
from pytest_dataloader import Adapter, UsageError, hookspecs


def raises_at_5(row):
    return {5: lambda: 1 / 0}.get(row, int)()


def dies_at_5(row):
    return os.abort() if row == 5 else row


def hangs_at_5(row):
    return time.sleep(60) if row == 5 else row


def megabyte(row):
    return torch.zeros(2**18)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_black_boxs_processes_are_followed(run, find, start):
    result = run(Pooled(), start, step=int)
    assert sorted(result.steps) == list(range(0, 48, 2)) and result.loaders[0].start == start
    (caveat,) = result.caveats
    assert "Pooled cannot be run with no workers" in caveat
    raised = find("dataset-error", Pooled(raises_at_5), start)
    assert "Pooled raised ZeroDivisionError in worker 1" in raised.text
    assert "Pooled does not pass it on" in raised.text
    assert "in dies_at_5" in find("worker-crash", Pooled(dies_at_5), start).text


def test_a_black_box_that_hangs(find):
    assert "in hangs_at_5" in find("hang", Pooled(hangs_at_5), settings={"stall": 1}).text


def test_an_earlier_tests_openmp_does_not_hang_a_black_boxs_forks(run):
    torch.ones(2**22).add_(1)
    assert run(Pooled(megabyte), settings={"stall": 5}).ok


def test_a_cut_is_no_crash(run):
    assert run(Pooled(), settings={"batches": 3, "epochs": 2}).findings == []


class StartsAtOnce:
    def __init__(self, function):
        multiprocessing.Process(target=print, args=(function,)).start()


def test_what_a_black_box_cannot_send_is_named(find):
    found = find("unpicklable-callable", Pooled(lambda row: row), "spawn")
    assert found.culprits == ["loader.function"]
    found = find("unpicklable-callable", lambda: StartsAtOnce(lambda: 0), "spawn")
    assert found.culprits == ["process.args[0]"]


def test_a_black_box_is_sized_and_limited(backend, find):
    sizing = pytest_dataloader.size(Pooled(megabyte), start="fork", shm_backend=backend)
    assert 5 * 2**20 < sizing.minimum < 10 * 2**20
    found = find("shm-exhausted", Pooled(megabyte), settings={"shm": "3M", "shm_backend": backend})
    assert "num_workers" not in found.text + sizing.text


class Leaks:
    def __iter__(self):
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        return iter(range(4))


def test_a_black_box_that_leaks(find):
    find("process-leak", Leaks(), "main", {"epochs": 3})


class Batches:
    def __init__(self, splits=True, saves=True):
        self.rows, self.saves, self.at = torch.arange(64), saves, 0
        if splits and dist.is_initialized():
            self.rows = self.rows[dist.get_rank() :: dist.get_world_size()]

    def __iter__(self):
        for batch in self.rows.split(4)[self.at :]:
            self.at += 1
            yield batch
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"] - (not self.saves)


def test_a_black_boxs_ranks_and_resuming_are_checked_by_batch(run, find):
    assert run(Batches, "main", {"world_size": 2, "resume": 3}).ok
    find("duplicate-samples", lambda: Batches(splits=False), "main", {"world_size": 2})
    find("resume-mismatch", lambda: Batches(saves=False), "main", {"resume": 3})


def test_a_black_box_is_scanned_by_batch():
    (bad,) = pytest_dataloader.scan(Pooled(raises_at_5, workers=0)).bad
    assert (bad.index, bad.code) == (5, "dataset-error")


def skipped_cells(source, start="main,fork,spawn", **settings):
    results = pytest_dataloader.check(source, start=start, epochs=1, resume="off", **settings)
    return {each.cell.id: each.skipped for each in results if each.skipped}


def test_a_cell_that_another_covers_is_skipped():
    assert skipped_cells(Pooled()) == {"main": "Pooled has no setting for no workers"}
    assert skipped_cells(Pooled(), start="main") == {}
    assert skipped_cells(Batches()).keys() == {"fork", "spawn"}
    assert skipped_cells(Batches(), start="fork,spawn").keys() == {"spawn"}
    assert skipped_cells(Pooled(), start="fork", prefetch="1,2").keys() == {"fork-p2"}


def test_a_test_is_skipped_only_if_all_its_runs_are(project):
    project.tests("""
        def test_one(dl):
            dl.check(lambda: iter(range(4)))

        def test_both(dl):
            dl.check(lambda: iter(range(4)))
            dl.check(Numbers())
    """)
    result = project.pytest("--dl-start=main,fork", "-rs")
    result.assert_outcomes(passed=3, skipped=1)
    result.stdout.fnmatch_lines(["SKIPPED*starts no process, so the main cell does the same"])
    assert len(project.runs) == 4


@pytest.fixture
def adapt(monkeypatch):
    def add(function):
        plugin = type("Plugin", (), {"pytest_dataloader_adapt": staticmethod(function)})
        monkeypatch.setattr(hookspecs, "added", [plugin])
        monkeypatch.setattr(hookspecs, "_managers", {})

    return add


def test_an_adapter_has_the_samples_compared(adapt, run, find):
    adapt(pooled.pytest_dataloader_adapt)
    result = run(Pooled(), settings={"workers": 3})
    assert (result.findings, result.caveats, result.cell.workers) == ([], [], 3)
    assert (
        "the workers repeat 24 samples"
        in find("duplicate-samples", Pooled(shares=[range(24)] * 2)).text
    )
    assert find("dataset-error", Pooled(raises_at_5)).without_workers
    assert skipped_cells(Pooled()) == {}


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda source: 1 / 0, "the adapter for .*Pooled raised ZeroDivisionError"),
        (lambda source: Adapter(set_workers=lambda n: 1 / 0, workers=1), "raised ZeroDivision"),
        (lambda source: 3, "returned 3 for .*Pooled"),
        (lambda source: Adapter(iterable=3), "int cannot be iterated"),
    ],
    ids=["raises", "raises later", "returns nonsense", "gives no iterable"],
)
def test_a_broken_adapter_is_named(adapt, run, hook, message):
    adapt(hook)
    with pytest.raises(UsageError, match=message) as caught:
        run(Pooled(), "main")
    assert "pytest_dataloader_adapt" in str(caught.value)


def test_what_cannot_be_iterated_is_refused(run):
    with pytest.raises(UsageError, match=r"\(object\).*pytest_dataloader_adapt"):
        run(object, "main")


def test_the_manuals_adapter_works_in_a_conftest(project):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    section = page.partition("## A loader with workers of its own")[2]
    for name, code in re.findall(r'```python title="(\S+)"\n(.*?)```', section, re.DOTALL)[:3]:
        project.write(code, name)
    project.pytest("--dl-start=main,fork", "--dl-workers=3").assert_outcomes(passed=2)
    assert [(run["cell"]["workers"], run["caveats"]) for run in project.runs] == [(0, []), (3, [])]


def serve_two_epochs(asked, out):
    out.put(asked.get())
    asked.get()
    os.abort()


class KeepsItsProcess:
    process = None

    def __iter__(self):
        if not self.process:
            self.queues = multiprocessing.Queue(), multiprocessing.Queue()
            self.process = multiprocessing.Process(target=serve_two_epochs, args=self.queues)
            self.process.start()
        self.queues[0].put(1)
        yield self.queues[1].get()


def test_a_process_that_is_kept_for_the_next_epoch_is_followed_there(find):
    found = find("worker-crash", KeepsItsProcess(), settings={"epochs": 2, "stall": 2})
    assert "in serve_two_epochs" in found.text
