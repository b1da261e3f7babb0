"""`world_size`: real trainers in one gloo group, which share the container's limits."""

import itertools
import os
import time

import pytest
import ranked
import torch
import torch.distributed as dist
from loaders import MIB, Blocks, Numbers, missing, segfault
from torch.utils.data import DataLoader

import pytest_dataloader
from pytest_dataloader.model.codes import COMPARED

TWO = {"world_size": 2, "ignore": COMPARED}


def total_of_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total)


def describe_rank(batch):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    seeds = [None] * dist.get_world_size()
    dist.all_gather_object(seeds, (torch.initial_seed(), *(os.environ[name] for name in names)))
    return seeds


def test_each_rank_is_set_up_as_by_torchrun(run):
    result = run(ranked.split, settings={**TWO, "seed": 5}, step=describe_rank)
    assert result.ok
    assert result.world_size == 2
    assert result.steps[0] == [(5, "0", "0", "2", "2"), (5, "1", "1", "2", "2")]
    assert not dist.is_initialized()
    assert "RANK" not in os.environ


@pytest.mark.parametrize("fault", [missing, segfault])
def test_the_rank_that_failed_is_the_cause(find, fault):
    def source():
        return Numbers(at=5 if dist.get_rank() == 1 else None, fault=fault)

    code = "dataset-error" if fault is missing else "worker-crash"
    found = find(code, source, settings=TWO, step=lambda batch: total_of_ranks())
    assert (found.rank, found.indices) == (1, [5])
    assert "rank 1" in found.text.splitlines()[0]


def test_a_dead_trainer_is_blamed_and_not_the_rank_that_lost_it(find):
    def source():
        return Numbers(at=2, fault=segfault if dist.get_rank() == 1 else total_of_ranks)

    assert find("worker-crash", source, "main", TWO, batch_size=None).rank == 1


def test_a_step_that_loses_a_dead_rank_is_not_blamed(find):
    def source():
        return Numbers(at=2 if dist.get_rank() == 1 else None, fault=segfault)

    found = find("worker-crash", source, "main", TWO, step=lambda batch: total_of_ranks())
    assert (found.rank, found.indices) == (1, [2])


class Agreeing(Numbers):
    def __getitem__(self, index):
        return total_of_ranks()


class AgreedOrder:
    def __iter__(self):
        order = torch.randperm(8) + dist.get_rank()
        dist.broadcast(order, 0)
        return iter(order.tolist()[dist.get_rank() :: dist.get_world_size()])


@pytest.mark.slow
def test_a_collective_works_in_a_dataset_and_in_a_sampler(run):
    result = run(Agreeing, "main", TWO, step=int)
    assert result.ok
    assert result.steps == [3] * 8
    assert run(lambda: DataLoader(Numbers(), sampler=AgreedOrder()), settings={"world_size": 2}).ok


@pytest.mark.slow
def test_a_skipped_collective_is_a_hang_with_every_stack(find):
    def source():
        return Numbers(at=3, fault=total_of_ranks if dist.get_rank() == 0 else lambda: 0)

    found = find("hang", source, "main", {**TWO, "stall": 1}, batch_size=None)
    assert found.rank == 0
    assert "total_of_ranks" in found.text
    assert "rank 1 has finished loading" in found.text
    assert "returns only when every rank has called it" in " ".join(found.text.split())


@pytest.mark.slow
def test_a_stuck_rank_is_blamed_and_not_the_one_that_waits_for_it(find):
    def source():
        return Numbers(at=3 if dist.get_rank() == 1 else None, fault=lambda: time.sleep(600))

    found = find("hang", source, "main", {**TWO, "stall": 1}, step=lambda batch: total_of_ranks())
    assert (found.rank, found.indices) == (1, [3])
    assert "rank 0, the training process" in found.text
    assert "total_of_ranks" in found.text


def test_the_ranks_share_one_shm(run, find, backend):
    """One rank needs 6 batches of 1 MiB."""
    settings = {**TWO, "shm_backend": backend}
    find("shm-exhausted", Blocks, settings={**settings, "shm": "11M"})
    result = run(Blocks, settings={**settings, "shm": "13M"})
    assert result.ok
    assert 11 * MIB < result.shm.peak < 13 * MIB


class Hoarding(Numbers):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(300 * MIB, dtype=torch.uint8)


def test_the_ranks_share_one_memory_limit(run, find):
    alone = run(Hoarding, "main", {"ignore": COMPARED, "memory": "4G"}).memory.peak
    find("memory-limit", Hoarding, "main", {**TWO, "memory": alone + 200 * MIB})


@pytest.mark.slow
def test_size_measures_the_pod(project):
    project.tests("""
        @pytest.mark.dataloader(world_size=2, start="fork")
        def test_it(dl):
            # Only one rank has large batches, so no multiple of one rank's peak is right.
            sizing = dl.size(lambda: Blocks(MIB * (1 + 3 * torch.distributed.get_rank())))
            assert 29 * MIB < sizing.minimum < 32 * MIB
            assert sizing.confirmed
    """)
    project.pytest().assert_outcomes(passed=1)


@pytest.mark.slow
def test_groups_run_side_by_side_under_xdist(project):
    project.tests("""
        import ranked

        @pytest.mark.parametrize("again", range(4))
        def test_it(dl, again):
            dl.check(ranked.split)
    """)
    outcome = project.pytest("-n2", "--dl-world-size=2", "--dl-start=fork")
    outcome.assert_outcomes(passed=4)
    assert {run["world_size"] for run in project.runs} == {2}


def fails_on_rank_one():
    return Numbers(at=5 if dist.get_rank() == 1 else None, fault=missing)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "is_ok"), [(ranked.split, True), (fails_on_rank_one, False)])
def test_the_referee_runs_the_group_too(run, source, is_ok):
    result = run(source, settings={**TWO, "confirm": True})
    assert (result.ok, result.referee) == (is_ok, "agrees")


def test_ranks_and_world_size_exclude_each_other():
    with pytest.raises(pytest_dataloader.UsageError, match=r"ranks.*world_size|world_size.*ranks"):
        pytest_dataloader.run(ranked.split, ranks=2, world_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("forgets_on", [None, 1])
def test_each_rank_resumes_from_its_own_state(run, forgets_on):
    def source():
        loader = Counting(ranked.own_share(), 4)
        loader.forgets = dist.get_rank() == forgets_on
        return loader

    findings = run(source, "main", {"world_size": 2, "resume": 2}).findings
    expected = [] if forgets_on is None else [("resume-mismatch", forgets_on)]
    assert [(found.code, found.rank) for found in findings] == expected


class Counting(DataLoader):
    given = 0

    def __iter__(self):
        for batch in itertools.islice(super().__iter__(), self.given, None):
            self.given += 1
            yield batch
        self.given = 0

    def state_dict(self):
        return {"given": self.given, "rank": dist.get_rank()}

    def load_state_dict(self, state):
        assert state["rank"] == dist.get_rank()
        self.given = 0 if self.forgets else state["given"]
