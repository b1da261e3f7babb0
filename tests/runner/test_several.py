"""Several loaders in a source or a script, and the size that holds them all."""

import json
import re
import sys

import loaders
import pytest
from loaders import MIB, Blocks, Numbers
from torch.utils.data import DataLoader

import pytest_dataloader
from pytest_dataloader import LoaderFailure, UsageError

pytestmark = pytest.mark.dataloader(start="fork")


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


def test_something_else_among_the_loaders_is_refused(run):
    with pytest.raises(UsageError, match=r"loaders\[1\] is 10 \(int\), and not a DataLoader"):
        run(lambda: (blocks(), 10))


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


SCRIPT = """
import os, sys, torch
from loaders import *
from torch.utils.data import DataLoader

def main():
{body}

if __name__ == "__main__":
    main()
"""
MID_EPOCH = """
    train = DataLoader(Blocks(2 * MIB, 96), batch_size=4, num_workers=2)
    val = DataLoader(Blocks(2 * MIB, 32), batch_size=4, num_workers=2)
    for step, batch in enumerate(train):
        if step == 12:
            for other in val:
                pass
"""


@pytest.fixture
def script(project):
    return lambda body: project.write(SCRIPT.format(body=body), "train.py")


@pytest.fixture
def command(project):
    return lambda *args: project.pytester.run(sys.executable, "-m", "pytest_dataloader", *args)


def test_the_first_advice_is_enough(script, command):
    script(MID_EPOCH)
    options = "--start=fork", "--ranks=2", "--json", "--trainer=fork"
    sizing = json.loads(command("size", "--script", "train.py", *options).stdout.str())
    assert round(sizing["minimum"] / MIB) == 2 * 11 * 8 and sizing["confirmed"]
    assert [each["batches"] for each in sizing["loaders"]] == [24, 8]
    failed = command("script", *options, "--shm=64M", "train.py")
    text = json.loads(failed.stdout.str())["runs"][0]["findings"][0]["text"]
    advised = re.search(r"--shm-size=(\d+m)", text)[1]
    assert advised == f"{sizing['recommended'] // MIB}m" and "NCCL" in text
    assert command("script", *options, f"--shm={advised}", "train.py").ret == 0


def test_arguments_that_could_be_the_scripts_or_ours_are_refused(command):
    result = command("size", "--script", "train.py", "--epochs", "3", "--lr", "0.1")
    assert result.ret == 2 and "put its own after --" in result.stderr.str()


@pytest.mark.dataloader(shm="1G")
def test_a_scripts_own_loop_is_measured(dl, script):
    gathers = """
    batches = iter(DataLoader(Blocks(), num_workers=2))
    for _ in range(5):
        group = None
        group = [next(batches) for _ in range(4)]
    """
    assert round(dl.script(script(gathers)).shm.peak / MIB) == 4 + 4


@pytest.mark.dataloader(batches=3, epochs=2)
@pytest.mark.parametrize("same_loader", [True, False])
def test_validation_is_reached(dl, script, same_loader):
    endless = f"""
    kept = DataLoader(Numbers(1000), num_workers=1)
    while True:
        for batch in kept if {same_loader} else DataLoader(Numbers(1000), num_workers=1):
            pass
        for batch in DataLoader(Numbers(2), num_workers=1):
            pass
    """
    given = [each.batches for each in dl.script(script(endless)).loaders]
    assert given == ([6, 2, 2] if same_loader else [3, 2, 3, 2])


@pytest.mark.dataloader(batches=3)
def test_a_fault_in_validation_is_found(dl, script):
    body = """
    for batch in DataLoader(Numbers(10**9), num_workers=1):
        pass
    for batch in DataLoader(Numbers(at=1, fault=missing), num_workers=1):
        pass
    """
    with dl.finds("dataset-error", match="fails with no workers too"):
        dl.script(script(body))


@pytest.mark.dataloader(batches=3)
@pytest.mark.parametrize(
    "saving",
    [
        "torch.save(1, 'model')",
        "open('model', 'w').close()",
        "os.remove('model')",
        "os.system('rm model')",
        "open('new', 'x').close(); os.replace('new', 'model')",
    ],
)
def test_nothing_is_saved_after_a_cut(dl, script, project, saving):
    body = f"""
    val = DataLoader(range(3))
    for batch in DataLoader(Numbers(100), num_workers=1):
        pass
    open("log", "a").close()
    {saving}
    """
    model = project.write("trained for a week", "model")
    caveats = dl.script(script(body)).caveats
    assert model.read_text() == "trained for a week" and (project.path / "log").exists()
    assert "train.py:8 was not reached" in caveats[0]


@pytest.mark.dataloader(batches=3)
def test_an_error_that_the_cut_may_have_caused_is_a_caveat(dl, script):
    result = dl.script(script("    assert len(list(DataLoader(range(9), num_workers=1))) == 9"))
    assert "raised AssertionError after an epoch was cut short" in result.caveats[0]


@pytest.mark.dataloader(shm="7M")
def test_every_subclass_is_seen(dl, script):
    body = """
    import aimed

    class Bypasses(DataLoader):
        def __iter__(self):
            return self._get_iterator()

    class Doubles(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    for kind in (Bypasses, Doubles):
        for batch in kind(Numbers(), num_workers=1):
            pass
    for batch in aimed.KeepsWorkers(Blocks(), batch_sampler=aimed.Endless(), num_workers=2):
        pass
    """
    seen = [(each.name, each.batches) for each in dl.script(script(body)).loaders]
    assert seen == [("Bypasses", 8), ("Doubles", 8), ("KeepsWorkers", 6)]


def test_a_script_with_no_loader_fails(dl, script, command):
    with pytest.raises(LoaderFailure, match="without iterating a DataLoader"):
        dl.script(script("    pass"))
    result = command("script", "--start=main", "--json", "train.py")
    assert result.ret == 1 and json.loads(result.stdout.str())["runs"][0]["trainer"] == "fresh"


@pytest.mark.dataloader(confirm=True, batches=16, shm="1G")
def test_the_referee_runs_a_script(dl, script, can_mount):
    assert dl.script(script(MID_EPOCH)).referee == "agrees"
