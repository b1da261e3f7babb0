"""What the two-line test finds with no setting, and what it only mentions."""

import json
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from loaders import MIB, Blocks, Numbers, share
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
)

import pytest_dataloader

slow = pytest.mark.slow


def bare(source, start="fork", **given):
    (result,) = pytest_dataloader.run(source, start=start, spawn="warm", **given)
    return result


def codes(result):
    return [found.code for found in result.findings]


class Noisy(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, np.random.rand(4)


def test_the_looks_leave_the_cells_counts_and_callbacks_alone(tmp_path):
    def step(batch):
        with open(tmp_path / "steps", "a") as file:
            file.write("x")
        return int(batch)

    result = bare(range(4), step=step, keep=8)
    assert (result.looks, result.batches, result.steps) == (["second epoch"], 4, [0, 1, 2, 3])
    assert len(result.kept) == 4 and (tmp_path / "steps").read_text() == "xxxx"
    assert result.caveats == [] and bare(range(4), epochs=1).looks == []


def test_the_same_draws_fail_only_a_loader_that_shuffles():
    seeded = {"batch_size": 8, "worker_init_fn": np.random.seed}
    (found,) = bare(Noisy(), shuffle=True, **seeded).findings
    assert found.code == "frozen-randomness" and "epochs=1 leaves that look out" in found.text
    validation = bare(Noisy(), **seeded)
    assert validation.ok and "frozen-randomness" in validation.caveats[0]
    assert bare(Noisy(), shuffle=True, batch_size=8).caveats == []


class Once(IterableDataset):
    def __init__(self):
        self.rows = iter(range(16))

    def __iter__(self):
        return self.rows


def test_a_spent_sampler_fails_and_a_spent_stream_is_mentioned():
    assert codes(bare(lambda: DataLoader(range(8), sampler=iter(range(8))))) == ["missing-samples"]
    result = bare(Once, "main")
    assert result.ok and "missing-samples" in result.caveats[0]


class Shrinking(IterableDataset):
    def __init__(self):
        self.rows = list(range(32))

    def __iter__(self):
        yield from self.rows
        del self.rows[16:]


def test_a_shorter_second_epoch_fails_where_epochs_are_asked_for():
    (found,) = bare(Shrinking, "main", epochs=2).findings
    assert "Epoch 0 has 32 batches, and epoch 1 has 16" in found.text
    assert bare(Shrinking, "main").ok


def test_an_error_in_the_callback_of_a_look_is_a_caveat():
    result = bare(range(4), before_epoch=lambda loader, epoch: [0][epoch])
    assert result.ok and "IndexError" in result.caveats[0]


def test_a_source_that_can_be_built_only_once_is_not_blamed(tmp_path):
    result = bare(lambda: (tmp_path / "cache").mkdir() or range(4), "main")
    assert result.ok and "FileExistsError" in result.caveats[0]


def test_the_second_epoch_runs_under_the_limit_and_size_counts_it():
    blocks = Blocks(2 * MIB, 12)
    assert bare(blocks, shm="13M", epochs=1).ok
    assert codes(bare(blocks, shm="13M")) == ["shm-exhausted"]
    minimum = pytest_dataloader.size(blocks, start="fork").minimum
    assert 14 * MIB < minimum < 15 * MIB and bare(blocks, shm=minimum).ok


class Scaled(Dataset):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index + 100 * self.epoch


class TellsTheEpoch:
    def __init__(self, dataset):
        self.dataset, self.passes = dataset, 0

    def __iter__(self):
        self.dataset.set_epoch(self.passes)
        self.passes += 1
        yield from range(16)


def test_every_set_epoch_is_called():
    persistent = {"num_workers": 2, "persistent_workers": True}
    assert codes(bare(lambda: DataLoader(Scaled(), **persistent))) == ["stale-worker-state"]
    assert bare(Scaled).ok


def test_an_epoch_that_the_sampler_sets_comes_too_late_and_the_fix_works():
    data = Scaled()
    loader = DataLoader(data, sampler=TellsTheEpoch(data))
    (found,) = bare(loader, epochs=2).findings
    assert "start before dataset.epoch changes" in found.headline
    early = bare(loader, epochs=2, step=int, before_epoch=lambda it, n: it.dataset.set_epoch(n))
    assert early.ok and early.steps[16:] == list(range(100, 116))


class StartsThreads(Numbers):
    def __getitem__(self, index):
        if index == 0:
            threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        return index


@slow
def test_threads_that_pile_up_in_a_persistent_worker():
    assert codes(bare(StartsThreads, persistent=True)) == ["process-leak"]
    assert bare(StartsThreads).ok


class Windows(Dataset):
    def __init__(self, extra):
        self.extra = extra

    def __len__(self):
        return 99 + self.extra

    def __getitem__(self, index):
        return np.arange(102)[index : index + 4]


class InOrderOnly(Dataset):
    def __init__(self):
        self.next = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        assert index == self.next
        self.next = index + 1
        return index


@pytest.mark.parametrize(
    "order",
    [{}, {"shuffle": True}, {"sampler": list(range(100))}],
    ids=["sequential", "shuffled", "listed"],
)
def test_the_last_batch_is_read_after_a_cut(order):
    (found,) = bare(Windows(1), "main", batches=2, batch_size=4, **order).findings
    assert found.code == "collate-error" and "dataset[99] differs" in found.text


def test_a_sound_end_and_a_dataset_that_cannot_jump_pass():
    assert bare(Windows(0), batches=2, batch_size=4).looks == ["last batch", "second epoch"]
    result = bare(InOrderOnly, "main", batches=2, epochs=1)
    assert result.ok and "fail out of their order" in result.caveats[-1]


def textbook():
    data = Noisy()
    return DataLoader(data, 8, sampler=DistributedSampler(data))


def logs_on_rank_zero():
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("64 rows")
    return DataLoader(range(64), 8)


@slow
def test_only_a_source_that_asks_is_tried_with_ranks():
    result = bare(textbook, "main")
    assert (result.ok, result.caveats, result.looks) == (True, [], ["second epoch", "two ranks"])
    assert "two ranks" not in bare(lambda: DataLoader(range(4))).looks
    assert codes(bare(textbook, "main", world_size=1)) == ["source-error"]


def test_ranks_that_all_read_everything_are_mentioned():
    result = bare(logs_on_rank_zero, "main")
    assert result.ok and "with two ranks, duplicate-samples" in result.caveats[0]


def weighted():
    generator = torch.Generator().manual_seed(dist.get_rank())
    # The ranks overlap, and their shares differ by one row.
    weights = [1.0] * 15 + [1.0 - dist.get_rank()]
    return DataLoader(
        range(16), 8, sampler=WeightedRandomSampler(weights, 128, generator=generator)
    )


def test_ranks_that_draw_with_replacement_pass():
    result = bare(weighted, "main", epochs=1)
    assert result.ok and result.looks == ["two ranks"]


class Counts(DataLoader):
    """Its state is a position, which loading puts `behind` batches back."""

    behind, position, extra = 0, 0, None

    def __iter__(self):
        start, self.position = self.position, 0
        for self.position, batch in enumerate(super().__iter__(), 1):
            if self.position > start:
                yield batch
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "extra": self.extra}

    def load_state_dict(self, state):
        self.position = state["position"] - self.behind


def counting(**attributes):
    loader = Counts(range(32), batch_size=4)
    vars(loader).update(attributes)
    return loader


def test_a_state_that_moves_is_resumed():
    result = bare(counting, "main")
    assert (result.ok, result.caveats, result.looks[0]) == (True, [], "resume")
    assert codes(bare(lambda: counting(behind=1), "main")) == ["resume-mismatch"]
    assert bare(lambda: counting(behind=1), "main", resume="off").ok


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.load takes any pickle")
def test_a_state_that_torch_load_refuses_is_a_caveat():
    result = bare(lambda: counting(extra=random.Random(0)), "main")
    assert result.ok and "weights_only=False" in result.caveats[0]


class Crops(IterableDataset):
    """Each sample is a random crop, with a label that only counts round."""

    def __init__(self, splits):
        self.splits, self.images = splits, np.random.RandomState(0).rand(200, 12, 12)

    def __iter__(self):
        start, step = share() if self.splits else (0, 1)
        for row in range(start, 200, step):
            top = random.randrange(5)
            yield self.images[row, top : top + 8], row % 5


class LocalNoise(IterableDataset):
    def __init__(self, seeds_apart):
        self.seeds_apart = seeds_apart

    def __iter__(self):
        start, step = share()
        rng = np.random.default_rng(torch.initial_seed() if self.seeds_apart else 0)
        for row in range(start, 128, step):
            yield f"row {row}", rng.random(4)


def test_repeats_are_counted_through_augmentation():
    assert bare(Crops(True), batch_size=8, epochs=1).caveats == []
    (found,) = bare(Crops(False), batch_size=8).findings
    assert found.headline == "the workers repeat 200 samples"


def test_a_generator_that_is_local_to_the_stream():
    (found,) = bare(LocalNoise(False), batch_size=8).findings
    assert (found.code, found.culprits) == (
        "duplicate-randomness",
        ["the variable rng of __iter__"],
    )
    assert bare(LocalNoise(True), batch_size=8, epochs=1).ok


class OneShard(IterableDataset):
    def __iter__(self):
        return iter(range(16) if share()[0] == 0 else ())


class Hoards(Numbers):
    def __getitem__(self, index):
        vars(self).setdefault("cache", []).append(b"x" * (2 * MIB + index))
        return index


def test_idle_workers_and_growing_memory_are_caveats():
    (idle,) = bare(OneShard(), num_workers=3, epochs=1).caveats
    assert idle.startswith("2 of the 3 workers gave nothing")
    (growing,) = bare(Hoards(length=64), epochs=1).caveats
    assert "worker-memory" in growing and bare(Numbers(length=64), epochs=1).caveats == []


HEADER = """
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

class Data(Dataset):
    def __init__(self):
        self.rng, self.rows, self.epoch = np.random.default_rng(0), np.ones((64, 2)), 0
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return index, {read}

class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(64))

def build():
    return DataLoader({arguments}, batch_size=8, num_workers=2)

if __name__ == "__main__":
    loader = build()
    for epoch in range(3):
        getattr(loader.dataset, "set_epoch", int)(epoch)
        for batch in loader:
            pass
"""
BOTH_WAYS = {
    None: ("np.random.rand(4)", "Data(), shuffle=True"),
    "duplicate-samples": ("0", "Unsplit()"),
    "duplicate-randomness": ("self.rng.random(4)", "Data()"),
    "frozen-randomness": (
        "np.random.rand(4)",
        "Data(), shuffle=True, worker_init_fn=np.random.seed",
    ),
    "missing-samples": ("0", "Data(), sampler=iter(range(64))"),
    "stale-worker-state": ("self.epoch", "Data(), persistent_workers=True"),
    "dataset-mutated": ("self.rows[index].__imul__(2)", "Data(), persistent_workers=True"),
}


@slow
@pytest.mark.parametrize("code", BOTH_WAYS)
def test_a_script_and_a_test_give_one_verdict(project, code):
    read, arguments = BOTH_WAYS[code]
    project.write(HEADER.format(read=read, arguments=arguments), "train.py")
    project.write("""
        import train
        def test_function(dl): dl.run(train.build)
        def test_script(dl): dl.script("train.py")
    """)
    project.pytest("--dl-start=fork", looks=True)
    found = [[each["code"] for each in run["findings"]] for run in project.runs]
    assert found == [[code] if code else []] * 2


@slow
def test_loaders_of_one_function_are_told_apart_by_their_callers(tmp_path):
    lines = ["import torch", "make = lambda: torch.utils.data.DataLoader(range(4))"]
    (tmp_path / "train.py").write_text("\n".join([*lines, "list(make())", "list(make())"]))
    command = [sys.executable, "-m", "pytest_dataloader", "script", "--start=main", "--json"]
    (run,) = json.loads(subprocess.check_output([*command, "train.py"], cwd=tmp_path))["runs"]
    built_at = [loader["built_at"] for loader in run["loaders"]]
    assert built_at == ["train.py:2 (from train.py:3)", "train.py:2 (from train.py:4)"]


@pytest.mark.parametrize(("limit", "looks"), [(None, [1, 0, 1, 0]), ("1G", [1, 1, 1, 1])])
def test_cells_share_a_sound_second_epoch_unless_there_is_a_limit(limit, looks):
    cells = {"start": "fork,spawn", "prefetch": "1,2", "shm": limit}
    assert [len(each.looks) for each in pytest_dataloader.check(range(8), **cells)] == looks
