"""The ledger holds every sample that was read, and one comparison counts them."""

import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from loaders import share
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import pytest_dataloader
from pytest_dataloader.checks.ledger import BY_EVERY_FIELD, BY_INDEX, Ledger, compare
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN
from pytest_dataloader.model.places import Place
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.fingerprints import fingerprint, fingerprints_of
from pytest_dataloader.protocol.ledger import Rows
from pytest_dataloader.protocol.plan import Plan

samples = st.dictionaries(st.sampled_from("abc"), st.integers(0, 2), max_size=3)


def trace_of(fetches):
    """Two workers take turns at these fetches."""
    trace, index = Trace(Plan(MAIN, Settings())), 0
    for number, fetch in enumerate(fetches):
        rows = Rows.of(Place(0, 0, number // 2, number % 2), list(map(fingerprints_of, fetch)))
        rows.indices = list(range(index, index := index + len(fetch)))
        trace.add(rows)
    return trace


@given(st.lists(st.lists(samples, min_size=1, max_size=4), max_size=8))
def test_rows_come_back_in_the_order_of_the_loop(fetches):
    rows = Ledger.of(trace_of(fetches)).rows
    given = [fingerprints_of(sample) for fetch in fetches for sample in fetch]
    assert BY_EVERY_FIELD.keys(rows) == BY_EVERY_FIELD.keys(given)
    assert [row.index for row in rows] == list(range(len(given)))
    assert not compare(rows, None, BY_INDEX).extra


@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_a_repeat_counts_only_beyond_the_reference(got, reference):
    rows, wanted = (list(map(fingerprints_of, each)) for each in (got, reference))
    counts = compare(rows, wanted, BY_EVERY_FIELD)
    known = Counter(each for each in got if each in reference)
    assert counts.extra.total() == (known - Counter(reference)).total()
    assert counts.lost.total() == (Counter(reference) - known).total()
    assert len(counts.strays) == len(set(got) - set(reference))


def test_a_row_stays_small_when_each_batch_is_one_sample():
    trace = trace_of([[{"x": index, "y": 0}] for index in range(2000)])
    assert len(trace.all(Rows)) == 2 and len(pickle.dumps(trace.all(Rows))) < 30 * 2000


def test_a_digest_follows_the_values_and_not_their_layout():
    values = torch.arange(6.0).reshape(2, 3)
    assert fingerprint(values.T.contiguous().T).digest == fingerprint(values, brief=True).digest
    assert fingerprint(values.numpy().copy("F")).digest == fingerprint(values.numpy()).digest
    assert fingerprint(values.T).digest != fingerprint(values.reshape(3, 2)).digest
    waves = values * 1j
    assert fingerprint(waves.conj()).digest == fingerprint(waves.conj().resolve_conj()).digest


NAMES = {}


class RareClass(Dataset):
    """Only the samples in `rare` need the table, which a spawned worker lacks."""

    def __init__(self, length, rare):
        self.length, self.rare = length, rare
        NAMES["rare"] = 7

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, NAMES.get("rare", 0) if index in self.rare else 1


@pytest.mark.parametrize(("length", "rare"), [(400, range(351, 352)), (4000, range(3000, 4000))])
def test_a_mismatch_is_found_after_the_first_samples(find, run, length, rare):
    found = find("data-mismatch", RareClass(length, rare), "spawn", batch_size=8)
    assert found.indices and set(found.indices) <= set(rare)
    assert found.culprits == [f"{__name__}.NAMES"]
    assert run(RareClass(length, rare), "fork", batch_size=8).ok


class LateOddities(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return index, self.read() if index % 100 == 99 else 0


@pytest.mark.parametrize(
    "read",
    [
        lambda: np.random.randint(2),
        lambda: np.random.default_rng().random(),
        lambda: get_worker_info().id + 1 if get_worker_info() else 0,
    ],
    ids=["seeded", "unseeded", "names the worker"],
)
def test_late_noise_is_no_mismatch(run, read):
    result = run(LateOddities(read), batch_size=8)
    assert result.ok and result.caveats == []


class Curriculum:
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, samples):
        return torch.tensor(samples) + 100 * self.epoch


class Growing(Dataset):
    """Its collate_fn counts the batches, and sets the epoch from that count."""

    def __init__(self):
        self.batches = self.epoch = 0

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, torch.full([4], self.epoch)

    def collate(self, samples):
        self.batches += 1
        self.epoch = self.batches // 8
        return torch.utils.data.default_collate(samples)


def growing():
    data = Growing()
    return DataLoader(data, 8, shuffle=True, collate_fn=data.collate)


def test_epoch_state_in_a_collate_fn():
    def build():
        return DataLoader(range(64), 8, collate_fn=Curriculum())

    def codes(source, **settings):
        (result,) = pytest_dataloader.run(source, start="fork", **settings)
        return [found.code for found in result.findings]

    assert codes(build, persistent=True) == ["stale-worker-state"] and codes(build) == []
    assert codes(growing) == ["frozen-randomness"]


class OneFlip(LateOddities):
    def __getitem__(self, index):
        return index, np.random.randint(2) if index == 399 else 0


@pytest.mark.parametrize("seed", range(6))
def test_one_late_coin_toss_is_no_mismatch(run, seed):
    assert run(OneFlip(None), settings={"seed": seed}, batch_size=8).ok


def in_fours(samples):
    return torch.tensor(samples).view(4, 4, 2)


def test_later_batches_stay_whole_for_a_collate_fn_of_the_users(run):
    class Long(LateOddities):
        def __len__(self):
            return 2400

    result = run(Long(np.random.rand), batch_size=16, collate_fn=in_fours)
    assert result.ok and result.caveats == []


class ShufflesAndBatches(IterableDataset):
    """No two runs give the same batches, so only the rows within them can be counted."""

    def __init__(self, by_worker=True, by_rank=True, length=50, drop_last=False):
        self.records, self.by_worker, self.drop_last = range(length), by_worker, drop_last
        if by_rank and dist.is_initialized():
            self.records = self.records[dist.get_rank() :: dist.get_world_size()]

    def __iter__(self):
        start, step = share() if self.by_worker else (0, 1)
        records = list(self.records[start::step])
        random.shuffle(records)
        batches = torch.tensor(records).split(8)
        return (batch for batch in batches if len(batch) == 8 or not self.drop_last)


def own_batches(**arguments):
    return lambda: DataLoader(ShufflesAndBatches(**arguments), batch_size=None)


def test_the_rows_of_a_streams_own_batches_are_counted(run, find):
    result = run(own_batches(), settings={"world_size": 1})
    assert result.ok and result.caveats == []
    found = find("duplicate-samples", own_batches(by_worker=False), settings={"world_size": 1})
    assert found.headline == "the workers repeat 50 samples"


def test_those_rows_are_counted_between_ranks(find):
    found = find("duplicate-samples", own_batches(by_rank=False), settings={"world_size": 2})
    assert found.headline == "the ranks repeat 50 samples"


@pytest.mark.parametrize("world_size", [1, 2])
def test_each_process_may_drop_its_last_batch(run, world_size):
    result = run(own_batches(length=56, drop_last=True), settings={"world_size": world_size})
    assert result.ok and not any("would be missed" in caveat for caveat in result.caveats)
