"""What makes warm runs fast must not change what they find, or what they leave behind."""

import fcntl
import gc
import mmap
import os
import random
import sys
import traceback
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.units import MIB
from pytest_dataloader.runner.launchers import warm
from pytest_dataloader.system import huge_pages


class Draws:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        # By name, because importing torch._dynamo wraps the function.
        intact = torch.manual_seed.__name__ == "manual_seed" and bool(traceback.format_stack())
        return torch.rand(1).item(), random.random(), intact, gc.isenabled()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_are_seeded_as_in_a_plain_loader(run, start):
    def build():
        generator = torch.Generator().manual_seed(5)
        return DataLoader(Draws(), batch_size=None, num_workers=2, generator=generator)

    result = run(build, start, {"ignore": COMPARED}, step=list)
    assert result.steps == [list(each) for each in build()]


def test_a_lock_of_the_tests_is_free_as_soon_as_a_run_returns(run, tmp_path):
    run(range(2), "spawn")
    for _ in range(5):
        with open(tmp_path / "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            assert run(range(2), "main").ok


def test_reapers_do_not_pile_up(run):
    warm.stop_templates()
    before = set(psutil.Process().children())
    for start in ("spawn", "fork", "main", "fork"):
        run(range(2), start)
    assert len(set(psutil.Process().children()) - before) <= warm.HASH_SEEDS + 1
    warm.stop_templates()
    run(range(2), "fork")
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_test_module_that_is_imported_late_reaches_the_workers(project):
    project.write("class Late(list): pass", "elsewhere/test_late.py")
    project.tests("""
        def test_it(dl, monkeypatch):
            dl.check(range(2))
            with monkeypatch.context() as patch:
                patch.syspath_prepend("elsewhere")
                from test_late import Late
            dl.check(Late([1, 2]))
    """)
    project.pytest("test_it.py", "--dl-start=spawn", "--dl-spawn=warm").assert_outcomes(passed=1)


def rollup(name):
    rows = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(row.split()[1]) * 1024 for row in rows if row.startswith(f"{name}:"))


def in_a_fork(work):
    """Its pages are gathered, and this process's stay as they are."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, b"%d" % work())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader) as answer:
        return int(answer.read())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has huge pages to ask for")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestHugePages:
    @pytest.fixture
    def heap(self, monkeypatch):
        """32 MiB of small pages, which `gather` takes for the whole heap."""
        heap = mmap.mmap(-1, 32 * MIB, flags=mmap.MAP_PRIVATE)
        start = torch.frombuffer(heap, dtype=torch.uint8).data_ptr()
        blocks = [each for each in huge_pages._heap_blocks() if start <= each <= start + 30 * MIB]
        assert len(blocks) >= 15
        monkeypatch.setattr(huge_pages, "_heap_blocks", lambda: blocks)
        return heap

    @staticmethod
    def gained(heap, step, name):
        """What gathering adds to a count, after a write to one page in each `step`."""
        for offset in range(0, len(heap), step * mmap.PAGESIZE):
            heap[offset] = 7
        before = rollup(name)
        huge_pages.gather()
        return rollup(name) - before

    def test_a_sparse_heap_does_not_grow(self, heap):
        assert in_a_fork(lambda: self.gained(heap, 16, "Anonymous")) < 2 * MIB

    def test_a_system_that_has_them_off_gets_none(self, heap, monkeypatch, tmp_path):
        (tmp_path / "enabled").write_text("always madvise [never]\n")
        monkeypatch.setattr(huge_pages, "_SETTING", tmp_path / "enabled")
        assert in_a_fork(lambda: self.gained(heap, 1, "AnonHugePages")) < 8 * MIB

    def test_a_forks_writes_still_count_by_the_small_page(self, heap):
        def write_a_little():
            before = rollup("Private_Dirty")
            for offset in range(0, len(heap), MIB):
                assert heap[offset] == 7
                heap[offset] = 8
            return rollup("Private_Dirty") - before

        def gather_and_fork():
            given = self.gained(heap, 1, "AnonHugePages") >= 8 * MIB
            return in_a_fork(write_a_little) if given else -1

        if (copied := in_a_fork(gather_and_fork)) == -1:
            pytest.skip("this system gave no huge pages on request")
        assert 0 < copied < 4 * MIB
