"""Floats that differ in their last bits, beside floats that really differ."""

import pytest
import torch
from loaders import share
from torch.utils.data import Dataset, IterableDataset

from pytest_dataloader.objects.fingerprints import fingerprint

GAIN = 1.0


def signal(index):
    noise = torch.randn(300_000, generator=torch.Generator().manual_seed(index)) + 3
    centred = noise - noise.mean()
    return centred, centred.sum(), (noise / noise.mean()).half(), noise.double().sqrt().sum()


def amplified(index):
    return torch.linspace(0.1, 0.9, 50) * (index + 1) * GAIN


class Indexed(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index)


class Streamed(IterableDataset):
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        start, step = share()
        return map(self.read, range(start, 12, step))


def three_threads(_):
    torch.set_num_threads(3)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", [Indexed, Streamed])
def test_long_sums_are_no_mismatch(run, two_threads, kind):
    result = run(kind(signal))
    assert result.ok and not [each for each in result.caveats if "main" in each]


@pytest.mark.slow
def test_the_reference_follows_a_workers_own_thread_count(run):
    settings = {"trainer": "fresh"}
    assert run(Indexed(signal), "spawn", settings, worker_init_fn=three_threads).ok


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Indexed, Streamed])
def test_last_bits_are_a_caveat_and_a_small_change_is_a_fault(run, find, monkeypatch, kind):
    monkeypatch.setitem(globals(), "GAIN", 1 + 2e-7)
    result = run(kind(amplified), "spawn")
    assert result.ok and any("main" in each for each in result.caveats)
    monkeypatch.setitem(globals(), "GAIN", 1 + 5e-5)
    find("data-mismatch", kind(amplified), "spawn")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.tensor([250_000.5, 900_000.5, 0.25]), torch.tensor([250_000.5, 900_000.5, 0.5])),
        (torch.tensor(16_000_000.0), torch.tensor(16_000_001.0)),
        (1_700_000_000.25, 1_700_000_000.26),
        (torch.arange(99) / 7, (torch.arange(99) / 7).flip(0)),
        (torch.arange(99) / 7, torch.arange(99) / -7),
        (torch.arange(99) / 7, torch.arange(99).double() / 7),
        (torch.arange(99) / 7, (torch.arange(99) / 7).view(9, 11)),
    ],
)
def test_other_data_is_not_taken_for_rounding(one, other):
    assert not fingerprint(one).differs_by_rounding(fingerprint(other))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (0.70730211, 0.70730219),
        (torch.arange(9), torch.arange(9).clamp(max=7)),
        (torch.ones(1), torch.ones(1).double()),
        ("a" * 99 + "b" + "a" * 99, "a" * 199),
    ],
)
def test_values_that_differ_never_look_equal(one, other):
    one, other = fingerprint(one), fingerprint(other)
    assert one.shown == other.shown
    assert one.shown_beside(other) != other.shown_beside(one)
