"""Samples that later reads write over, and healthy ones that also share memory."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from loaders import Numbers, share
from pasting import as_list, code_in, editor_fixture, values_of  # noqa: F401
from torch.utils.data import IterableDataset, Subset

REUSES = """
    import copy

    class Reads:
        def __init__(self):
            self.buffer = {make}

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.buffer[:] = {fill}
            value = {view}
            # FIX
            return value
"""
BUFFERS = {
    "array": ("np.zeros(2)", "index", "self.buffer"),
    "tensor": ("torch.zeros(2)", "index", "self.buffer"),
    "tensor_over_array": ("np.zeros(2)", "index", "torch.from_numpy(self.buffer)"),
    "moving_crop": ("np.zeros(8)", "index", "self.buffer[index % 3 :][:2]"),
    "list": ("[]", "[index, index]", "self.buffer"),
}


def rows(samples):
    return torch.tensor([[float(number) for number in sample] for sample in samples])


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_is_named_and_the_fix_works(run, find, editor, name):
    make, fill, view = BUFFERS[name]
    source, options = REUSES.format(make=make, fill=fill, view=view), {"collate_fn": rows}
    found = find("aliased-samples", editor.save(source).Reads, "main", batch_size=4, **options)
    assert (found.culprits, found.indices, found.basis) == (["dataset.buffer"], [0], "compared")
    mended = editor.save(source, fix=code_in(found)[0]).Reads
    result = run(mended, "main", batch_size=4, step=as_list, **options)
    assert values_of(result) == [[n, n] for n in range(8)]


class OneRecord(IterableDataset):
    def __iter__(self):
        start, step = share()
        record = {}
        for number in range(start, 16, step):
            record["label"] = number
            yield record


class ClearsItsTokens(IterableDataset):
    def __iter__(self):
        tokens = []
        for number in range(40):
            tokens.append(number)
            if len(tokens) == 2:
                yield {"tokens": tokens}
                tokens.clear()


@pytest.mark.parametrize(
    ("kind", "start", "holder"),
    [
        (OneRecord, "fork", "record (in __iter__)"),
        (ClearsItsTokens, "main", "tokens (in __iter__)"),
    ],
)
def test_a_streams_variable_is_named(find, kind, start, holder):
    found = find("aliased-samples", kind, start, batch_size=4, collate_fn=list)
    assert (found.culprits, found.without_workers) == ([holder], True)


class Noise(Numbers):
    buffers = None

    def __getitem__(self, index):
        if self.buffers is None:
            return np.full(2, float(index))
        return np.random.default_rng().random(out=self.buffers[index % 2])


def allocate(worker):
    torch.utils.data.get_worker_info().dataset.buffers = np.zeros((2, 2))


def test_a_ring_of_buffers_that_only_workers_have(find):
    found = find("aliased-samples", Noise, "fork", batch_size=4, worker_init_fn=allocate)
    assert (found.culprits, found.without_workers) == (["dataset.buffers"], False)


@dataclasses.dataclass
class Record:
    label: int = 0


class InBulk(Numbers):
    record = Record()

    def __getitems__(self, indices):
        return [self.read(index) for index in indices]

    def read(self, index):
        self.record.label = index
        return index, self.record


def test_an_object_behind_a_subset_that_is_read_in_bulk(find):
    source = Subset(InBulk(), [4, 5, 6, 7])
    found = find("aliased-samples", source, "main", batch_size=4, collate_fn=len)
    assert "share sample[1], which lies in dataset.dataset.record" in found.text


class Sound:
    def __init__(self):
        self.mask, self.series = torch.ones(4), np.arange(32.0)
        self.counts, self.log, self.cache = {"reads": 0}, [], {}

    def __len__(self):
        return 16


class Constant(Sound):
    def __getitem__(self, index):
        return index, self.mask


class Windows(Sound):
    def __getitem__(self, index):
        return self.series[index : index + 8]


class CachedByClass(Sound):
    def __getitem__(self, index):
        return self.cache.setdefault(int(torch.randint(2, ())), torch.rand(4))


class Bookkeeping(Sound):
    def __getitem__(self, index):
        self.counts["reads"] += 1
        self.log.append(index)
        return index, self.counts, self.log


@pytest.mark.parametrize("kind", [Constant, Windows, CachedByClass, Bookkeeping])
def test_what_is_shared_and_sound_stays_silent(run, kind):
    result = run(kind, "main", batch_size=4, collate_fn=len)
    assert (result.findings, result.caveats) == ([], [])


def test_a_buffer_is_sound_in_batches_of_one(run, editor):
    source = REUSES.format(make="np.zeros(1)", fill="index", view="self.buffer")
    result = run(editor.save(source).Reads, "fork", batch_size=1, step=as_list)
    assert values_of(result) == [[n] for n in range(8)]


@pytest.mark.parametrize(
    "name", ["array", "tensor", pytest.param("tensor_over_array", marks=pytest.mark.slow)]
)
def test_whole_batches_may_share_a_buffer_only_with_no_workers(run, find, editor, name):
    make, fill, view = BUFFERS[name]
    source = REUSES.format(make=make, fill=fill, view=view)
    expected = [n for n in range(8) for _ in range(2)]
    faulty = editor.save(source).Reads
    assert values_of(run(faulty, "main", batch_size=None, step=as_list)) == expected
    found = find("aliased-samples", faulty, "fork", batch_size=None)
    assert (found.culprits, found.without_workers) == (["dataset.buffer"], False)
    mended = editor.save(source, fix=code_in(found)[0]).Reads
    assert values_of(run(mended, "fork", batch_size=None, step=as_list)) == expected


class PadsInPlace:
    def __init__(self):
        self.out = torch.zeros(4, 2, dtype=torch.int64)

    def __call__(self, samples):
        return {"x": torch.stack(samples, out=self.out)}


def test_the_buffer_of_a_collate_fn_is_named(find):
    found = find("aliased-samples", Numbers(16), "fork", batch_size=4, collate_fn=PadsInPlace())
    assert "share batch['x'], which lies in collate_fn.out" in found.text


@pytest.mark.parametrize("kind", [Constant, Windows, Bookkeeping])
def test_what_batches_share_and_is_sound_stays_silent(run, kind):
    assert run(kind, "fork", batch_size=None).findings == []


class Unusual(Numbers):
    def __getitem__(self, index):
        dense = torch.ones(2, 2)
        tensors = dense.to_sparse(), dense.to("meta"), torch.nested.nested_tensor([*dense])
        return *tensors, dense[:0], np.arange(4)[::-1], np.array([None]), bytearray(2)


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
def test_values_with_no_plain_memory_are_let_through(run):
    assert run(Unusual, "main", batch_size=4, collate_fn=len).findings == []


class SortedLabels(Sound):
    def __getitem__(self, index):
        return self.mask.fill_(index // 10)


class NoiseInOneRecord(Sound):
    def __getitem__(self, index):
        self.cache["x"] = np.random.default_rng().random(2)
        return self.cache


@pytest.mark.parametrize(("kind", "index"), [(SortedLabels, 8), (NoiseInOneRecord, 0)])
def test_neither_equal_first_samples_nor_noise_hide_it(find, kind, index):
    assert find("aliased-samples", kind, "main", batch_size=4).indices == [index]


class SlidingWindow(IterableDataset):
    def __iter__(self):
        window = collections.deque([0, 0], maxlen=2)
        for number in range(8):
            window.append(number)
            yield window


def test_a_deque_is_a_buffer_too(find):
    found = find("aliased-samples", SlidingWindow, "main", batch_size=4, collate_fn=np.array)
    assert found.culprits == ["window (in __iter__)"]
