"""Users delete the files that a scan lists, so it lists none that a good sample needs."""

import ctypes
import functools
import os
from pathlib import Path

import pytest
from torch.utils.data import Dataset, IterableDataset

from pytest_dataloader import scan

SHARDS, ROWS = 12, 10


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    return Path(path).read_text()


def read_natively(path):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(1024)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    libc.read(descriptor, buffer, len(buffer))
    libc.close(descriptor)
    return buffer.value.decode()


class Sharded(Dataset):
    """The first record of shard 3 is bad, that of shard 5 is odd, and all of shard 8 are bad."""

    def __init__(self, load, is_interleaved=False):
        self.load, self.is_interleaved = load, is_interleaved
        for shard in range(SHARDS):
            rows = [{3: "junk", 5: "nan"}.get(shard, "1"), *["1"] * (ROWS - 1)]
            Path(f"{shard}.txt").write_text(" ".join(["junk"] * ROWS if shard == 8 else rows))

    def __len__(self):
        return SHARDS * ROWS

    def __getitem__(self, index):
        shard, row = divmod(index, SHARDS)[::-1] if self.is_interleaved else divmod(index, ROWS)
        path = f"{shard}.txt"
        return float(self.load(path).split()[row])


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("load", [read, read_natively])
def test_only_a_shard_with_no_good_record_is_listed(load, is_cached, is_interleaved):
    result = scan(Sharded(functools.cache(load) if is_cached else load, is_interleaved), workers=1)
    assert (len(result.bad), result.files) == (ROWS + 2, ["8.txt"])


@pytest.mark.parametrize("load", [read, functools.cache(read)])
def test_unread_samples_may_need_a_shard(load):
    result = scan(Sharded(load), workers=1, limit=3 * ROWS + 1)
    assert (result.bad[0].files, result.files) == (["3.txt"], [])


def test_a_file_that_was_read_at_the_start_is_needed():
    def build():
        data = Sharded(None)
        data.load = {name: read(name) for name in os.listdir()}.get
        return data

    result = scan(build)
    assert result.bad[0].files == ["3.txt"] and "3.txt" not in result.files


class Labelled(Dataset):
    """The first sample loads the labels that all use, and its own file is bad."""

    def __init__(self, load):
        self.load, self.labels = load, functools.cache(read)
        Path("labels.txt").write_text("1")
        for index in range(40):
            Path(f"{index}.txt").write_text("junk" if index in (0, 20) else "1")

    def __len__(self):
        return 40

    def __getitem__(self, index):
        path = f"{index}.txt"
        return self.labels("labels.txt"), int(self.load(path))


def test_a_samples_own_file_is_listed_and_cached_labels_are_not():
    assert scan(Labelled(read), workers=1).files == ["0.txt", "20.txt"]
    assert scan(Labelled(read_natively), workers=1).files == ["0.txt", "20.txt"]


def test_a_file_that_building_only_looks_at_is_listed():
    def build():
        data = Labelled(read)
        data.sizes = [len(read(name)) for name in os.listdir()]
        return data

    assert scan(build).files == ["0.txt", "20.txt"]


def test_another_spelling_is_the_same_file():
    data = Labelled(read)
    data.load = lambda path: (
        read(os.path.abspath("1.txt") if path != "20.txt" else "./1.txt")
        + ("junk" if path == "20.txt" else "")
    )
    result = scan(data)
    assert "1.txt" in result.bad[0].files and "1.txt" not in result.files


class Streamed(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(1, len(self.data)))


def test_a_stream_that_stops_lists_a_file_only_if_each_item_has_its_own():
    assert scan(Streamed(Labelled(read))).files == ["20.txt"]
    assert scan(Streamed(Sharded(functools.cache(read)))).files == []
