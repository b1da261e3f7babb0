"""A script's loaders: how far each runs, and the size that holds them all."""

import json
import re
import sys

import pytest
from loaders import MIB

from pytest_dataloader import LoaderFailure

pytestmark = pytest.mark.dataloader(start="fork")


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


@pytest.mark.slow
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
    ("sending", "deed"),
    [
        ("os.system('touch sent')", "run a command"),
        ("subprocess.run(['touch', 'sent'])", "run a command"),
        ("socket.create_connection(server.getsockname()); open('sent', 'w')", "open a connection"),
    ],
)
@pytest.mark.dataloader(writes="keep")
def test_nothing_is_sent_after_a_cut(dl, script, project, sending, deed):
    body = f"""
    import socket, subprocess
    val, server = DataLoader(range(3)), socket.create_server(("127.0.0.1", 0))
    for batch in DataLoader(Numbers(100), num_workers=1):
        pass
    torch.save(1, "model")
    {sending}
    list(DataLoader(range(3)))
    """
    result = dl.script(script(body))
    assert (project.path / "model").exists() and not (project.path / "sent").exists()
    assert "train.py:9 was not reached" in result.caveats[0]
    assert result.stopped == (
        f"the script was stopped at train.py:13, where it would {deed}; "
        "it never built the loader at train.py:14"
    )


@pytest.mark.dataloader(batches=3)
def test_an_error_that_the_cut_may_have_caused_is_a_caveat(dl, script):
    result = dl.script(script("    assert len(list(DataLoader(range(9), num_workers=1))) == 9"))
    # Whether `list` asks for the length, which brings a caveat of its own, depends on the Python.
    assert any("raised AssertionError after an epoch was cut" in each for each in result.caveats)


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


@pytest.mark.slow
@pytest.mark.dataloader(confirm=True, batches=16, shm="1G")
def test_the_referee_runs_a_script(dl, script, can_mount):
    assert dl.script(script(MID_EPOCH)).referee == "agrees"


@pytest.mark.dataloader(batches=3)
def test_a_loop_that_trusts_the_length_reaches_its_validation(dl, script):
    body = """
    train = DataLoader(Numbers(1000), num_workers=1)
    for step, batch in enumerate(train, 1):
        if step == len(train):
            list(DataLoader(Numbers(2), num_workers=1))
    """
    assert [each.batches for each in dl.script(script(body)).loaders] == [3, 2]


@pytest.mark.dataloader(batches=3)
def test_a_script_that_needs_the_true_length_gets_it(dl, script):
    body = """
    train = DataLoader(Numbers(1000), num_workers=1)
    for step, batch in enumerate(train):
        step % (len(train) // 10)
    """
    result = dl.script(script(body))
    rerun, cut = result.caveats
    assert (result.batches, cut) == (3, "cut short after 3 batches")
    assert "raised ZeroDivisionError" in rerun and "with the true length" in rerun


@pytest.mark.dataloader(batches=3)
def test_a_pass_for_statistics_leaves_training_its_batches(dl, script):
    body = """
    train = DataLoader(Numbers(1000), num_workers=1)
    mean = sum(batch for batch in train)
    train.dataset.at, train.dataset.fault = 1, missing
    for batch in train:
        pass
    """
    with dl.finds("dataset-error"):
        dl.script(script(body))


@pytest.mark.dataloader(batches=8)
def test_an_epoch_of_just_so_many_batches_is_whole(dl, script):
    assert dl.script(script("    list(DataLoader(Numbers(8), num_workers=1))")).caveats == []
