"""A finding names the record, the files and the id of the sample at fault."""

import ctypes
import os
import random
import threading
import time

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

import pytest_dataloader


class Files(Dataset):
    """Each file says what reading it does."""

    def __init__(self, folder, bad=None, many=12):
        self.paths = [str(folder / f"{number}.txt") for number in range(many)]
        for number, path in enumerate(self.paths):
            with open(path, "w") as file:
                file.write((bad or {}).get(number, "3"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index]) as file:
            content = file.read()
        if content == "crash":
            ctypes.string_at(0)
        if content == "hang":
            time.sleep(600)
        return {"x": torch.zeros(int(content)), "name": os.path.basename(self.paths[index])}


class InBatches(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class ReadNatively(Files):
    def __getitem__(self, index):
        path = self.paths[index]
        return 1 / (os.path.getsize(path) == 1)


@pytest.mark.parametrize(
    ("content", "code", "kind", "start"),
    [
        ("junk", "dataset-error", Files, "main"),
        ("junk", "dataset-error", InBatches, "fork"),
        ("junk", "dataset-error", ReadNatively, "fork"),
        ("crash", "worker-crash", Files, "spawn"),
        ("crash", "worker-crash", InBatches, "fork"),
        ("hang", "hang", Files, "main"),
        ("5", "collate-error", Files, "fork"),
    ],
)
def test_a_finding_names_the_record_and_the_file(find, tmp_path, content, code, kind, start):
    files = kind(tmp_path, {7: content})
    if kind is InBatches:
        source, record = Subset(files, range(4, 12)), "dataset.dataset[7]"
    else:
        both = ConcatDataset([Subset(files, [0, 1]), files])
        source, record = Subset(both, torch.arange(6, 14)), "dataset.dataset.datasets[1][7]"
    found = find(code, source, start, {"stall": 0.5}, batch_size=4)
    assert found.files == [files.paths[7]]
    assert f"record: {record}\n" in found.text
    assert files.paths[7] in found.text


class Lines(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        for path in self.paths:
            with open(path) as file:
                yield from map(int, file)


class Piped(Lines):
    def lines(self):
        for path in self.paths:
            with open(path) as file:
                yield from file

    def __iter__(self):
        for line in self.lines():
            yield int(line)


class Shuffled(Piped):
    def __iter__(self):
        buffer = []
        for line in self.lines():
            buffer.append(line)
            if len(buffer) > 3:
                yield int(buffer.pop(0))


class ReadsAllFirst(Lines):
    def __iter__(self):
        lines = []
        for path in self.paths:
            with open(path) as file:
                lines += file
        yield from map(int, lines)


class ChecksSizes(Lines):
    def __iter__(self):
        for number in range(len(self.paths)):
            if os.path.getsize(self.paths[number]) > 8:
                raise ValueError("a shard is too long")
            with open(self.paths[number]) as file:
                yield from map(int, file)


class ChecksInAGenerator(Piped):
    def lines(self):
        yield from Lines(self.paths[:1])
        raise ValueError("the next shard is too long")


@pytest.mark.parametrize(
    ("kind", "is_named"),
    [
        (Lines, True),
        (Piped, True),
        (ChecksSizes, True),
        (Shuffled, False),
        (ReadsAllFirst, False),
        (ChecksInAGenerator, False),
    ],
)
def test_a_stream_names_the_bad_file_or_none(find, tmp_path, kind, is_named):
    paths = Files(tmp_path, {1: "1\n2\n3\n4\njunk\n", 2: "1\n2\n3\n4\n"}, many=3).paths
    wanted = [paths[1]] if is_named else []
    assert find("dataset-error", kind(paths), "main", batch_size=2).files == wanted
    assert [each.files for each in pytest_dataloader.scan(kind(paths)).bad] == [wanted]


def imread(path):
    """As OpenCV's does, it opens the file unheard and gives None for a bad one."""
    return torch.zeros(3) if os.path.exists(path) and os.path.getsize(path) == 1 else None


class FromAList(Files):
    def __getitem__(self, index):
        return imread(self.paths[index]).float()


class FromADict(Files):
    def __getitem__(self, index):
        results = {"img_path": self.paths[index], "seg_path": self.paths[0]}
        results["img"] = imread(results["img_path"])
        return results["img"].float()


@pytest.mark.parametrize("kind", [FromAList, FromADict])
def test_a_file_that_native_code_reads_is_looked_up(tmp_path, kind):
    files = kind(tmp_path, {7: "junk"})
    os.remove(files.paths[9])
    named = [each.files for each in pytest_dataloader.scan(files).bad]
    assert named == [[files.paths[7]], [files.paths[9]]]


def check_size(sample):
    assert len(sample["x"]) == 3, "wrong size"


@pytest.mark.parametrize(
    ("start", "each_sample"), [("fork", check_size), ("spawn", lambda s: len(s["x"]) == 3)]
)
def test_each_sample_fails_with_the_index_and_the_id(find, tmp_path, start, each_sample):
    files = Files(tmp_path, {5: "4"})
    hooks = {"each_sample": each_sample, "sample_id": lambda sample: sample["name"]}
    found = find("dataset-error", files, start, batch_size=4, collate_fn=list, **hooks)
    assert (found.indices, found.ids, found.files) == ([5], ["5.txt"], [files.paths[5]])
    assert "each_sample, given dataset[5], raised AssertionError" in found.text
    assert "does not see this error" not in found.text


def test_a_hook_that_cannot_reach_a_worker_is_not_blamed_on_the_dataset(run, tmp_path):
    lock = threading.Lock()
    with pytest.raises(pytest_dataloader.UsageError, match="each_sample must be picklable"):
        run(Files(tmp_path), "spawn", each_sample=lambda _: bool(lock))


class Noisy(IterableDataset):
    """A running number beside pure noise, which alone would identify nothing."""

    def __init__(self, twice=(), never=()):
        self.twice, self.never = twice, never

    def __iter__(self):
        worker = get_worker_info()
        for number in range(3000):
            is_mine = not worker or number % worker.num_workers == worker.id
            if (is_mine or number in self.twice) and not (worker and number in self.never):
                yield number, random.random()


def test_ids_make_one_repeat_or_one_gap_exact(run, find):
    how = {"settings": {"batches": "all", "epochs": 1}, "batch_size": 100}
    how["sample_id"] = lambda sample: sample[0]
    assert find("duplicate-samples", Noisy(twice=[2900]), **how).ids == ["2900"]
    assert find("missing-samples", Noisy(never=[2501]), **how).ids == ["2501"]
    healthy = run(Noisy(), **how)
    assert (healthy.findings, healthy.caveats) == ([], [])


class Draws(IterableDataset):
    def __iter__(self):
        return (random.randrange(50) for _ in range(200))


def test_ids_that_main_repeats_too_are_no_fault(run):
    result = run(Draws(), settings={"batches": "all"}, batch_size=10, sample_id=int)
    assert result.findings == []
