import numpy as np
import pytest
from loaders import MIB, Blocks
from torch.utils.data import Dataset


class Caching(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.cache[index] = np.ones(MIB, dtype=np.uint8)
        return index


class Words(Dataset):
    def __init__(self):
        self.words = [str(number).zfill(300) for number in range(200_000)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return sum(map(len, self.words[index::100]))


def test_a_growing_cache_is_named(find):
    found = find("worker-memory", Caching(), settings={"worker_memory": "48M"})
    assert found.culprits == ["dataset.cache"] and "USS" in found.text


def test_a_list_is_copied_on_read_only_under_fork(run, find):
    found = find("worker-memory", Words, settings={"worker_memory": "32M"})
    assert found.culprits == ["dataset.words"] and "reference count" in found.text
    assert run(Words, "spawn", {"worker_memory": "32M"}).ok


def test_each_process_is_reported(run):
    processes = run(range(8)).memory.processes
    assert [each.worker for each in processes] == [None, 0, 1]
    assert all(0 < each.uss <= each.pss for each in processes)


@pytest.mark.slow
def test_the_total_counts_shared_and_pinned_batches_but_not_the_tests_baggage(run, find):
    def peak(source, **options):
        return run(source, settings={"memory": "4G"}, **options).memory.peak

    bare = peak(Blocks(8))
    baggage = np.ones(400 * MIB, dtype=np.uint8)
    assert abs(peak(Blocks(8)) - bare) < baggage.nbytes / 8
    # glibc returns a freed block of over 32 MiB at once; smaller ones may pile up in its heap.
    blocks = Blocks(40 * MIB, 12)
    large = peak(blocks)
    # Six blocks are in flight, counted once, and each worker may hold one more.
    assert 190 * MIB < large - bare < 390 * MIB
    assert peak(blocks, pin_memory=True) - large > 50 * MIB
    found = find("memory-limit", blocks, settings={"memory": bare + 60 * MIB, "shm": "1G"})
    assert "a larger /dev/shm does not help" in found.text


def test_the_limit_blames_a_cache(run, find):
    bare = run(range(8), settings={"memory": "4G"}).memory.peak
    found = find("memory-limit", Caching(), settings={"memory": bare + 150 * MIB})
    assert found.culprits == ["dataset.cache"]
