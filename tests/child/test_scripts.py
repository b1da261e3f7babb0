"""Training scripts that were not written for the plugin."""

import sys

import pytest

from pytest_dataloader import LoaderFailure

pytestmark = pytest.mark.dataloader(start="main,fork,spawn", spawn="warm")

SCRIPT = """
import sys
import torch
from loaders import *
from torch.utils.data import DataLoader

def main():
    with open(sys.argv[1], "a") as log:
        log.write("started\\n")
    for batch in DataLoader({dataset}, batch_size=2, num_workers=2):
        pass
    open(sys.argv[1] + ".model", "w").close()

{ending}
"""
GUARDED = 'if __name__ == "__main__":\n    main()'


@pytest.fixture
def script(tmp_path):
    def write(dataset, ending=GUARDED):
        (tmp_path / "train.py").write_text(SCRIPT.format(dataset=dataset, ending=ending))
        return tmp_path / "train.py", tmp_path / "log"

    return write


@pytest.mark.dataloader(batches=5)
def test_a_healthy_script_is_stopped_after_its_batches(dl, script, tmp_path):
    result = dl.script(*script("Numbers(10**6)"))
    assert (result.batches, result.caveats) == (5, ["cut short after 5 batches"])
    assert not (tmp_path / "log.model").exists() and str(tmp_path / "log.model") in result.dropped


@pytest.mark.dataloader(writes="keep")
def test_a_script_with_no_guard_does_not_multiply(dl, script, tmp_path):
    with dl.finds("missing-main-guard", match=r"train.py:14", only="spawn"):
        dl.script(*script("Numbers()", ending="main()"))
    assert len((tmp_path / "log").read_text().split()) <= 3


@pytest.mark.skipif(sys.version_info < (3, 14), reason="this fork server imports no script")
@pytest.mark.dataloader(start="forkserver")
def test_a_fork_server_that_dies_of_the_script(dl, script):
    with dl.finds("missing-main-guard", match=r"train.py:14"):
        dl.script(*script("Numbers()", ending="main()"))
    with pytest.raises(LoaderFailure) as caught:
        dl.script(*script("Numbers()", ending=GUARDED + "\nelse:\n    raise KeyError"))
    assert "missing-main-guard" not in str(caught.value)


@pytest.mark.dataloader(shm="6M")
def test_a_script_that_overflows(dl, script):
    with dl.finds("shm-exhausted", match=r"built at .*train.py:10", only="fork,spawn"):
        dl.script(*script("Blocks()"))


def test_a_silent_fault_in_a_script(dl, script):
    with dl.finds("duplicate-samples", only="fork,spawn"):
        dl.script(*script("Stream(sharded=False)"))


@pytest.mark.dataloader(start="fork")
def test_a_script_that_fails_by_itself(dl, script):
    with pytest.raises(LoaderFailure, match="NameError"):
        dl.script(*script("Undefined()"))
