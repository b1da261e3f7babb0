"""Processes that die, hang or run out of descriptors."""

import functools
import mmap
import os
import time

import loaders
import numpy as np
import pytest
from loaders import Numbers
from torch.utils.data import Dataset


class Truncated(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with open(self.path, "w+b") as file:
            file.truncate(8192)
            mapped = mmap.mmap(file.fileno(), 8192)
            file.truncate(0)
            return mapped[5000]


class Hoarding(Dataset):
    def __init__(self):
        self.files = []

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.files.append(open(os.__file__, "rb"))  # noqa: SIM115
        return index


class CrashingBatches(Dataset):
    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return [loaders.segfault() if index == 6 else index for index in indices]


@pytest.mark.parametrize("start", ["main", "fork", "spawn"])
@pytest.mark.parametrize(
    ("fault", "status"), [(loaders.segfault, "SIGSEGV(-11)"), (loaders.leave, "exit code 7")]
)
def test_a_crash_has_its_index_and_stack(find, start, fault, status):
    found = find("worker-crash", lambda: Numbers(at=5, fault=fault), start, batch_size=4)
    assert found.indices == [5] and found.without_workers
    assert status in found.text and f"in {fault.__name__}" in found.text


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_crash_during_the_step_is_not_the_steps_error(find, tmp_path, start):
    begun = tmp_path / "begun"
    source = Numbers(at=1, fault=functools.partial(segfault_once_there, begun))

    def step(batch):
        begun.touch()
        time.sleep(5)

    # A warm worker is not the trainer's child, so its death sends torch no signal.
    found = find("worker-crash", source, start, {"spawn": "cold"}, step=step)
    assert found.indices == [1] and "killed by signal" in found.surfaced_as


def segfault_once_there(path):
    while not path.exists():
        time.sleep(0.01)
    loaders.segfault()


def segfault_with_a_child():
    if os.fork() == 0:
        loaders.sleep()
    loaders.segfault()


def test_a_crash_has_its_status_though_a_child_holds_the_workers_pipes(find):
    source = Numbers(at=0, fault=segfault_with_a_child)
    assert "SIGSEGV" in find("worker-crash", source, "spawn", {"spawn": "warm"}).text


def test_a_crash_in_getitems_is_narrowed(find):
    assert find("worker-crash", CrashingBatches, batch_size=4).indices == [6]


def test_a_bus_error_with_room_left_is_not_shared_memory(find, tmp_path, backend):
    settings = {"shm": "16M", "shm_backend": backend}
    assert "SIGBUS" in find("worker-crash", Truncated(tmp_path / "file"), settings=settings).text


@pytest.mark.parametrize("start", ["main", "spawn"])
def test_data_that_crashes_whoever_reads_it_spares_the_test_process(find, tmp_path, start):
    rows = np.memmap(tmp_path / "rows", dtype="uint8", mode="w+", shape=(4, mmap.PAGESIZE))
    os.truncate(tmp_path / "rows", mmap.PAGESIZE)
    assert "SIGBUS" in find("worker-crash", rows, start).text


def test_a_hang_shows_where(find):
    found = find("hang", Numbers(at=3, fault=loaders.sleep), settings={"stall": 1})
    assert (found.indices, found.worker) == ([3], 1) and "time.sleep(600)" in found.text


@pytest.mark.slow
def test_the_loaders_own_timeout_is_a_hang(find):
    found = find("hang", Numbers(at=3, fault=loaders.sleep), timeout=1, settings={"stall": 4})
    assert found.indices == [3]


def test_open_files_names_the_holder(find):
    found = find("open-files-exhausted", Hoarding(), settings={"open_files": 100})
    assert found.culprits == ["dataset.files"] and "Too many open files" in found.text


def test_the_test_process_own_files_count_only_if_the_source_holds_them(run):
    dataset = Hoarding()
    for index in range(100):
        dataset[index]
    try:
        assert run(Numbers(), settings={"open_files": 64}).ok
        holder = Numbers()
        holder.files = dataset.files
        assert run(holder, settings={"open_files": 64}).findings[0].culprits == ["dataset.files"]
    finally:
        for file in dataset.files:
            file.close()
