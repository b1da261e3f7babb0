"""The fixes for a worker that grows, and for a loader that exceeds its memory limit."""

from pathlib import Path

import numpy as np
import pytest
from loaders import MIB, Blocks
from pasting import as_list, code_in, prose_of, values_of
from pasting import editor_fixture as editor_fixture
from torch.utils.data import DataLoader, SubsetRandomSampler

from pytest_dataloader.model.codes import COMPARED

#: The data is checked here, so the extra runs that compare it would only take time.
QUICK = {"ignore": COMPARED}

CACHING = """
    CACHE = {{}}

    class Caching(Dataset):
        def __init__(self):
            # A list is measured by a stride, which must be odd to meet both workers' slots.
            self.cache, self.slots = {{}}, [None] * 210

        def __len__(self):
            return 200

        def __getitem__(self, index):
            # FIX
            {store}[index] = np.full(MIB, index, dtype=np.uint8)
            return int({store}[index][0])
"""


@pytest.fixture
def bare(run):
    """The memory that a loader takes with no data."""
    return run(range(8), settings={"memory": "4G", **QUICK}).memory.peak


@pytest.mark.parametrize(
    ("store", "code"),
    [("CACHE", "worker-memory"), ("self.cache", "memory-limit")],
)
def test_a_cache_is_bounded_to_what_fits(run, find, editor, bare, store, code):
    limit = {"worker_memory": "32M"} if code == "worker-memory" else {"memory": bare + 90 * MIB}
    source = CACHING.format(store=store)
    found = find(code, editor.save(source).Caching, settings=limit)
    fixed = editor.save(source, fix=code_in(found)[0])
    result = run(fixed.Caching, settings={**limit, **QUICK}, step=as_list)
    assert values_of(result) == list(range(200))


def test_a_list_of_slots_is_not_to_be_cleared(run, find, editor):
    settings = {"worker_memory": "32M", **QUICK}
    broken = editor.save(CACHING.format(store="self.slots"))
    found = find("worker-memory", broken.Caching, settings=settings)
    assert code_in(found) == [] and "Store nothing in dataset.slots" in prose_of(found)
    fixed = editor.save(CACHING.replace("# FIX", "local = {{}}").format(store="local"))
    assert values_of(run(fixed.Caching, settings=settings, step=as_list)) == list(range(200))


def test_a_list_of_ragged_records_is_packed(run, find, editor):
    source = """
        # DEFINITION

        def record(number):
            return {"text": str(number).zfill(200 + number % 7), "id": number}

        class Records(Dataset):
            def __init__(self):
                self.records = [record(number) for number in range(120_000)]
                # USE

            def __len__(self):
                return 40

            def __getitem__(self, index):
                numbers = range(index, 120_000, 40)
                return self.records[index::40] == [record(number) for number in numbers]
    """
    settings = {"worker_memory": "24M", **QUICK}
    definition, use = code_in(find("worker-memory", editor.save(source).Records, settings=settings))
    fixed = editor.save(source, definition=definition, use=use)
    assert values_of(run(fixed.Records, settings=settings, step=as_list)) == [True] * 40


@pytest.mark.parametrize(("wrap", "start"), [("np.asarray", "main"), ("torch.from_numpy", "fork")])
def test_a_large_array_is_mapped(run, find, editor, bare, monkeypatch, wrap, start):
    source = """
        class Table(Dataset):
            def __init__(self):
                {}

            def __len__(self):
                return 8

            def __getitem__(self, index):
                return self.table[index][:2]

            # FIX
    """
    # A busy machine may be slow to load the table, which can be named only once it is there.
    monkeypatch.setattr("pytest_dataloader.runner.monitor._SOURCE_SECONDS", 60)
    monkeypatch.chdir(editor.folder)
    np.save("table.npy", np.arange(8, dtype=np.uint8).repeat(16 * MIB).reshape(8, -1))
    settings = {"memory": bare + 64 * MIB, **QUICK}
    broken = editor.save(source.format(f"self.table = {wrap}(np.load('table.npy'))"))
    found = find("memory-limit", broken.Table, start, settings)
    assert found.culprits == ["dataset.table"], found.text
    fixed = editor.save(source.format("pass"), fix=code_in(found)[0])
    assert values_of(run(fixed.Table, settings=settings, step=as_list)) == [
        [n, n] for n in range(8)
    ]
    used = fixed.Table()
    assert type(used[0]) in (np.memmap, type(broken.Table()[0]))
    assert len(fixed.pickle.dumps(used)) < 1000


def test_fewer_batches_in_flight(run, find, bare):
    blocks, settings = Blocks(40 * MIB, 8), {"memory": bare + 170 * MIB, "shm": "1G", **QUICK}
    found = find("memory-limit", blocks, settings=settings)
    assert "num_workers=1, prefetch_factor=1 (tried" in prose_of(found)
    fewer = {**settings, "workers": 1, "prefetch": 1}
    assert values_of(run(blocks, settings=fewer, step=lambda b: b[:, 0].tolist())) == list(range(8))


def test_the_printed_sampler_fits_and_is_the_examples(run, find, editor, bare):
    dataset, settings = range(5_000_000), {"memory": bare + 80 * MIB, "batches": 10, **QUICK}
    (code,) = code_in(find("memory-limit", dataset, settings=settings, batch_size=64, shuffle=True))
    assert code in (Path(__file__).parents[2] / "examples/permutation_sampler.py").read_text()
    alone = {}
    exec(code, alone)
    sampler = alone["PermutationSampler"]
    options = {"batch_size": 64, "sampler": sampler(len(dataset)), "step": as_list}
    values = values_of(run(dataset, settings=settings, **options))
    assert len(set(values)) == 640 and values != sorted(values)
    assert sorted(sampler(1000)) == list(range(1000))


def test_another_sampler_is_not_replaced_by_a_plain_shuffle(find, bare):
    class Listing(SubsetRandomSampler):
        def __iter__(self):
            return iter(list(self.indices))

    loader = DataLoader(range(10**7), sampler=Listing(range(0, 10**7, 2)))
    found = find("memory-limit", loader, settings={"memory": bare + 80 * MIB, "batches": 10})
    assert found.culprits == ["sampler"] and "PermutationSampler" not in found.text
