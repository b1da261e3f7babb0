"""The experiments that name a cause, and the settings that are offered because they held."""

import functools
import gc
import os
import random
import sqlite3
import time

import loaders
import pytest
import torch
from loaders import Blocks, Numbers
from pasting import as_list, prose_of, values_of
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pytest_dataloader.report import data, html
from pytest_dataloader.runner import trials

ALL = list(range(24))
OFFSET = 0


class Rows(Dataset):
    def __len__(self):
        return len(ALL)

    def __getitem__(self, index):
        return self.read(index)


class Running(Rows):
    """Each record is stored as a step from the one before."""

    def __init__(self):
        self.values = {-1: -1}

    def read(self, index):
        self.values[index] = self.values[index - 1] + 1
        return self.values[index]


class Sharded(IterableDataset):
    def __init__(self, shards):
        self.shards = [ALL[first::shards] for first in range(shards)]

    def __iter__(self):
        info = get_worker_info()
        own = self.shards[info.id :: info.num_workers] if info else self.shards
        first, *rest = own
        yield from first
        for shard in rest:
            yield from shard


class OneShardEach(IterableDataset):
    """Worker n reads shard n, and the second shard is not in the workers' list."""

    def __iter__(self):
        if not (info := get_worker_info()):
            return iter(ALL)
        return iter([ALL[:12]][info.id])


class Forgetful(list):
    def __reduce__(self):
        return Forgetful, ()


class Tables(Rows):
    def __init__(self, default):
        self.name, self.scale, self.default = "tables", 1, default
        self.labels, self.unused = Forgetful(ALL), Forgetful(ALL)

    def read(self, index):
        return self.labels[index] if self.labels or not self.default else 0


class Shifted(Rows):
    shift = None

    def read(self, index):
        return index + self.shift + OFFSET


class Connected(Rows):
    """Its connection is of no use in a fork, and a pickle makes a new one."""

    def __init__(self):
        self.connection, self.pid = sqlite3.connect(":memory:"), os.getpid()

    def __reduce__(self):
        return Connected, ()

    def read(self, index):
        assert self.pid == os.getpid(), "the connection is lost"
        return index


class Client:
    def __init__(self):
        self.itself, self.pid = self, os.getpid()

    def __del__(self):
        if self.pid != os.getpid():
            os.abort()


class Collecting(Rows):
    def __init__(self):
        gc.disable()
        Client()

    def read(self, index):
        gc.collect()
        return index


class SpentInWorkers(Rows):
    def __init__(self):
        self.left = set(ALL)

    def read(self, index):
        if get_worker_info():
            self.left.remove(index)
        return index


class Calling(Rows):
    def __init__(self, read):
        self.read = read


def table(found):
    return {each.change: each.stayed for each in found.tried}


def offered(found):
    return [each.offered for each in found.tried if each.offered]


def shifted():
    Shifted.shift = 0
    return Shifted()


@pytest.mark.parametrize(
    ("make", "start", "given", "cause", "setting"),
    [
        (Running, "fork", {}, "order of its reads", {"num_workers": 1}),
        (lambda: Sharded(2), "spawn", {"num_workers": 3}, "worker 2 of 3", {"num_workers": 2}),
        (
            Connected,
            "fork",
            {},
            "inherits dataset.connection",
            {"multiprocessing_context": "spawn"},
        ),
        (shifted, "spawn", {}, "Shifted.shift", {"multiprocessing_context": "fork"}),
        (
            SpentInWorkers,
            "fork",
            {"persistent_workers": True},
            "earlier epoch",
            {"persistent_workers": False},
        ),
    ],
)
def test_each_offered_setting_gives_all_the_data(run, find, make, start, given, cause, setting):
    arguments = {"batch_size": 4, "num_workers": 2, **given}
    settings = {"epochs": 2 if "persistent_workers" in given else 1}
    found = find("dataset-error", make, start, settings, **arguments)
    assert cause in found.cause and found.without_workers is False
    assert offered(found) == [setting] and found.fixes[-1].endswith("(tried).")
    assert "that record" not in prose_of(found)
    arguments |= setting
    start = arguments.pop("multiprocessing_context", start)
    values = values_of(run(make, start, settings, step=as_list, **arguments))
    assert sorted(values) == sorted(ALL * settings["epochs"])


def test_each_setting_for_a_full_dev_shm_gives_all_the_data(run, find):
    def first_bytes(batch):
        return batch[:, 0].tolist()

    blocks, limit = Blocks(length=32), {"shm": "20M"}
    found = find("shm-exhausted", blocks, settings=limit, batch_size=4, num_workers=2)
    assert offered(found) == [{"num_workers": 2, "prefetch_factor": 1}, {"batch_size": 3}]
    for setting in offered(found):
        arguments = {"batch_size": 4, "num_workers": 2, **setting}
        result = run(blocks, settings=limit, step=first_bytes, **arguments)
        assert values_of(result) == list(range(32))


def test_a_setting_that_loses_data_is_not_offered(find):
    found = find("dataset-error", OneShardEach(), batch_size=4)
    assert "num_workers=1  " in found.text and "gives missing-samples" in found.text
    assert offered(found) == [] and found.fixes == []


@pytest.mark.parametrize("start", ["main", "fork"])
def test_only_a_record_that_fails_alone_is_to_be_mended(find, start):
    found = find("dataset-error", Numbers(at=3, fault=loaders.missing), start)
    assert table(found)["dataset[3] alone, in one process"] and "Mend or leave out" in found.text


def nothing_there(index):
    raise FileNotFoundError(index)


def one_short(index):
    return ALL[:-1][index]


def two_short(index):
    return dict.fromkeys(ALL[:-2], 0)[index]


def by_chance(index):
    return 1 // (random.random() < 0.5)


def until_full(seen, index):
    seen.append(index)
    return 1 // (len(set(seen)) < 6)


def needs_a_worker(index):
    return get_worker_info().id


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (nothing_there, "Another record fails alike"),
        (one_short, "len(dataset) is 24"),
        (two_short, "len(dataset) is 24"),
        (by_chance, "only some of its reads"),
        (functools.partial(until_full, []), "earlier reads"),
        (needs_a_worker, "needs get_worker_info()"),
    ],
)
def test_a_sound_record_is_not_blamed(find, read, cause):
    found = find("dataset-error", Calling(read), "main")
    assert cause in found.cause and "Mend or leave out" not in found.text


def give_reader(worker_id):
    get_worker_info().dataset.read = int


def take_reader(worker_id):
    get_worker_info().dataset.read = None


def test_what_worker_init_fn_does_is_named(find):
    found = find("dataset-error", Calling(None), "main", worker_init_fn=give_reader)
    assert table(found) == {"worker_init_fn called first": False, "nothing changed": True}
    assert "never calls that with num_workers=0" in found.cause
    found = find("dataset-error", Calling(int), worker_init_fn=take_reader)
    assert found.cause == "The fault comes from what worker_init_fn does." and not offered(found)


@pytest.mark.parametrize(("code", "default"), [("dataset-error", False), ("data-mismatch", True)])
def test_the_attribute_that_does_not_survive_pickling_is_named(find, code, default):
    found = find(code, Tables(default), "spawn", batch_size=4)
    assert found.culprits == ["dataset.labels"] and "def labels(self)" in found.text


def test_a_variable_that_spawn_loses_is_named(find, monkeypatch):
    monkeypatch.setattr(Shifted, "shift", 0)
    monkeypatch.setitem(globals(), "OFFSET", 5)
    found = find("dataset-error", Shifted(), "spawn")
    assert found.culprits == ["Shifted.shift", f"{__name__}.OFFSET"]


def test_a_finalizer_that_runs_in_a_fork(find):
    found = find("worker-crash", Collecting)
    assert table(found)["gc.collect() first"] is False and "finalizer" in found.cause


def once(mark, index):
    if get_worker_info() and index == 1 and not mark.exists():
        mark.touch()
        raise OSError("a cold cache")
    return index


def test_a_fault_that_does_not_come_back_gets_no_fix(find, tmp_path):
    found = find("dataset-error", Calling(functools.partial(once, tmp_path / "mark")))
    assert table(found)["nothing changed"] is False and "did not come back" in found.cause
    assert not offered(found)


def in_no_child(index):
    return 1 // (torch.multiprocessing.parent_process() is None)


def test_where_nothing_explains_it_nothing_is_advised(find):
    found = find("dataset-error", Calling(in_no_child))
    assert "no experiment shows why" in found.cause and found.fixes == []


def slow_with_no_workers(index):
    if get_worker_info():
        raise OSError
    time.sleep(600)


def test_the_experiments_stop_at_their_budget(find, monkeypatch):
    monkeypatch.setattr(trials, "BUDGET_SECONDS", 0.5)
    monkeypatch.setattr(trials, "_BUDGET_RUNS", 0)
    found = find("dataset-error", Calling(slow_with_no_workers))
    assert [(each.change, each.outcome) for each in found.tried] == [
        ("no workers", "was not finished")
    ]
    assert "stopped at their budget" in found.text and found.without_workers is None


def test_the_reports_show_what_was_tried(run):
    result = run(DataLoader(Running(), batch_size=4, num_workers=2))
    document = data.document([data.run_of(result, "test_it")])
    rows = document["runs"][0]["findings"][0]["tried"]
    assert rows[0] == {
        "change": "no workers",
        "outcome": "passes",
        "stayed": False,
        "offered": None,
    }
    assert rows[-1]["offered"] == {"num_workers": 1}
    assert "Tried:\n  no workers" in html.page(document)


def test_a_reference_run_that_fails_gives_its_reason(run):
    result = run(Calling(needs_a_worker), batch_size=4)
    assert result.ok and "no attribute 'id'" in " ".join(result.caveats)


class ShiftedAndConnected(Shifted):
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def __reduce__(self):
        return ShiftedAndConnected, ()


def test_fork_is_not_tried_on_a_dataset_that_holds_a_handle(find, monkeypatch):
    monkeypatch.setattr(Shifted, "shift", 0)
    found = find("dataset-error", ShiftedAndConnected, "spawn")
    assert found.culprits == ["Shifted.shift"] and "fork" not in " ".join(table(found))
