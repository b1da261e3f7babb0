"""Loaders that are resumed with another number of workers or ranks."""

import random
import re

import pytest
import torch.distributed as dist
from resumable import Skipping, Stream, Table, only_noise, plain, stateful, with_noise
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from pytest_dataloader import UsageError
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

WORKERS = {"resume_workers": 3}
MORE_RANKS = {"world_size": 2, "resume_world_size": 3}
ONE_RANK = {"world_size": 2, "resume_world_size": 1}


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def workers():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Dealt(IterableDataset):
    """It has one order, drops what has come, and deals the rest out as the finding's fix says."""

    def __init__(self, form=plain, length=48, evens_out=None):
        self.form, self.length, self.evens_out = form, length, evens_out
        self.start, (self.rank, self.size) = 0, ranks()

    def __iter__(self):
        rest = random.Random(1).sample(range(self.length), self.length)[self.start :]
        if self.evens_out == "pad":
            rest += rest[: -len(rest) % self.size]
        elif self.evens_out == "trim":
            rest = rest[: len(rest) - len(rest) % self.size]
        own, (worker, many) = rest[self.rank :: self.size], workers()
        for first in range(4 * worker, len(own), 4 * many):
            yield from map(self.form, own[first : first + 4])


class Elastic:
    """It is healthy unless it counts `per_rank`, or is `off_by` some samples with other numbers."""

    def __init__(self, dataset, per_rank=False, off_by=0, **options):
        self.loader = DataLoader(dataset, batch_size=4, num_workers=2, **options)
        self.per_rank, self.off_by, self.given = per_rank, off_by, 0

    def __iter__(self):
        self.loader.dataset.start = self.given * (ranks()[1] if self.per_rank else 1)
        for batch in self.loader:
            self.given += 4 if self.per_rank else 4 * ranks()[1]
            yield batch
        self.given = 0

    def state_dict(self):
        return {"given": self.given, "numbers": (self.loader.num_workers, ranks()[1])}

    def load_state_dict(self, state):
        is_changed = state["numbers"] != self.state_dict()["numbers"]
        self.given = state["given"] + self.off_by * is_changed


class Refusing(Elastic):
    def load_state_dict(self, state):
        if state["numbers"][1] != ranks()[1]:
            raise ValueError("this checkpoint is for 2 ranks")
        super().load_state_dict(state)


class Indexing(Elastic):
    def state_dict(self):
        return super().state_dict() | {"of_rank": [0] * ranks()[1]}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.given += state["of_rank"][ranks()[0]]


def names_its_worker(row):
    worker, many = workers()
    return {"id": row, "where": 1000 * row + 10 * many + worker}


def follows_the_workers(row):
    return 1000 * workers()[1] + row


def distributed(dataset):
    rank, size = ranks()
    return Skipping(dataset, sampler=DistributedSampler(dataset, size, rank))


def settings(more):
    return {"resume": 3, "ignore": COMPARED, **more}


#: The source, its cell, its settings, and words of the one caveat that it may have.
HEALTHY = {
    "more_workers": (lambda: Elastic(Dealt(with_noise)), "fork", WORKERS, None),
    "no_workers": (lambda: Elastic(Dealt(names_its_worker)), "fork", {"resume_workers": 0}, None),
    "indexed": (lambda: Skipping(Table(only_noise)), "fork", WORKERS, None),
    "both": (lambda: Elastic(Dealt()), "fork", {**WORKERS, **MORE_RANKS}, None),
    "one_rank": (lambda: Elastic(Dealt(length=49, evens_out="pad")), "main", ONE_RANK, None),
    "padded": (lambda: Elastic(Dealt(length=50, evens_out="pad")), "main", MORE_RANKS, "padding"),
    "trimmed": (lambda: Elastic(Dealt(length=53, evens_out="trim")), "main", MORE_RANKS, "drops"),
    "drop_last": (lambda: Elastic(Dealt(length=56), drop_last=True), "main", MORE_RANKS, "drops 8"),
    "other_data": (lambda: Elastic(Dealt(follows_the_workers)), "fork", WORKERS, "not compared"),
    "cut_short": (lambda: Elastic(Dealt()), "fork", {**WORKERS, "batches": 6}, "to its end"),
}


@pytest.mark.parametrize(("source", "start", "more", "doubt"), HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_loader_passes(run, source, start, more, doubt):
    result = run(source, start, settings(more))
    assert [found.text for found in result.findings] == []
    caveats = [caveat for caveat in result.caveats if caveat.startswith("resume=3 with")]
    assert [doubt in caveat for caveat in caveats] == [True] if doubt else not caveats


#: The source, its cell, its settings, and a pattern of the finding's first line.
BROKEN = {
    "by_batches": (lambda: Skipping(Stream()), "fork", WORKERS, "3 workers, .* repeats .* skips"),
    "one_sample": (lambda: Elastic(Dealt(with_noise), off_by=1), "fork", WORKERS, "skips 1 sample"),
    "per_rank": (lambda: Elastic(Dealt(), True), "main", ONE_RANK, "1 rank, .* repeats 12 samples"),
    "by_index": (
        lambda: distributed(Table(only_noise)),
        "main",
        {"resume_world_size": 2},
        "2 ranks, the loader skips 12 samples",
    ),
    "cut_short": (
        lambda: Elastic(Dealt(), off_by=-8),
        "fork",
        {**WORKERS, "batches": 6},
        r"repeats 8 samples \(",
    ),
    "refusal": (lambda: Refusing(Dealt()), "main", MORE_RANKS, "refuses the state: .* for 2 ranks"),
    "accident": (lambda: Indexing(Dealt()), "main", MORE_RANKS, "the loader raised IndexError"),
}


@pytest.mark.parametrize(("source", "start", "more", "says"), BROKEN.values(), ids=BROKEN)
def test_a_state_that_needs_its_own_numbers_is_found(find, source, start, more, says):
    found = find("resume-mismatch", source, start, settings(more))
    assert re.search(says, found.first_line), found.text
    assert "only then divide the rest" in found.fixes[0]


def test_torchdatas_refusal_is_reported_as_one(find):
    pytest.importorskip("torchdata")
    found = find("resume-mismatch", stateful(Table()), "fork", settings(WORKERS))
    assert "with 3 workers, the loader refuses the state: AssertionError" in found.headline


def test_a_fault_with_the_same_numbers_comes_first(find):
    found = find("resume-mismatch", Skipping(Table(), off_by=-1), "fork", settings(WORKERS))
    assert found.headline == "resumed after 3 batches, the loader repeats 4 samples"


def test_workers_that_no_cell_has_are_a_caveat(run):
    result = run(Skipping(Stream()), "main", settings(WORKERS))
    assert result.ok
    assert result.caveats == ["resume_workers was not checked, since no cell has workers"]


def test_either_setting_asks_for_a_stop_unless_resume_is_given():
    asked = Settings().updated({"resume_workers": "0"})
    assert (asked.resume, asked.resume_workers) == ((3,), 0)
    assert asked.updated({"resume_workers": None}).resume == ()
    assert asked.updated({"resume": "off"}).resume == ()
    assert Settings().updated({"resume": 5}).updated({"resume_world_size": 2}).resume == (5,)
    with pytest.raises(UsageError, match="from 1 to 64"):
        Settings().updated({"resume_world_size": 0})
