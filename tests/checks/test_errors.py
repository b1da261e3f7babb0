"""Errors in the user's code, and what cannot be pickled."""

import sys
import threading

import loaders
import pytest
import torch
from loaders import Numbers
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

EVERY_START = pytest.mark.parametrize("start", ["main", "fork", "spawn"])


def chained():
    try:
        int("x")
    except ValueError as error:
        raise KeyError("row") from error


def only_in_workers():
    assert not get_worker_info(), "in a worker"
    return torch.tensor([0, 0])


def huge():
    raise ValueError("\x1b[31m\udcff" + "x" * 10**7)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def unprintable():
    raise Unprintable


def local_error():
    class Local(Exception):
        pass

    raise Local("lost on the way")


class Forgetful(Exception):
    def __str__(self):
        return "over quota"


def forgetful():
    raise Forgetful


def bad_init(worker_id):
    raise OSError("no scratch disk")


class BadSampler(Sampler):
    def __iter__(self):
        yield 0
        raise LookupError("no more classes")


class Picky(Dataset):
    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return [1 / (index - 6) for index in indices]


class Swallowing(DataLoader):
    def __iter__(self):
        try:
            yield from super().__iter__()
        except OSError:
            return


class Unready:
    def __reduce__(self):
        return int, ("not a number",)


def returns_a_lock():
    return {"guard": threading.Lock()}


@EVERY_START
def test_dataset_error(find, start):
    found = find("dataset-error", Numbers(at=3, fault=chained), start, batch_size=2)
    assert (found.indices, found.worker) == ([3], None if start == "main" else 1)
    assert found.without_workers
    assert found.text.index("ValueError: invalid literal") < found.text.index("KeyError: 'row'")


def test_an_error_that_needs_workers_says_so(find):
    found = find("dataset-error", Numbers(at=3, fault=only_in_workers))
    assert found.without_workers is False and "asks get_worker_info()" in found.cause


def test_getitems_is_narrowed_to_one_index(find):
    assert find("dataset-error", Picky(), batch_size=4).indices == [6]


@pytest.mark.parametrize("fault", [huge, unprintable])
def test_a_hostile_message_is_bounded(find, fault):
    text = find("dataset-error", Numbers(at=0, fault=fault)).text
    assert len(text.encode()) < 5000 and "\x1b" not in text


@pytest.mark.parametrize(
    ("fault", "seen"), [(local_error, "a hang"), (sys.exit, "exit"), (forgetful, "quota")]
)
def test_an_error_that_never_reaches_the_loop(find, fault, seen):
    # A worker's first sample: if it exits later, the loop may trip on a batch that it sent before.
    found = find("dataset-error", Numbers(at=1, fault=fault), settings={"stall": 300})
    assert found.indices == [1] and seen in found.surfaced_as


@EVERY_START
def test_collate_error_names_the_odd_sample(find, start):
    found = find("collate-error", Numbers(at=5, fault=loaders.ragged), start, batch_size=4)
    assert found.indices == [4, 5, 6, 7] and "dataset[5] differs" in found.text


def test_worker_init_error(find):
    assert "in bad_init" in find("worker-init-error", Numbers(), worker_init_fn=bad_init).text


@EVERY_START
def test_sampler_error(find, start):
    assert "no more classes" in find("sampler-error", Numbers(), start, sampler=BadSampler()).text


def test_source_error(find):
    assert "in missing" in find("source-error", loaders.missing).text
    assert "batch_size should be" in find("source-error", Numbers(), batch_size=-1).text


@EVERY_START
def test_a_swallowed_error(find, start):
    found = find("traceback-lost", Swallowing(Numbers(at=3, fault=loaders.missing)), start)
    assert found.indices == [3] and "no such record" in found.text


def test_an_error_past_the_cut_is_not_the_runs(run):
    assert run(Numbers(at=3, fault=loaders.missing), settings={"batches": 2}).ok


def test_every_unpicklable_object_is_named(run, find):
    dataset = Numbers()
    dataset.parts = [0, {"guard": threading.Lock(), "owner": dataset}]
    dataset.scale = lambda x: x
    found = find("unpicklable-state", dataset, "spawn")
    assert sorted(found.culprits) == ["dataset.parts[1]['guard']", "dataset.scale"]
    assert run(dataset, "fork").ok


def test_a_lambda_is_placed(find):
    found = find("unpicklable-callable", Numbers(), "spawn", collate_fn=lambda rows: rows)
    assert found.culprits == ["collate_fn"] and "test_errors.py:" in found.text


def test_an_object_that_fails_to_unpickle(find):
    dataset = Numbers()
    dataset.part = Unready()
    assert "not a number" in find("unpicklable-state", dataset, "spawn").text


@pytest.mark.slow
def test_a_graph_too_deep_to_pickle(find):
    dataset, chain = Numbers(), None
    for _ in range(300_000):
        chain = [chain]
    dataset.chain = chain
    assert "RecursionError" in find("unpicklable-state", dataset, "spawn").text


def test_a_batch_lost_in_the_feeder_thread_is_not_waited_for(find):
    dataset = Numbers(at=2, fault=returns_a_lock)
    found = find("unpicklable-batch", dataset, settings={"stall": 3000}, batch_size=None)
    assert (found.culprits, found.indices, found.surfaced_as) == (["batch['guard']"], [2], "a hang")


def test_a_batch_that_cannot_be_rebuilt(find):
    found = find("unpicklable-batch", Numbers(at=2, fault=Unready), batch_size=None)
    assert "not a number" in found.text


def test_an_index_that_a_worker_cannot_rebuild(find):
    assert "not a number" in find("sampler-error", Numbers(), sampler=[Unready()]).text
