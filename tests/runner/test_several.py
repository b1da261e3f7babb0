"""Several loaders in a source, and the size that holds them all."""

import loaders
import pytest
from loaders import MIB, Blocks, Numbers
from torch.utils.data import DataLoader

import pytest_dataloader
from pytest_dataloader import UsageError


def blocks(**options):
    return DataLoader(Blocks(), num_workers=2, **options)


class Module:
    def setup(self, stage):
        vars(self)[stage] = blocks()

    def train_dataloader(self):
        return self.fit

    def val_dataloader(self):
        return [blocks()]

    def test_dataloader(self):
        return self.test


@pytest.mark.parametrize("limit", [None, "1G"])
@pytest.mark.parametrize(
    ("source", "names", "batches"),
    [
        (lambda: {"train": blocks(), "val": blocks()}, ["train", "val"], 11),
        (lambda: {"train": blocks(), "test": blocks()}, ["train", "test"], 6),
        ((blocks(), None, blocks()), ["loaders[0]", "loaders[2]"], 11),
        (Module, ["train", "val[0]", "test"], 11),
    ],
)
def test_those_that_live_together_count_together(run, source, names, batches, limit):
    result = run(source, settings={"shm": limit})
    assert [(each.name, each.batches) for each in result.loaders] == [(name, 24) for name in names]
    assert result.ok and round(result.shm.peak / MIB) == batches


def test_a_fault_names_its_loader(find):
    broken = DataLoader(Numbers(at=5, fault=loaders.missing))
    found = find("dataset-error", {"train": DataLoader(Numbers()), "val": broken})
    assert "the source's val" in found.text and found.without_workers
    stream = DataLoader(loaders.Stream(sharded=False))
    found = find("duplicate-samples", {"train": DataLoader(Numbers()), "val": stream})
    assert "the source's val" in found.text


class SharesItsDataset:
    def setup(self, stage):
        self.data = getattr(self, "data", [])
        self.data[:] = [len(stage)]

    def train_dataloader(self):
        return DataLoader(self.data)

    test_dataloader = train_dataloader


def test_a_later_stage_is_set_up_after_the_earlier_one_has_run(run):
    assert run(SharesItsDataset(), "main", step=int).steps == [len("fit"), len("test")]


def test_something_else_among_the_loaders_is_refused(run):
    with pytest.raises(UsageError, match=r"loaders\[1\] is 10 \(int\), and not a DataLoader"):
        run(lambda: (blocks(), 10))


@pytest.mark.slow
def test_the_reproducer_holds_the_loader_at_fault(project):
    project.tests("""
        from torch.utils.data import DataLoader

        def build():
            return {"train": DataLoader([0]), "val": DataLoader(Numbers(at=5, fault=missing))}

        def test_it(dl):
            dl.check(build)
    """)
    project.pytest("--dl-start=main", "--dl-repro=out")
    assert project.runs[0]["findings"][0]["reproducer"]["verified"]


def test_no_size_is_below_dockers_default():
    sizing = pytest_dataloader.size(range(4), start="fork")
    assert sizing.recommended == 64 * MIB and "NCCL" in sizing.text
