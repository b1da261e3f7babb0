"""A journal belongs to one list of samples, whatever holds that list."""

import array
import functools
import logging
import math
import os
import sqlite3
import tempfile
import threading
import time
import types
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from pytest_dataloader import UsageError, scan
from pytest_dataloader.features.scan.child.digests import Digester
from pytest_dataloader.features.scan.child.marks import Marks
from pytest_dataloader.features.scan.run import merge

LENGTH = 9001
ROWS = []


class Holding(Dataset):
    """Besides its rows it holds what differs from run to run."""

    def __init__(self, rows):
        self.rows = rows
        self.began, self.pid, self.run = time.time(), os.getpid(), uuid.uuid4().hex
        self.scratch = os.path.join(tempfile.gettempdir(), os.urandom(4).hex())
        self.generator, self.lock = numpy.random.default_rng(), threading.Lock()
        self.log, self.cache = logging.getLogger("rows"), {os.urandom(4): 1}
        self.timings = [time.perf_counter(), time.perf_counter()]
        self.mean = numpy.random.default_rng().random(3)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.log.debug((self.began, self.pid, self.run, self.scratch, self.cache, self.mean))
        with self.lock:
            return self.rows[index], self.generator.random()


@dataclass
class Record:
    path: Path


class Catalogue:
    def __init__(self, ids):
        self.starts = ids[1:]

    def __getitem__(self, index):
        return self.starts[index // 2]


def in_closure(ids):
    def load(index):
        return ids[index // 2]

    class Closed(Holding):
        def __getitem__(self, index):
            return load(index)

    ids = ids[1:]
    return Closed(None)


def row_of(index):
    return ROWS[index // 2]


class Global(Holding):
    def __init__(self, ids):
        ROWS[:] = ids[1:]

    def __getitem__(self, index):
        return row_of(index)


def on_class(ids):
    return type("Shared", (Holding,), {"rows": ids[1:], "__init__": lambda self: None})()


def in_cached_function(ids):
    source = [ids]
    listing = functools.cache(source.pop)

    class Cached(Dataset):
        def __len__(self):
            return len(listing())

    return Cached()


class Stream(IterableDataset):
    def __init__(self, ids):
        self.settings = types.SimpleNamespace(shards={"train": ids, "began": time.time()})

    def __iter__(self):
        return iter(self.settings.shards["train"])


def names(ids):
    return [f"{each}.jpg" for each in ids]


def library(name):
    return pytest.importorskip(name)


def arrow(ids):
    # The chunks differ from one build to the next.
    cut = int.from_bytes(os.urandom(1), "little") + 1
    column = library("pyarrow").chunked_array([names(ids[:cut]), names(ids[cut:])])
    return Holding(library("pyarrow").table({"path": column}))


HOLDERS = {
    "names": lambda ids: Holding(names(ids)),
    "pairs": lambda ids: Holding([(name, 0) for name in names(ids)]),
    "records": lambda ids: Holding([Record(Path(name)) for name in names(ids)]),
    "dicts": lambda ids: Holding([{"tags": {"a", "b"}, "id": [each]} for each in ids]),
    "dict": lambda ids: Holding(dict.fromkeys(names(ids), 0)),
    "columns": lambda ids: Holding({"path": names(ids), "label": [0] * LENGTH}),
    "numbers": lambda ids: Holding(numpy.array(ids)),
    "texts": lambda ids: Holding(numpy.array(names(ids))),
    "objects": lambda ids: Holding(numpy.array(names(ids), dtype=object)),
    "packed": lambda ids: Holding(array.array("q", ids)),
    "bytes": lambda ids: Holding("".join(names(ids)).encode()),
    "one text": lambda ids: Holding("\n".join(names(ids))),
    "tensors": lambda ids: TensorDataset(torch.tensor([ids, ids], dtype=torch.float64).T),
    "frame": lambda ids: Holding(library("pandas").DataFrame({"path": names(ids), "label": 0})),
    "series": lambda ids: Holding(library("pandas").Series(0, index=names(ids))),
    "arrow": arrow,
    "hugging face": lambda ids: library("datasets").Dataset.from_dict({"id": ids}),
    "selected": lambda ids: Holding(
        library("datasets").Dataset.from_dict({"id": range(LENGTH)}).select(ids)
    ),
    "helper": lambda ids: Holding(Catalogue(ids)),
    "subset": lambda ids: Subset(Holding(names(ids)), range(5)),
    "last of many": lambda ids: ConcatDataset([*map(Holding, [[0]] * 99), Holding(ids)]),
    "partial": lambda ids: Holding(functools.partial(max, ids)),
    "method": lambda ids: Holding(ids[1:].__getitem__),
    "offset": lambda ids: Holding(ids[LENGTH // 2 + 1]),
    "closure": in_closure,
    "global": Global,
    "class": on_class,
    "cached function": in_cached_function,
    "stream": Stream,
    "plain list": names,
}


@pytest.mark.parametrize("build", HOLDERS.values(), ids=HOLDERS)
def test_two_rows_in_the_middle_tell_datasets_apart_and_nothing_else_does(build):
    def marks_of(ids):
        return Marks(build(ids), math.inf, Digester(lambda: None)).digests

    swapped, middle = list(range(LENGTH)), LENGTH // 2 + 1
    swapped[middle : middle + 2] = middle + 1, middle
    first, again, other = map(marks_of, [list(range(LENGTH)), list(range(LENGTH)), swapped])
    assert first == again
    assert any(other[name] != first[name] for name in first.keys() & other.keys())


def test_open_files_of_other_names_are_other_data(tmp_path):
    def marks_of(handle):
        return Marks(Holding(handle), math.inf, Digester(lambda: None)).digests

    for opener in (sqlite3.connect, functools.partial(library("h5py").File, mode="a"), open):
        handles = [opener(tmp_path / name) for name in ("a", "a", "b")]
        first, again, other = map(marks_of, handles)
        for handle in handles:
            handle.close()
        assert first == again != other


class Queried(Dataset):
    """Its list is in a database, and it notes each read in a file."""

    def __init__(self, folder):
        self.database, self.reads = str(folder / "rows.db"), folder / "reads.txt"

    def __len__(self):
        return 10

    def __getitem__(self, index):
        with self.reads.open("a") as file:
            file.write(f"{index}\n")
        connection = sqlite3.connect(self.database)
        return connection.execute("select id from rows").fetchall()[index]


def test_a_list_in_a_file_counts_and_a_file_that_the_dataset_writes_does_not(tmp_path):
    def run(statement):
        connection = sqlite3.connect(tmp_path / "rows.db")
        connection.executescript(statement)
        connection.close()

    run("create table rows (id);" + "insert into rows values (1);" * 10)
    data, journal = Queried(tmp_path), tmp_path / "j"
    data.reads.touch()
    scan(data, journal=journal, limit=3)
    assert "3 of the samples were read earlier" in scan(data, journal=journal, limit=6).text
    run("update rows set id = 2")
    with pytest.raises(UsageError, match=r"the file .*rows\.db differs"):
        scan(data, journal=journal)
    scan(data, journal=tmp_path / "other")
    with pytest.raises(UsageError, match=r"the file .*rows\.db differs"):
        merge([journal, tmp_path / "other"], ())
