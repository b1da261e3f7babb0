"""Warm spawn gives cold spawn's verdict: a difference is mended, or the workers are cold."""

import os
import resource
import signal
import socket
import sys
import threading

import loaders
import numpy as np
import psutil
import pytest
import torch
from loaders import Blocks, Numbers, Stream
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import pytest_dataloader
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.runner.launchers import warm
from pytest_dataloader.system import processes
from pytest_dataloader.system.inheritance import Inheritance

DRAWN_ON_IMPORT = torch.rand(1).item(), np.random.rand()
QUIET = {"ignore": COMPARED, "workers": 1}


@pytest.fixture
def warm_failures_stand():
    """Here they are confirmed, as they are for users."""


def returns_a_lock():
    return threading.Lock()


@pytest.mark.parametrize(
    ("code", "source", "settings"),
    [
        ("dataset-error", Numbers(at=3, fault=loaders.missing), {}),
        ("worker-crash", Numbers(at=3, fault=loaders.segfault), {}),
        ("unpicklable-batch", Numbers(at=3, fault=returns_a_lock), {}),
        ("unpicklable-callable", Numbers(fault=lambda: 0), {}),
        ("shm-exhausted", Blocks(), {"shm": "3M"}),
        ("duplicate-samples", Stream(sharded=False), {"workers": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_warm_failure_is_confirmed_cold(run, code, source, settings):
    result = run(source, "spawn", {"workers": 1, "spawn": "auto", **settings}, batch_size=None)
    assert [each.code for each in result.findings] == [code]
    assert (result.spawn, result.why_cold) == ("cold", None)


def test_a_fault_that_the_fork_cell_had_too_needs_no_cold_start():
    source = Numbers(at=3, fault=loaders.missing)
    fork, spawn = pytest_dataloader.run(source, start="fork,spawn", workers=1)
    assert (fork.findings[0].code, spawn.findings[0].code) == ("dataset-error", "dataset-error")
    assert spawn.spawn == "warm"


class Asks:
    """Each sample is what a function returns in the process that reads it."""

    def __init__(self, question):
        self.question, self.trainer = question, os.getpid()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.question(self)


def start_of_worker(dataset):
    umask = os.umask(0)
    os.umask(umask)
    inherited = os.getppid() == dataset.trainer, umask, os.environ["ONLY_THE_DATASET_READS"]
    return inherited, (*DRAWN_ON_IMPORT, hash("text"))


def test_a_warm_worker_starts_as_a_cold_one_does(run, monkeypatch):
    def build():
        os.umask(0o027)
        os.putenv("ONLY_THE_DATASET_READS", "this")
        socket.setdefaulttimeout(1e-6)
        return DataLoader(Asks(start_of_worker), batch_size=None, num_workers=2)

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = (run(build, "spawn", {"ignore": COMPARED}, step=list) for _ in range(2))
    assert first.spawn == "warm"
    (inherited, by_chance), (_, others) = first.steps
    assert list(inherited) == [True, 0o027, "this"]
    assert not set(by_chance) & set(others)
    # These come from the same template.
    assert not set(by_chance[:2]) & set(second.steps[0][1][:2])


class SplitByHash(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        names = (f"record {number}" for number in range(200))
        return (name for name in names if not info or hash(name) % 2 == info.id)


def test_warm_workers_disagree_on_hashes(find, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setattr("pytest_dataloader.runner.cell._is_in_doubt", lambda trace: False)
    find("duplicate-samples", SplitByHash(), "spawn", {"workers": 2})


def is_unbuffered(dataset):
    return sys.__stdout__.write_through


def test_what_acts_on_a_new_interpreter_makes_the_workers_cold(run):
    def build():
        os.environ["PYTHONUNBUFFERED"] = "yes"
        return DataLoader(Asks(is_unbuffered), batch_size=None)

    result = run(build, "spawn", QUIET, step=bool)
    assert (result.steps, result.spawn) == ([True, True], "cold")
    assert "PYTHONUNBUFFERED" in result.why_cold


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: os.putenv("OMP_NUM_THREADS", "77"), "the variable OMP_NUM_THREADS"),
        (lambda: os.environ.update(TZ="JST-9"), "the variable TZ"),
        (lambda: os.environ.update(READ_ON_IMPORT="1"), "the variable READ_ON_IMPORT"),
        (lambda: os.environ.update(DATA_ROOT="/data"), "None"),
        (lambda: sys.warnoptions.append("error"), "the interpreter's command"),
        (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30)), "RLIMIT_FSIZE"),
        (lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN), "the set of ignored signals"),
        (
            lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]),
            "the set of blocked signals",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_which_changes_a_template_would_miss(change, named):
    def compare():
        before = Inheritance.now()
        change()
        return str(before.change_in(Inheritance.now(), {"READ_ON_IMPORT"}))

    assert processes.ask_a_fork(compare, 60) == named


def test_templates_that_died_are_replaced_and_know_what_their_imports_read(run):
    assert run(range(2), "spawn", QUIET).spawn == "warm"
    template = warm.start(()).members[0]
    template.process.kill()
    template.process.wait()
    assert run(range(2), "spawn", QUIET).spawn == "warm"
    assert "NUMPY_MADVISE_HUGEPAGE" in warm.start(()).wait().variables


def test_a_short_timeout_makes_the_workers_cold(run):
    result = run(range(2), "spawn", QUIET, timeout=0.05)
    assert [each.code for each in result.findings] == ["hang"]
    assert result.spawn == "cold" and "timeout" in result.why_cold
    assert run(range(2), "spawn", QUIET, timeout=10**5).spawn == "warm"


def needs_its_real_parent(dataset):
    assert psutil.Process().ppid() == dataset.trainer or not get_worker_info()
    return 0


def test_a_failure_that_only_warm_workers_have_is_dropped(run):
    result = run(lambda: Asks(needs_its_real_parent), "spawn", QUIET)
    assert (result.findings, result.caveats, result.spawn) == ([], [], "cold")
    assert result.why_cold == "warm workers gave dataset-error"


def test_a_cold_pass_does_not_erase_what_only_a_first_run_meets(run, tmp_path):
    (found,) = run(FailsOnce(tmp_path / "cache"), "spawn", QUIET).findings
    assert "did not occur again with cold workers" in found.text


class FailsOnce(Numbers):
    def __init__(self, cache):
        super().__init__()
        self.cache = cache

    def __getitem__(self, index):
        if not self.cache.exists():
            self.cache.touch()
            raise OSError("an empty cache")
        return super().__getitem__(index)


def test_a_memory_limit_is_checked_cold_unless_warm_is_asked_for():
    assert not Settings().updated({"memory": "1G"}).spawns_warm
    assert Settings().updated({"memory": "1G", "spawn": "warm"}).spawns_warm
