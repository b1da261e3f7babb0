"""A dataset that changes its own data as it is read, and healthy ones that look like it."""

import random

import numpy as np
import pytest
import torch
from pasting import as_list, code_in, editor_fixture, values_of  # noqa: F401

TWO_EPOCHS = {"epochs": 2}
CENTRED = """
    import copy

    class Centred:
        def __init__(self):
            self.rows = np.arange(32.0).reshape(16, 2)

        def __len__(self):
            return 16

        def __getitem__(self, index):
            record = self.rows[index]
            # FIX
            record -= 1
            return record
"""


@pytest.mark.parametrize(("start", "persistent"), [("main", False), ("fork", True)])
def test_it_is_named_and_the_fix_works(run, find, editor, start, persistent):
    settings = {**TWO_EPOCHS, "persistent": persistent}
    found = find("dataset-mutated", editor.save(CENTRED).Centred(), start, settings)
    assert (found.culprits, found.indices, found.basis) == (["dataset.rows"], [0], "compared")
    mended = editor.save(CENTRED, fix=code_in(found)[0]).Centred()
    rows = values_of(run(mended, start, settings, step=as_list))
    assert rows == 2 * [[2 * n - 1, 2 * n] for n in range(16)]


def test_workers_that_hide_it_are_not_blamed(find, editor):
    found = find("dataset-mutated", editor.save(CENTRED).Centred(), "fork", TWO_EPOCHS)
    assert found.without_workers and "workers hide it" in found.text


class Halves(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index].div_(2)


class HalvesShared:
    def __init__(self):
        self.rows = torch.ones(4, 2).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index].div_(2)


@pytest.mark.parametrize(
    ("source", "start", "culprit"),
    [
        (lambda: Halves(torch.ones(4, 2)), "spawn", "dataset.tensors"),
        (HalvesShared, "fork", "dataset.rows"),
    ],
)
def test_new_workers_inherit_writes_to_shared_tensors(find, source, start, culprit):
    found = find("dataset-mutated", source, start, TWO_EPOCHS)
    assert found.culprits == [culprit] and "workers hide it" not in found.text


class Healthy:
    def __init__(self):
        self.cache, self.reads, self.rng = {}, [0] * 16, random.Random(0)

    def __len__(self):
        return 16


class FillsACache(Healthy):
    def __getitem__(self, index):
        return self.cache.setdefault(index, np.full(2, index))


class CachesAndAugments(FillsACache):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.rng.random()


class CountsEachSamplesReads(Healthy):
    def __getitem__(self, index):
        self.reads[index] += 1
        return np.full(2, index), self.reads[index]


@pytest.mark.parametrize("kind", [FillsACache, CachesAndAugments, CountsEachSamplesReads])
def test_a_look_alike_stays_silent(run, kind):
    result = run(kind(), "main", TWO_EPOCHS, shuffle=True)
    assert (result.findings, result.caveats) == ([], [])


@pytest.mark.slow
def test_its_reproducer_is_verified(project):
    project.write("import numpy as np\n" + CENTRED.replace("\n    ", "\n"), "data.py")
    project.write("from data import Centred\ndef test_it(dl): dl.check(Centred)")
    project.pytest("--dl-start=main", "--dl-epochs=2", "--dl-repro=out")
    assert project.runs[0]["findings"][0]["reproducer"]["verified"]
