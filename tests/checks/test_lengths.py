"""A wrong `len(loader)`, an epoch that is empty, and the healthy loaders that look like them."""

import itertools
import random

import pytest
import torch
from loaders import Numbers, share
from pasting import as_list, code_in, editor_fixture, prose_of, values_of  # noqa: F401
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from pytest_dataloader.features.script.source import CheckedScript

TWO_EPOCHS = {"epochs": 2}
ROUNDS_DOWN = """
    class Fours:
        def __iter__(self):
            return (list(range(start, min(start + 4, 18))) for start in range(0, 18, 4))

        def __len__(self):
            return 18 // 4

        # FIX

    def build():
        return DataLoader(range(18), batch_sampler=Fours())
"""
GENERATOR = """
    # FIX

    def order():
        yield from range(8)

    def build():
        return DataLoader(range(8), batch_size=2, sampler=order())

    def mended():
        return DataLoader(range(8), batch_size=2, sampler=Repeatable(order))
"""


@pytest.mark.parametrize("start", ["main", "fork"])
def test_a_length_that_is_one_out_is_named_and_the_fix_works(run, find, editor, start):
    found = find("length-mismatch", editor.save(ROUNDS_DOWN).build, start)
    assert "len(loader) is 4, but 5 batches came: Fours.__len__" in found.text
    mended = editor.save(ROUNDS_DOWN, fix=code_in(found)[0]).build
    assert (run(mended, start).findings, len(mended())) == ([], 5)


def test_a_run_that_is_cut_short_counts_at_the_sampler(find, editor):
    found = find("length-mismatch", editor.save(ROUNDS_DOWN).build, "main", {"batches": 2})
    assert "the sampler asks for 5 batches" in found.text


class EveryOther(SequentialSampler):
    def __iter__(self):
        return iter(range(0, len(self.data_source), 2))


def test_an_inherited_length_is_said_to_be(find):
    found = find("length-mismatch", range(16), "main", sampler=EveryOther(range(16)), batch_size=2)
    assert "EveryOther, which inherits it from SequentialSampler" in prose_of(found)


class Curriculum:
    def __init__(self, follows):
        self.size, self.follows = 4, follows

    def __iter__(self):
        return iter(range(self.size))

    def __len__(self):
        return self.size if self.follows else 4


def widen(loader, epoch):
    loader.sampler.size = 4 + epoch


def test_a_length_must_follow_before_epoch(run, find):
    arguments = (range(8), "main", TWO_EPOCHS)
    found = find("length-mismatch", *arguments, sampler=Curriculum(False), before_epoch=widen)
    assert "is 4, but 5 batches came in epoch 1" in found.text
    assert run(*arguments, sampler=Curriculum(True), before_epoch=widen).ok


class Claims(IterableDataset):
    def __init__(self, claimed, items=40):
        self.claimed, self.items = claimed, items

    def __len__(self):
        return self.claimed

    def __iter__(self):
        start, step = share()
        return iter(range(start, self.items, step))


@pytest.mark.parametrize("start", ["main", "fork"])
def test_a_stream_that_counts_its_files_is_named(find, start):
    found = find("length-mismatch", Claims(4), start, batch_size=2)
    assert "len(loader) is 2, but 20 batches came: Claims.__len__" in found.text


class CountsSamples:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader.dataset)

    def __iter__(self):
        return iter(self.loader)


def test_a_wrappers_length_is_its_own(find):
    found = find(
        "length-mismatch", lambda: CountsSamples(DataLoader(Numbers(), batch_size=4)), "main"
    )
    assert "that of the loader, CountsSamples" in prose_of(found)


def test_a_scripts_loader_is_checked(find, editor):
    module = editor.save(ROUNDS_DOWN + "\n    if __name__ == '__main__':\n        list(build())")
    find("length-mismatch", CheckedScript(module.__file__, ()), "main")


class PacksAtRandom:
    def __len__(self):
        return 7

    def __iter__(self):
        return ([index] for index in range(random.randint(8, 12)))


class Endless:
    def __len__(self):
        return 4

    def __iter__(self):
        return itertools.cycle(range(4))


class SizedForFourWorkers(Claims):
    def __iter__(self):
        start, step = share()
        return itertools.islice(itertools.count(start, step), self.claimed // 4)


ESTIMATES = {
    "stream": lambda: DataLoader(Claims(60), batch_size=2),
    "sampler": lambda: DataLoader(range(12), batch_sampler=PacksAtRandom()),
    "for_its_workers": lambda: DataLoader(SizedForFourWorkers(32), num_workers=4),
}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", ESTIMATES)
def test_an_estimate_is_a_caveat(run, name):
    result = run(ESTIMATES[name], "main")
    assert result.ok
    assert [caveat for caveat in result.caveats if "taken for an estimate" in caveat]


def test_short_batches_at_the_workers_ends_are_nothing(run):
    result = run(Claims(20, items=20), "fork", batch_size=4)
    assert (result.batches, result.findings, result.caveats) == (6, [], [])


def test_an_endless_sampler_may_name_any_length(run):
    result = run(range(4), "main", {"batches": 20, **TWO_EPOCHS}, sampler=Endless())
    assert (result.findings, result.caveats) == ([], ["cut short after 20 batches"])


class SpoiltByItsLength:
    def __init__(self):
        self.indices = [0, 1, 2]

    def __len__(self):
        self.indices = [0, 0, 0]
        return 3

    def __iter__(self):
        return iter(self.indices)


def test_the_cells_own_run_never_asks_for_the_length(run):
    result = run(range(3), "main", sampler=SpoiltByItsLength(), step=as_list)
    assert values_of(result) == [0, 1, 2]


@pytest.mark.parametrize(("start", "batches"), [("main", 100), ("fork", 100), ("main", 1)])
def test_a_used_up_sampler_is_named_and_the_fix_works(run, find, editor, start, batches):
    settings = {**TWO_EPOCHS, "batches": batches}
    found = find("missing-samples", editor.save(GENERATOR).build, start, settings)
    assert "the sampler (generator) is used up, so epoch 1 is empty" in found.text
    mended = editor.save(GENERATOR, fix=code_in(found)[0]).mended
    assert values_of(run(mended, start, TWO_EPOCHS, step=as_list)) == 2 * list(range(8))


class KeepsItsIterator(IterableDataset):
    def __init__(self):
        self.rows = iter(torch.arange(16.0).reshape(8, 2))

    def __iter__(self):
        return self.rows


class RepeatsNothing:
    def __init__(self):
        self.loader = DataLoader(range(4))
        self.batches = iter(self.loader)

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("source", "holder"), [(KeepsItsIterator, "dataset"), (RepeatsNothing, "loader")]
)
def test_whatever_keeps_its_iterator_is_named(find, source, holder):
    found = find("missing-samples", source, "main", TWO_EPOCHS)
    assert f"the {holder} ({source.__name__}) is used up" in found.text


class Refilled:
    indices = ()

    def __iter__(self):
        return iter(self.indices)


def refill(loader, epoch):
    loader.sampler.indices = iter(range(4))


def rest_in_second_epoch(loader, epoch):
    loader.sampler.indices = [] if epoch else [0, 1]


def test_a_sampler_that_before_epoch_fills_is_sound(run):
    settings = {**TWO_EPOCHS, "batches": 2}
    assert run(range(4), "main", settings, sampler=Refilled(), before_epoch=refill).ok


def test_an_epoch_that_is_empty_on_purpose_is_a_caveat(run):
    result = run(
        range(4), "main", TWO_EPOCHS, sampler=Refilled(), before_epoch=rest_in_second_epoch
    )
    assert (result.findings, result.caveats) == ([], ["the loader gave no batch in epoch 1"])
