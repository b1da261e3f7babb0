"""Wrappers of several loaders, datasets that own a loader, and loaders that never end."""

import itertools
import os

import pytest
import torch
from loaders import Blocks, Endless, Numbers, Stream, missing
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

import pytest_dataloader

LOOKS = {"start": "fork", "resume": "off"}


class Crewed(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return get_worker_info().num_workers if get_worker_info() else 0


class Paired:
    def __init__(self, second, first=None, cycles=False):
        self.first = DataLoader(first or Crewed(), batch_size=None, num_workers=1)
        self.second, self.cycles = DataLoader(second, batch_size=None, num_workers=2), cycles

    def __iter__(self):
        again = itertools.chain.from_iterable(itertools.repeat(self.second))
        return zip(self.first, again if self.cycles else self.second, strict=False)


@pytest.mark.parametrize(("start", "workers"), [("main", 0), ("fork", 3), ("spawn", 3)])
def test_each_loader_of_a_wrapper_is_varied_and_named(run, start, workers):
    result = run(Paired(Crewed()), start, {"workers": workers}, step=tuple)
    assert (result.findings, result.caveats) == ([], [])
    assert (result.steps, result.batches) == ([(workers, workers)] * 8, 8)
    named = [(each.name, each.batches) for each in result.loaders]
    assert named == [("Paired", 8), ("first", 8), ("second", 8)]


@pytest.mark.parametrize("start", ["main", "fork"])
def test_an_error_in_a_held_loader_is_that_loaders(find, start):
    found = find("dataset-error", lambda: Paired(Numbers(at=3, fault=missing)), start)
    assert found.indices == [3] and "the source's second" in found.text
    assert found.cause == "dataset[3] fails by itself, and other records load."


def test_a_crash_in_a_held_loader_is_no_error_of_its_host(find):
    found = find("worker-crash", lambda: Paired(Numbers(at=3, fault=os.abort)))
    assert found.indices == [3]


def test_a_held_stream_is_compared(find, run):
    found = find("duplicate-samples", lambda: Paired(Stream(sharded=False), Numbers(100)))
    assert "the source's second" in found.text
    assert run(lambda: Paired(Stream(), Numbers(100))).ok


def test_before_epoch_gets_the_host_in_every_run():
    def before_epoch(loader, epoch):
        loader.second.dataset.offset = epoch

    source = Paired(Shifted(), Numbers(20), cycles=True)
    (result,) = pytest_dataloader.check(source, before_epoch=before_epoch, **LOOKS)
    assert result.looks == ["second epoch"] and result.caveats == []


class Shifted(Dataset):
    offset = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + 100 * self.offset


def test_a_cut_ends_the_held_passes_too(run):
    result = run(Paired(Numbers(100), Numbers(100)), settings={"batches": 5})
    assert result.ok and result.batches == 5
    assert "of the 100 samples of second" in " ".join(result.caveats)


def test_the_loaders_of_a_wrapper_share_the_room(run, find):
    def source():
        return Paired(Blocks(), Blocks())

    peak = run(source, settings={"shm": "1G"}).shm.peak
    assert peak > 9 * 2**20
    find("shm-exhausted", source, settings={"shm": peak // 2})


def test_a_loader_that_its_host_builds_is_compared_alone(find):
    def batches():
        yield from DataLoader(Numbers(), num_workers=1)
        yield from DataLoader(Stream(sharded=False), num_workers=2)

    assert "DataLoader over Stream" in find("duplicate-samples", batches).text


class Cycling:
    def __init__(self, *loaders):
        self.running = [itertools.cycle(loader) for loader in loaders]

    def __iter__(self):
        return itertools.islice(zip(*self.running, strict=True), 100)


@pytest.mark.parametrize("host", [zip, Cycling])
def test_iterators_that_cannot_be_seen_in_their_host_are_followed(run, find, host):
    def source(sharded):
        return lambda: host(DataLoader(range(100)), DataLoader(Stream(sharded=sharded)))

    assert run(source(True)).ok
    assert "DataLoader over Stream" in find("duplicate-samples", source(False)).text


def test_such_an_iterator_of_the_tests_own_is_refused_and_left_whole(run):
    pairs = zip(DataLoader(range(8), num_workers=1), range(8), strict=True)
    with pytest.raises(pytest_dataloader.UsageError, match="loader is a zip that reads from"):
        run(pairs)
    assert [int(batch) for batch, _ in pairs] == list(range(8))


def alone(volumes):
    return volumes[0]


class Patches(Dataset):
    """As TorchIO's queue does, it keeps only an iterator, and makes a loader for each epoch."""

    def __init__(self, volumes, collate=alone, starts_at_once=True):
        self.volumes, self.collate = volumes, collate
        self.running = self._start() if starts_at_once else None

    def _start(self):
        return iter(DataLoader(self.volumes, num_workers=2, collate_fn=self.collate))

    def __len__(self):
        return len(self.volumes)

    def __getitem__(self, index):
        try:
            return next(self.running or iter(()))
        except StopIteration:
            self.running = self._start()
            return next(self.running)


@pytest.mark.parametrize("made", ["by a function", "in the test", "at the first read"])
def test_the_workers_go_to_the_loader_that_a_dataset_owns(made):
    def build():
        return DataLoader(Patches(Crewed(), starts_at_once=made != "at the first read"))

    source = build() if made == "in the test" else build
    (result,) = pytest_dataloader.check(source, step=int, workers=3, **LOOKS)
    assert (result.steps, result.caveats, result.looks) == ([3] * 8, [], ["second epoch"])
    if made == "in the test":
        assert [int(each) for each in source] == [2] * 8


def test_an_owned_loader_that_cannot_be_pickled(find):
    def build():
        return DataLoader(Patches(Crewed(), lambda volumes: volumes[0]))

    assert "the source's dataset.running" in find("unpicklable-callable", build, "spawn").text


class KeepsALoader(Crewed):
    def __init__(self):
        self.used_once = DataLoader(range(4), num_workers=1)
        self.total = sum(self.used_once)


def test_a_loader_that_a_dataset_only_keeps_does_not_take_its_workers(run):
    assert run(lambda: DataLoader(KeepsALoader()), step=int).steps == [2] * 8


def test_a_scan_reads_the_held_datasets():
    for source in (Paired, lambda data: DataLoader(Patches(data))):
        scan = pytest_dataloader.scan(lambda make=source: make(Numbers(at=3, fault=missing)))
        assert [each.index for each in scan.bad] == [3]


@pytest.mark.slow
def test_the_referee_varies_held_loaders_too(run):
    result = run(fails_in_the_second, settings={"confirm": True})
    assert (result.findings[0].code, result.referee) == ("dataset-error", "agrees")


def fails_in_the_second():
    return Paired(Numbers(at=3, fault=missing))


class OwnNoise(Dataset):
    def __init__(self, is_shared):
        self.generator = torch.Generator() if is_shared else None

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, torch.rand(2, generator=self.generator)


def test_an_endless_loaders_samples_are_compared():
    def source(is_shared):
        return lambda: Endless(OwnNoise(is_shared), batch_size=4, shuffle=True, num_workers=2)

    (healthy,) = pytest_dataloader.check(source(False), **LOOKS)
    assert healthy.caveats == []
    (faulty,) = pytest_dataloader.run(source(True), **LOOKS)
    assert [each.code for each in faulty.findings] == ["duplicate-randomness"]


def test_an_endless_loader_shuffles_one_epoch_behind_and_the_fix_works():
    def orders(kind, **options):
        sampler = DistributedSampler(range(64), num_replicas=1, rank=0)
        (result,) = pytest_dataloader.run(
            lambda: kind(range(64), batch_size=4, sampler=sampler, num_workers=2, **options),
            before_epoch=lambda loader, epoch: sampler.set_epoch(epoch),
            step=torch.Tensor.tolist,
            epochs=2,
            **LOOKS,
        )
        return [each.code for each in result.findings], result.steps[:16] == result.steps[16:]

    assert orders(Endless) == (["frozen-shuffle"], True)
    assert orders(DataLoader, persistent_workers=True) == ([], False)


@pytest.mark.slow
def test_a_reproducer_is_of_the_held_loader_that_is_at_fault(project):
    project.tests("""
        class Both:
            def __init__(self):
                self.faulty = DataLoader(Stream(sharded=False), num_workers=2)
                self.sound = DataLoader(range(200), num_workers=2)

            def __iter__(self):
                return zip(self.faulty, self.sound)

        def test_it(dl):
            dl.check(Both)
    """)
    project.pytest("--dl-start=fork", "--dl-repro=repro", "--dl-repro-budget=1")
    assert project.runs[0]["findings"][0]["reproducer"]["verified"]
