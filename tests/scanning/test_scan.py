import io
import itertools
import os
import random

import numpy
import pytest
import torch
from PIL import Image
from scanned import Flawed, Generated, Mapped
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

from pytest_dataloader import LoaderFailure, UsageError, scan


def listed(result):
    return [(sample.index, sample.code) for sample in result.bad]


@pytest.mark.parametrize("start", ["main", "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_it_goes_on_past_every_kind_of_fault(start):
    flaws = dict(enumerate(["error", "segfault", "exit", "hang", "grey", "nan", "no label"], 500))
    result = scan(Flawed(3000, {**flaws, 2999: "error"}), start=start, workers=2, stall=0.5)
    assert (result.total, result.read, result.complete, result.ok) == (3000, 3000, True, False)
    assert [(sample.index, sample.code, sample.cause) for sample in result.bad] == [
        (500, "dataset-error", "OSError: record 500 is truncated"),
        (501, "worker-crash", "died with SIGSEGV(-11)"),
        (502, "worker-crash", "died with exit code 3"),
        (503, "hang", "made no progress for 0.5 s"),
        (
            504,
            "odd-sample",
            "sample['image'] has shape [1, 2, 2], and nearly all others have [3, 2, 2]",
        ),
        (505, "odd-sample", "sample['image'] holds NaN"),
        (506, "odd-sample", "sample lacks ['label'], which nearly all others have"),
        (2999, "dataset-error", "OSError: record 2999 is truncated"),
    ]
    assert result.findings[0].indices == [500, 2999]
    assert "ctypes.string_at(0)" in result.text and "time.sleep(600)" in result.text


def test_leaving_the_bad_ones_out_mends_the_dataset():
    data = Flawed(200, {3: "error", 9: "segfault", 50: "grey"})
    bad = {sample.index for sample in scan(data).bad}
    kept = Subset(data, [index for index in range(len(data)) if index not in bad])
    labels = [batch["label"] for batch in DataLoader(kept, batch_size=16)]
    assert torch.cat(labels).tolist() == sorted(set(range(200)) - {3, 9, 50})


def test_records_ids_and_the_users_own_check():
    data = Subset(Flawed(100, {40: "error", 41: "grey"}), range(30, 100))
    result = scan(data, sample_id=lambda s: s["label"], each_sample=lambda s: s["label"] != 77)
    assert [(each.index, each.record, each.id) for each in result.bad] == [
        (10, "dataset.dataset[40]", None),
        (11, "dataset.dataset[41]", "41"),
        (47, "dataset.dataset[77]", "77"),
    ]


def test_a_lazily_opened_image_is_decoded_and_sizes_may_vary(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(30)]
    for number, path in enumerate(paths):
        image = Image.effect_noise((40 + number, 90 - number), 50)
        image.convert("L" if number == 4 else "RGB").save(path)
    paths[20].write_bytes(paths[20].read_bytes()[:-300])

    class Photos(Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return Image.open(paths[index]), index

    result = scan(Photos())
    assert listed(result) == [(4, "odd-sample"), (20, "dataset-error")]
    assert result.files == [str(paths[4]), str(paths[20])]


def varying(number):
    draw = random.Random(number)
    objects = draw.randrange(5)
    return {
        "tokens": [1] * draw.randint(1, 200),
        "clipped": torch.ones(min(512, draw.randint(400, 4000))),
        "boxes": numpy.zeros((objects, 4)),
        "objects": [{"area": 1.5, "name": "x" * number} for _ in range(objects)],
        "caption": None if number % 3 else "text",
        "name": numpy.str_("n" * (1 + (number == 7))),
        "price": 3 if number == 5 else 2.5,
        "large": torch.full((4,), 60000.0, dtype=torch.float16),
        "mask": torch.tensor([0, -float("inf")]),
    }


def test_what_varies_by_design_is_not_odd():
    result = scan([varying(number) for number in range(600)])
    assert result.bad == []
    assert result.caveats == [
        "sample['mask'] is not finite in 600 of 600 samples, which is taken to be meant"
    ]


def test_odd_samples_that_come_first_are_still_the_odd_ones():
    result = scan(Flawed(4000, dict.fromkeys(range(150), "grey")))
    assert [sample.index for sample in result.bad] == list(range(150))
    assert scan(Flawed(100, {5: "grey"}), ignore="odd-sample").ok


@pytest.mark.parametrize(
    ("stream", "bad", "read", "total"),
    [
        (Mapped({7: "error", 20: "grey"}), [(7, "dataset-error"), (20, "odd-sample")], 50, 50),
        (Generated({7: "error", 20: "error"}), [(7, "dataset-error")], 8, None),
        (Mapped({3: "nan", 9: "segfault"}), [(3, "odd-sample"), (9, "worker-crash")], 10, None),
    ],
)
def test_a_stream_is_read_as_far_as_it_can_go(stream, bad, read, total):
    result = scan(stream)
    assert (listed(result), result.read, result.total) == (bad, read, total)
    assert result.complete == (total is not None) == ("cannot go on" not in result.text)


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


def test_a_stream_with_no_end_needs_a_limit_and_resumes_past_it(tmp_path):
    assert scan(Endless(), limit=300, journal=tmp_path / "j").read == 300
    result = scan(Endless(), limit=500, journal=tmp_path / "j")
    assert (result.read, result.complete, result.ok) == (500, False, True)


class Mounted(Flawed):
    def __init__(self, marker, length):
        super().__init__(length)
        self.marker = marker

    def __getitem__(self, index):
        os.stat(self.marker)
        return index


def test_a_missing_mount_stops_the_scan_and_is_not_remembered(tmp_path):
    data, journal = Mounted(tmp_path / "mount", 5000), tmp_path / "j"
    result = scan(data, journal=journal, ignore="dataset-error")
    assert not result.ok and result.read < 1000
    assert "stopped early" in result.text and "mounted" in result.text
    data.marker.mkdir()
    result = scan(data, journal=journal)
    assert (result.bad, result.read) == ([], 5000)


def test_a_bad_beginning_does_not_stop_it():
    result = scan(Flawed(3000, dict.fromkeys(range(1000), "error")))
    assert (len(result.bad), result.complete) == (1000, True)


@pytest.mark.parametrize("empty", [Flawed(0), Generated(length=0)])
def test_no_data_is_no_pass(empty):
    with pytest.raises(UsageError, match="Is its data there"):
        scan(empty)


class ByName(Dataset):
    def __getitem__(self, key):
        return self.table[key]


def open_table(_):
    get_worker_info().dataset.table = {("a", 1): 1, ("b", 2): 2}


def test_several_loaders_with_their_own_keys_and_init():
    keys = [("b", 2), ("c", 3), ("a", 1), ("b", 2)]
    loaders = {
        "train": DataLoader(Flawed(20, {2: "error"})),
        "named": DataLoader(ByName(), sampler=keys, worker_init_fn=open_table),
    }
    result = scan(loaders)
    assert [(each.loader, each.index) for each in result.bad] == [("train", 2), ("named", ("c", 3))]
    assert result.total == 23


class Cuts:
    """It prints, and compares, as its length."""

    def __init__(self, ids):
        self.ids = ids

    def __repr__(self):
        return f"Cuts(len={len(self.ids)})"

    def __eq__(self, other):
        return len(self.ids) == len(other.ids)

    def __hash__(self):
        return len(self.ids)


class ByGroup(Dataset):
    def __getitem__(self, key):
        assert 33 not in getattr(key, "ids", key)
        return 1


def refilled(key, ids):
    for start in range(0, 80, 4):
        ids[:] = range(start, start + 4)
        yield key


def test_keys_that_look_alike_are_all_read_in_one_order():
    keys = [Cuts(set(range(start, start + 4))) for start in range(0, 80, 4)]
    first, second = (
        scan(DataLoader(ByGroup(), sampler=order, batch_size=None))
        for order in (keys, [*keys[::-1], Cuts({0, 1, 2, 3})])
    )
    assert (first.read, second.read, len(first.bad)) == (20, 20, 1)
    assert first.bad == second.bad and first.bad[0].index.startswith("Cuts(len=4) (key ")


def test_keys_that_show_no_content_are_all_read():
    keys = [object() for _ in range(9)]
    loader = DataLoader(dict.fromkeys(keys[1:], 1), sampler=keys, batch_size=None)
    assert len(scan(loader).bad) == 1


def test_a_sampler_that_refills_one_key():
    ids = []
    result = scan(DataLoader(ByGroup(), sampler=refilled(ids, ids), batch_size=None))
    assert (result.read, listed(result)) == (20, [((32, 33, 34, 35), "dataset-error")])
    with pytest.raises(UsageError, match="changes one Cuts"):
        scan(DataLoader(ByGroup(), sampler=refilled(Cuts(ids), ids), batch_size=None))


def test_a_file_that_readers_inherit_spoils_no_sample(tmp_path):
    (tmp_path / "rows").write_bytes(numpy.arange(20_000, dtype="<u4").tobytes())

    class Rows(Flawed):
        def __getitem__(self, index):
            file.seek(4 * index)
            assert int.from_bytes(file.read(4), "little") == index
            return index

    with io.FileIO(tmp_path / "rows") as file:
        assert scan(Rows(20_000), workers=3).bad == []


def test_a_source_that_raises():
    with pytest.raises(LoaderFailure, match=r"source-error.*ZeroDivisionError"):
        scan(lambda: 1 / 0)


@pytest.mark.dataloader(start="fork")
def test_the_fixture_fails_on_a_bad_sample(dl):
    assert dl.scan(Flawed(40)).read == 40
    with dl.finds("odd-sample", match="holds NaN") as found:
        dl.scan(Flawed(40, {11: "nan"}))
    assert found.finding.indices == [11]


def long_one():
    return DataLoader(Flawed(200_000, {150_001: "error"}), batch_size=10)


def test_a_check_says_what_share_it_read(run):
    result = run(long_one, "main", {"batches": 100})
    assert result.ok
    assert result.caveats[1].startswith("only 1,000 of the 200,000 samples (0.5%) were read")
    assert result.caveats[1].endswith("test_scan.py:long_one")
    stopped = run(Flawed(100, {9: "error"}), "main", {"ignore": "dataset-error"})
    assert "only 9 of the 100 samples (9%) were read" in stopped.caveats[1]
    own_order = run(Flawed(100), "main", {"batches": 5}, batch_sampler=[[n] for n in range(50)])
    assert "only 5 of the 100 samples (5%)" in own_order.caveats[1]
