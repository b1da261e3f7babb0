"""Healthy loaders of every shape run as the cell asks, and are left as they were."""

import multiprocessing
import os
import random
import threading

import loaders
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import pytest_dataloader
from pytest_dataloader import LoaderFailure, UsageError
from pytest_dataloader.model.codes import COMPARED


class Who(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        info = get_worker_info()
        return os.getpid(), info.num_workers if info else 0, multiprocessing.get_start_method()


class Batched(Dataset):
    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return [torch.tensor(index) for index in indices]


class Doubling(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, batch_size=4)

    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Unvaried(DataLoader):
    def __iter__(self):
        return iter(self.dataset)


class Served(Dataset):
    """Reads through a thread, which a fork loses and unpickling starts again."""

    def __init__(self):
        self.__setstate__({})

    def __getstate__(self):
        return {"served": True}

    def __setstate__(self, _):
        self.asked, self.answered = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while self.asked.acquire():
            self.answered.release()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.asked.release()
        self.answered.acquire()
        return index


@pytest.mark.parametrize(
    ("start", "spawn"),
    [("fork", "cold"), ("spawn", "cold"), ("spawn", "warm"), ("forkserver", "cold")],
)
def test_the_workers_are_the_ones_asked_for(run, start, spawn):
    result = run(
        Who(),
        start,
        {"workers": 3, "spawn": spawn, "ignore": COMPARED},
        batch_size=None,
        step=tuple,
    )
    assert not result.findings
    assert len({pid for pid, _, _ in result.steps}) == 3
    assert {(workers, method) for _, workers, method in result.steps} == {(3, start)}
    assert result.spawn == (spawn if start == "spawn" else None)


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_stay(run, persistent):
    settings = {"epochs": 2, "persistent": persistent}
    result = run(Who(), settings=settings, batch_size=None, step=tuple)
    assert len({pid for pid, _, _ in result.steps}) == (2 if persistent else 4)


@pytest.mark.parametrize("start", ["main", "fork", "spawn"])
@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        (Batched(), {"batch_size": 4}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (range(9), {"batch_sampler": [[8], [1, 0]]}, [[8], [1, 0]]),
        (range(9), {"sampler": [3, 3], "batch_size": 2}, [[3, 3]]),
        (Doubling(range(4)), {}, [[0, 2, 4, 6]]),
        (loaders.Stream(2), {}, [[0], [1]]),
    ],
)
def test_loader_shapes(run, start, source, arguments, expected):
    result = run(source, start, keep=9, **arguments)
    assert [batch.tolist() for batch in result.kept] == expected
    assert (result.findings, result.caveats) == ([], [])


def test_an_endless_stream_is_cut_short_and_says_so(run):
    result = run(loaders.Stream(None), settings={"batches": 7})
    assert (result.batches, result.ok) == (7, True)
    assert "cut short after 7 batches" in result.caveats


def test_strict_fails_on_a_caveat():
    with pytest.raises(LoaderFailure, match="cut short after 2 batches"):
        pytest_dataloader.check(range(9), start="main", batches=2, strict=True)


def test_the_users_objects_are_untouched(run):
    dataset, counter = loaders.Noisy(), torch.zeros(1).share_memory_()
    dataset.counter = counter
    loader = DataLoader(dataset, num_workers=1, worker_init_fn=loaders.reseed)
    before = dict(vars(loader)), dataset.rng.getstate(), random.getstate()
    run(loader, settings={"workers": 2}, before_epoch=lambda ld, _: ld.dataset.counter.add_(1))
    assert (vars(loader), dataset.rng.getstate(), random.getstate()) == before
    assert counter.item() == 0


def test_the_seed_makes_a_run_repeat(run):
    def order(seed):
        return run(range(20), settings={"seed": seed}, shuffle=True, step=int).steps

    assert order(1) == order(1) != order(2)


def test_an_assertion_in_step_keeps_its_traceback(run):
    def step(batch):
        assert batch.item() < 2, "too large"

    with pytest.raises(AssertionError, match="too large") as caught:
        run(range(4), step=step)
    assert caught.traceback[-1].name == "step"


@pytest.mark.slow
def test_an_object_that_a_fork_breaks_is_run_in_a_fresh_trainer(run):
    result = run(Served(), "main", {"stall": 1})
    assert (result.batches, result.trainer) == (2, "fresh") and "hang twice" in result.caveats[0]


def test_a_fork_is_named_as_a_possible_cause_when_the_object_will_not_pickle(find):
    dataset = loaders.Numbers(at=0, fault=loaders.sleep)
    dataset.lock = threading.Lock()
    assert "Pass a function" in find("hang", dataset, "main", {"stall": 0.5}).text


def test_an_ignored_finding_is_kept_apart(run):
    result = run(loaders.Numbers(at=1, fault=loaders.missing), settings={"ignore": "dataset-error"})
    assert result.ok and [each.code for each in result.ignored] == ["dataset-error"]
    assert result.caveats[0] == "the run stopped at an ignored dataset-error"


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        (42, {}, "it must be a dataset"),
        (lambda: None, {}, "the source returned None"),
        (lambda root: [], {}, "function of no arguments"),
        (DataLoader(range(2)), {"batch_size": 2}, "only with a dataset"),
        (range(2), {"batchsize": 2}, "did you mean 'batch_size'"),
        (range(2), {"shm": "1M"}, "is a setting"),
        (Unvaried(range(2)), {}, "started 0 of the 2 workers"),
    ],
)
def test_a_bad_source_is_refused(run, source, arguments, words):
    with pytest.raises(UsageError, match=words):
        run(source, **arguments)
