"""The paths that macOS takes, run on Linux: no /proc, no namespaces, and named shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes things from Linux")


@pytest.fixture(autouse=True)
def like_macos(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("like_macos")), os.pathsep)
    # GNU OpenMP, which macOS's torch does not have, is found through /proc before a fork.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_cells_give_their_findings(project):
    project.tests("""
        pytestmark = pytest.mark.dataloader(start="main,spawn", stall=1)

        class Unsharded(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(8))

        def test_sound(dl):
            assert torch.multiprocessing.get_sharing_strategy() == "file_system"
            result = dl.check(Numbers(), num_workers=1)
            assert result.shm.backend == "estimated" and result.memory.peak

        def test_crash(dl):
            with dl.finds("worker-crash", match="SIGSEGV"):
                dl.check(Numbers(at=1, fault=segfault), num_workers=1)

        def test_hang(dl):
            with dl.finds("hang", match="in sleep"):
                dl.check(Numbers(at=1, fault=sleep), num_workers=1)

        def test_silent(dl):
            with dl.finds("duplicate-samples", only="spawn"):
                dl.check(Unsharded())
    """)
    result = project.pytest("--dl-spawn=warm", "--dl-shm=64M", "--dl-memory=4G")
    result.assert_outcomes(passed=8)
    result.stdout.fnmatch_lines(["dataloader: *shm backend estimated*"])


@pytest.mark.slow
def test_commands(project):
    project.write(
        "from loaders import *\ndef make(): return Numbers(at=1, fault=segfault)", "data.py"
    )

    def command(*words):
        words = [sys.executable, "-m", "pytest_dataloader", *words, "--json"]
        return json.loads(subprocess.run(words, capture_output=True).stdout)

    assert command("doctor")["shm_backend"] == "estimated"
    (run,) = command("check", "data.py:make", "--start=spawn", "--repro=repro")["runs"]
    assert run["findings"][0]["reproducer"]["verified"]
    command("scan", "data.py:make", "--start=spawn", "--bad-indices=bad.txt")
    assert (project.path / "bad.txt").read_text() == "1\n"
    assert command("size", "loaders:Numbers", "--start=spawn")["minimum"] > 0
