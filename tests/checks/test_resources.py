"""A resource that ran out is named as such, and the fix for it works."""

import re
import resource
import textwrap

import psutil
import pytest
import torch
from loaders import MIB, Blocks
from torch.utils.data import DataLoader

from pytest_dataloader.model.codes import COMPARED


class Lists:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [torch.full((2,), index) for _ in range(150)]


def total(batch):
    return sum(tensor.sum().item() for tensor in batch)


def limited(limit, backend):
    return {"open_files": limit, "shm_backend": backend, "shm": "64M", "ignore": COMPARED}


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("limit", [16, 21, 26, 33, 62, 63, 64, 65, 128])
def test_whichever_call_meets_the_limit(find, backend, start, limit):
    found = find("open-files-exhausted", Lists(), start, limited(limit, backend), batch_size=None)
    assert f"its limit of {limit} open files" in found.text and "Too many open files" in found.text


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_sharing_by_name_reaches_the_workers(run, find, backend, start, tmp_path, monkeypatch):
    settings = limited(64, backend)
    text = find("open-files-exhausted", Lists(), start, settings, batch_size=None).text
    code = textwrap.dedent(re.search(r"^    def .*\n.*", text, re.M)[0])
    (tmp_path / f"pasted_{backend}_{start}.py").write_text(f"import torch\n{code}\n")
    monkeypatch.syspath_prepend(tmp_path)
    fix = __import__(f"pasted_{backend}_{start}").share_by_name
    result = run(Lists(), start, settings, batch_size=None, worker_init_fn=fix, step=total)
    assert result.ok and result.steps == [0, 300, 600, 900]


class Stacked(Lists):
    def __getitem__(self, index):
        return torch.stack(super().__getitem__(index))


def test_stacking_needs_few_descriptors(run, backend):
    result = run(Stacked(), "fork", limited(64, backend), batch_size=None, step=total)
    assert result.ok and result.steps == [0, 300, 600, 900]


@pytest.mark.parametrize("copies", [False, True])
def test_keeping_copies_frees_the_descriptors(run, copies):
    kept = []

    def keep(batch):
        kept.append(batch.clone() if copies else batch)
        return batch.item()

    def source():
        return Keeps(range(100), num_workers=1)

    class Keeps(DataLoader):
        def __iter__(self):
            return map(keep, super().__iter__())

    result = run(source, settings={"open_files": 64}, step=int)
    assert result.steps == list(range(100)) if copies else "clone()" in result.findings[0].text


class Reads:
    def __init__(self, closes):
        self.closes, self.files = closes, []

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.files.append(open(__file__, "rb"))  # noqa: SIM115
        first = self.files[-1].read(1)
        if self.closes:
            self.files.pop().close()
        return first


def test_closing_each_file(run, find):
    assert (
        "Close each" in find("open-files-exhausted", Reads(False), "fork", {"open_files": 64}).text
    )
    result = run(Reads(True), "fork", {"open_files": 64}, batch_size=None, step=bytes)
    assert result.ok and result.steps == [b'"'] * 200


class OneValue:
    """Takes no memory until it is stacked."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor(index, dtype=torch.uint8).expand(200 * MIB)


def little_address_space(worker_id):
    most = psutil.Process().memory_info().vms + 350 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def test_address_space_is_not_taken_for_a_bad_sample(find, backend):
    settings, init = {"shm_backend": backend}, little_address_space
    found = find("memory-limit", OneValue(), "fork", settings, batch_size=4, worker_init_fn=init)
    assert "address space" in found.text and found.basis == "observed"


class ReadsAhead:
    """Holds a batch more than the loop does, as accelerate's wrapper does."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        batches = iter(self.loader)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current


def firsts(batch):
    return batch[:, 0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda loader: loader, ReadsAhead])
def test_each_fix_for_a_full_dev_shm(run, find, backend, wrap):
    def source(**changes):
        options = {"batch_size": 8, "num_workers": 2, "prefetch_factor": 3, **changes}
        return lambda: wrap(DataLoader(Blocks(MIB, 96), **options))

    settings = {"shm": "50M", "shm_backend": backend}
    text = find("shm-exhausted", source(), settings=settings).text
    fixes = [eval(f"dict({line})") for line in re.findall(r"- use (.*) \(tried\)", text)]
    size = re.search(r"--shm-size=(\d+m)", text)[1]
    assert len(fixes) == 2
    results = [run(source(**fix), settings=settings, step=firsts) for fix in fixes]
    results.append(run(source(), settings={**settings, "shm": size}, step=firsts))
    results.append(run(source(num_workers=0, prefetch_factor=None), "main", settings, step=firsts))
    for result in results:
        assert result.ok and [n for batch in result.steps for n in batch] == list(range(96))


class Table:
    def __init__(self, rows, clones=False):
        self.rows, self.clones = rows, clones

    def __len__(self):
        return 8

    def __getitem__(self, index):
        row = torch.as_tensor(self.rows[index][:4])
        return row.clone() if self.clones else row


@pytest.mark.parametrize(
    ("start", "batch_size", "words", "mend"),
    [
        ("spawn", 1, "as a NumPy array", lambda rows: Table(rows.numpy())),
        ("fork", None, "view.clone()", lambda rows: Table(rows, clones=True)),
    ],
)
def test_the_fixes_for_a_large_storage(run, find, start, batch_size, words, mend):
    rows, settings = torch.arange(8.0).repeat_interleave(MIB // 2).view(8, -1), {"shm": "8M"}
    assert words in find("shm-exhausted", Table(rows), start, settings, batch_size=batch_size).text
    result = run(mend(rows), start, settings, batch_size=batch_size, step=total)
    assert result.ok and result.steps == [4 * index for index in range(8)]


def test_leaving_the_outsized_sample_out(run, find):
    samples = [torch.full((4 * MIB if index == 5 else 2,), float(index)) for index in range(8)]
    options = {"settings": {"shm": "8M"}, "batch_size": 4, "collate_fn": list}
    (index,) = find("shm-exhausted", samples, **options).indices
    result = run(samples[:index] + samples[index + 1 :], step=total, **options)
    assert result.ok and result.steps == [2 * (0 + 1 + 2 + 3), 2 * (4 + 6 + 7)]
