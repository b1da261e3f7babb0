"""The fixes for draws that repeat, and for streams that are split wrongly."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from pasting import as_list, assert_fresh_noise, code_in, prose_of, values_of
from pasting import editor_fixture as editor_fixture

from pytest_dataloader.objects import generators

TWO_EPOCHS = {"epochs": 2}
PERSISTENT = {"epochs": 2, "persistent": True}
BATCHES = {"batch_size": 4, "step": as_list}

EVERY_KIND = """
    RNG = np.random.default_rng(5)

    class Masking:
        def __init__(self):
            self.rng = np.random.default_rng(6)

        def __call__(self, samples):
            return torch.tensor(samples, dtype=torch.float64) + self.rng.random() / 10

    class Noisy(Dataset):
        def __init__(self):
            self.plain = random.Random(1)
            self.parts = {"a.b": [np.random.Generator(np.random.Philox(2))]}
            self.legacy = np.random.RandomState(3)
            self.generator = torch.Generator().manual_seed(4)

        def __len__(self):
            return 32

        def draws(self):
            by_torch = torch.rand((), generator=self.generator, dtype=torch.float64).item()
            by_numpy = self.parts["a.b"][0].random(), self.legacy.rand(), RNG.random()
            return [self.plain.random(), by_torch, *by_numpy]

        def __getitem__(self, index):
            return [index + draw / 10 for draw in self.draws()]

        # METHODS

    def collate(samples, masking):
        noise = masking([row[0] // 1 for row in samples]) + torch.arange(len(samples)) / 100
        return torch.cat([torch.tensor(samples, dtype=torch.float64), noise[:, None]], dim=1)

    collate_fn = functools.partial(collate, masking=Masking())
    # FIX
"""


def first_numbers(batch):
    return batch.reshape(len(batch), -1)[:, 0].tolist()


def column(result, number):
    steps = [[row[number] for row in batch] for batch in result.steps]
    return replace(result, steps=steps)


def test_one_fix_seeds_every_kind_in_every_place(run, find, editor):
    broken = editor.save(EVERY_KIND)
    found = find("duplicate-randomness", broken.Noisy(), collate_fn=broken.collate_fn, **BATCHES)
    assert len(found.culprits) == 6
    # torch cannot send a torch.Generator to a spawned worker, so that takes a fix of its own.
    unsent = find("unpicklable-state", broken.Noisy(), "spawn", {"workers": 1})
    methods = code_in(unsent)[0].replace("...", "torch.Generator()")
    blocks = {"fix": code_in(found)[0], "methods": methods}
    fixed = editor.save(EVERY_KIND, broken.__name__, **blocks)
    options = {"collate_fn": fixed.collate_fn, "worker_init_fn": fixed.worker_init_fn}
    for start, settings in [("fork", TWO_EPOCHS), ("spawn", PERSISTENT)]:
        result = run(fixed.Noisy(), start, settings, **options, **BATCHES)
        for number in range(6):
            assert_fresh_noise(column(result, number), 32)


INDEXED = """
    def make_noise():
        rng = np.random.default_rng(0)

        def noise():
            # IN_CLOSURE
            return rng.random()

        return noise

    def constant(worker_id):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    def by_id(worker_id):
        get_worker_info().dataset.rng.seed(worker_id)

    class Noisy(Dataset):
        def __init__(self, how):
            self.how, self.rng, self.twin = how, random.Random(1), random.Random(1)
            self.noise = make_noise() if how == "closure" else None
            self.lazy, self.reads = None, collections.Counter()

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return getattr(self, f"by_{self.how}")(index)

        def by_stored(self, index):
            return index + self.rng.random() / 2

        def by_globals(self, index):
            return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 4

        def by_twins(self, index):
            return torch.tensor([self.rng.random(), self.twin.random()], dtype=torch.float64)

        def by_closure(self, index):
            return index + self.noise() / 2

        def by_lazy(self, index):
            self.lazy = self.lazy or np.random.RandomState(0)
            # IN_LAZY
            return index + self.lazy.rand() / 2

        def by_count(self, index):
            self.reads[index] += 1
            seed = 100 * index + self.reads[index]
            # IN_COUNT
            return np.full(2, index + np.random.default_rng(seed).random() / 2)

    worker_init_fn = None
    # FIX
"""


@pytest.mark.parametrize(
    ("how", "init", "code", "place"),
    [
        ("globals", "constant", "duplicate-randomness", "fix"),
        ("stored", "by_id", "frozen-randomness", "fix"),
        ("closure", "worker_init_fn", "duplicate-randomness", "in_closure"),
        ("lazy", "worker_init_fn", "duplicate-randomness", "in_lazy"),
        ("count", "worker_init_fn", "frozen-randomness", "in_count"),
    ],
)
def test_a_map_style_dataset(run, find, editor, how, init, code, place):
    broken = editor.save(INDEXED)
    options = {"worker_init_fn": getattr(broken, init), **BATCHES}
    found = find(code, broken.Noisy(how), settings=TWO_EPOCHS, **options)
    fixed = editor.save(INDEXED, **{place: code_in(found)[0]})
    options = {"worker_init_fn": fixed.worker_init_fn, "batch_size": 4, "step": first_numbers}
    assert_fresh_noise(run(fixed.Noisy(how), settings=TWO_EPOCHS, **options), 32)


def test_generators_that_ran_in_step_stay_in_step(run, find, editor):
    found = find("duplicate-randomness", editor.save(INDEXED).Noisy("twins"), **BATCHES)
    fixed = editor.save(INDEXED, fix=code_in(found)[0])
    pairs = values_of(run(fixed.Noisy("twins"), worker_init_fn=fixed.worker_init_fn, **BATCHES))
    assert len({image for image, _ in pairs}) == 32
    assert all(image == mask for image, mask in pairs)


NOISY_STREAM = """
    class Records(IterableDataset):
        def __iter__(self):
            {seeding}
            # FIX
            start, step = share()
            return (n + {draw} / 2 for n in range(start, 64, step))
"""


@pytest.mark.parametrize(
    ("seeding", "draw"),
    [
        ("np.random.seed(0)", "np.random.rand()"),
        ("self.rng = np.random.default_rng(0)", "self.rng.random()"),
    ],
)
def test_a_stream_that_seeds_itself(run, find, editor, seeding, draw):
    source = NOISY_STREAM.format(seeding=seeding, draw=draw)
    found = find("duplicate-randomness", editor.save(source).Records(), **BATCHES)
    assert "Records.__iter__" in found.text
    fixed = editor.save(source, fix=code_in(found)[0])
    for start, settings in [("fork", TWO_EPOCHS), ("fork", PERSISTENT), ("main", TWO_EPOCHS)]:
        assert_fresh_noise(run(fixed.Records(), start, settings, **BATCHES), 64)


SHUFFLED_STREAM = """
    class Records(IterableDataset):
        def __init__(self, stored):
            self.stored, self.rng, self.passes = stored, random.Random(0), 0

        def __iter__(self):
            order_seed = self.passes = self.passes + 1
            # FIX
            rng = self.rng if self.stored else random.Random(order_seed)
            start, step = share()
            return iter(rng.sample(range(64), 64)[start::step])
"""


@pytest.mark.parametrize("stored", [True, False])
def test_a_shuffle_before_the_split_stays_alike_in_the_workers(run, find, editor, stored):
    broken = editor.save(SHUFFLED_STREAM).Records(stored)
    found = find("frozen-randomness", broken, settings=TWO_EPOCHS, **BATCHES)
    fixed = editor.save(SHUFFLED_STREAM, fix=code_in(found)[0])
    for settings in (TWO_EPOCHS, PERSISTENT):
        values = values_of(run(fixed.Records(stored), settings=settings, **BATCHES))
        assert sorted(values[:64]) == sorted(values[64:]) == list(range(64))
        assert values[:64] != values[64:]


@pytest.mark.parametrize("sample", ["[n + self.rng.random() / 2]", "n + self.rng.random() / 2, n"])
def test_a_streams_shuffle_is_not_seeded_apart_with_its_noise(run, find, editor, sample):
    source = f"""
        class Records(IterableDataset):
            def __init__(self):
                self.order, self.rng = random.Random(0), random.Random(1)

            def __iter__(self):
                # FIX
                start, step = share()
                for n in self.order.sample(range(64), 64)[start::step]:
                    yield {sample}
    """
    found = find("duplicate-randomness", editor.save(source).Records(), batch_size=4)
    assert found.culprits == ["dataset.rng"]
    fixed = editor.save(source, fix=code_in(found)[0])
    result = run(fixed.Records(), batch_size=4, step=lambda b: b[0].tolist())
    assert_fresh_noise(result, 64, epochs=1)


SPLIT = """
    class Records(IterableDataset):
        def __iter__(self):
            records = range(25)
            start, step = share()
            # FIX
            {split}
"""


@pytest.mark.parametrize(
    ("split", "code"),
    [
        ("yield from records", "duplicate-samples"),
        ("yield from records[start * (25 // step) :][: 25 // step]", "missing-samples"),
        ("yield from records[start::step][start::step]", "missing-samples"),
    ],
)
def test_a_stream_is_split_once(run, find, editor, split, code):
    found = find(code, editor.save(SPLIT.format(split=split)).Records(), **BATCHES)
    assert "in place of any split" in prose_of(found)
    fixed = editor.save(SPLIT.format(split=""), fix=code_in(found)[0])
    assert sorted(values_of(run(fixed.Records(), **BATCHES))) == list(range(25))


def refuse(*args, **kwargs):
    raise AssertionError("the user's method was run")


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (random.Random, ()),
        (np.random.RandomState, ()),
        (np.random.Generator, (np.random.PCG64(0),)),
        (torch.Generator, ()),
    ],
)
def test_a_generators_own_methods_are_not_run(base, arguments):
    names = [
        "getstate",
        "setstate",
        "getrandbits",
        "get_state",
        "set_state",
        "random",
        "random_sample",
    ]
    methods = {**dict.fromkeys(names, refuse), "bit_generator": property(refuse)}
    generator = type("Guarded", (base,), methods)(*arguments)
    state = generators.state_of(generator)
    generators.move_on(generator)
    assert generators.state_of(generator) != state
    generators.restore(generator, state)
    assert generators.state_of(generator) == state
