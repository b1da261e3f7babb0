"""The plugin's changes to a process reach no further than they must."""

import atexit
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import aimed
import loaders
import pytest
import torch
from loaders import Numbers
from torch.utils.data import DataLoader

import pytest_dataloader
from pytest_dataloader import UsageError


def test_a_start_method_that_the_test_chose_stands(project):
    project.tests("""
        import multiprocessing

        def unpicklable():
            return Numbers(at=1, fault=lambda: torch.zeros(2, dtype=torch.int64))

        multiprocessing.Lock()

        def test_chooses(dl):
            multiprocessing.set_start_method("fork")
            dl.check(unpicklable())

        def test_after_that(dl):
            multiprocessing.Lock()
            with dl.finds("unpicklable-callable", only=["spawn", "forkserver"]):
                dl.check(unpicklable())
    """)
    result = project.pytest("--dl-spawn=warm", "-k", "spawn")
    result.assert_outcomes(passed=2)
    assert [run["cell"]["start"] for run in project.runs] == ["fork", "spawn"]
    result.stdout.fnmatch_lines(["*test_chooses  (*", "  spawn  ok *(ran fork)"])


def chooses_fork():
    multiprocessing.set_start_method("fork")
    return DataLoader(range(2), num_workers=1)


def names_fork():
    return DataLoader(range(2), num_workers=1, multiprocessing_context="fork")


@pytest.mark.parametrize("source", [chooses_fork, names_fork])
def test_a_given_start_overrules_the_code(run, source):
    result = run(source, "spawn")
    assert result.ok and (result.cell.start, result.loaders[0].start) == ("spawn", "spawn")


def test_what_a_module_does_on_import_stands(project):
    module = """
        import multiprocessing, warnings

        def be_strict():
            warnings.filterwarnings("error", "truncated")

        be_strict()
        multiprocessing.set_start_method("fork", force=True)

        class Images(list):
            def __getitem__(self, index):
                warnings.warn("truncated")
                return index
    """
    project.write(module, "images.py")
    project.write("import images\ndef test_it(dl): dl.check(images.Images([0]))", "test_a.py")
    other = (
        "import warnings\ndef test_it(dl): dl.check([0], step=lambda _: warnings.warn('truncated'))"
    )
    project.write(other, "test_b.py")
    project.pytest("--dl-spawn=warm", "-k", "spawn").assert_outcomes(passed=1, failed=1)
    assert [run["cell"]["start"] for run in project.runs] == ["fork", "spawn"]
    assert "UserWarning: truncated" in project.runs[0]["findings"][0]["text"]


def test_a_lock_that_was_made_again_is_a_caveat(run):
    counter = multiprocessing.get_context("fork").Value("i", 0)
    result = run(aimed.Calls(aimed.count_up, counter), "spawn")
    assert result.ok and "made again for spawn" in result.caveats[0]


def test_only_the_sources_exit_handlers_run(run, tmp_path):
    def source():
        atexit.register((tmp_path / "source").touch)
        return range(2)

    ours = atexit.register((tmp_path / "test").touch)
    run(source, "main")
    atexit.unregister(ours)
    assert os.listdir(tmp_path) == ["source"]


def test_the_tests_file_keeps_its_position(run):
    with open(__file__, "rb", buffering=0) as file:
        assert run(range(1), "main", step=lambda _: file.read(3)).steps == [b'"""']
        assert file.tell() == 0


def fill_cache(index, folder):
    if not (folder / "cache").exists():
        (folder / "cache").touch()
        loaders.sleep()


def test_a_second_run_does_not_erase_the_first(run, tmp_path):
    result = run(aimed.Calls(fill_cache, tmp_path), "main", {"stall": 1})
    assert [found.code for found in result.findings] == ["hang"]
    assert result.caveats == ["the hang occurred in the first run, and not in two later ones"]


class AsksItsThread(Numbers):
    def __init__(self):
        super().__init__()
        self.asked, self.answered = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self.answer, name="decoder")
        self.thread.start()

    def answer(self):
        self.asked.wait()
        self.answered.set()

    def __getitem__(self, index):
        self.asked.set()
        return self.answered.wait()


@pytest.mark.slow
def test_a_wait_for_a_thread_that_the_fork_lost_is_a_caveat(run, find):
    dataset = AsksItsThread()
    try:
        result = run(dataset, "main", {"stall": 0.5})
        assert (
            result.ok
            and "not checked: loading waited for the thread 'decoder'" in result.caveats[0]
        )
        find("hang", dataset, "fork", {"stall": 0.5})
    finally:
        dataset.asked.set()


def test_threaded_workers_whose_trainer_may_lack_its_pool_are_a_caveat(run):
    aimed.in_parallel(0)
    if torch.get_num_threads() < 2:
        pytest.skip("torch has one thread")
    result = run(lambda: DataLoader(range(2), worker_init_fn=aimed.two_threads))
    assert result.ok and "OpenMP" in result.caveats[0]


def collect(index):
    import gc

    gc.collect()


def test_a_collection_that_skips_the_tests_objects_is_a_caveat_under_a_memory_limit(run):
    assert run(aimed.Calls(collect)).caveats == []
    assert "garbage" in run(aimed.Calls(collect), settings={"worker_memory": "1G"}).caveats[0]


ABANDONED = """
import os

class Abandoned:
    def __del__(self, abort=os.abort):
        abort()

LEFT = Abandoned()
"""


def import_codec(worker_id):
    __import__("abandoned")


@pytest.mark.parametrize("spawn", ["cold", "warm"])
def test_a_spawned_worker_runs_its_finalizers(run, spawn, tmp_path, monkeypatch):
    (tmp_path / "abandoned.py").write_text(ABANDONED)
    monkeypatch.syspath_prepend(tmp_path)
    result = run(range(2), "spawn", {"spawn": spawn}, num_workers=1, worker_init_fn=import_codec)
    # Whether torch notices the death of its only worker is a race.
    told = result.caveats[0] if result.ok else result.findings[0].text
    assert "died with SIGABRT(-6)" in told and "it shut down" in told


def test_a_fresh_trainer_sees_no_monkeypatch(run, monkeypatch):
    monkeypatch.setattr(loaders, "MIB", 1)
    trainers = {"fork": 1, "fresh": 2**20}
    for trainer, seen in trainers.items():
        result = run(range(1), "main", {"trainer": trainer}, step=lambda _: loaders.MIB)
        assert (result.trainer, result.steps) == (trainer, [seen])


def test_a_named_trainer_that_cannot_work_is_an_error(run):
    with pytest.raises(UsageError, match=r"trainer=fresh cannot.*cannot pickle '_thread\.lock'"):
        run([threading.Lock()], "main", {"trainer": "fresh"})


#: In namespaces of its own: mounts on a shared folder while a run's namespace already exists.
LATE_MOUNT = """
import os, sys
from pytest_dataloader.system import libc
from pytest_dataloader.system.shm import tmpfs
folder = os.fsencode(sys.argv[1])
tmpfs._unshare()
libc.call("mount", None, b"/", None, 0x4000 | 0x40000, None)
libc.call("mount", b"tmpfs", folder, b"tmpfs", 0, None)
libc.call("mount", None, folder, None, 0x100000, None)
os.mkdir(folder + b"/data")
(mounted, tell_mounted), (arrived, tell_arrived) = os.pipe(), os.pipe()
if os.fork() == 0:
    tmpfs.mount_private(2**20)
    os.write(tell_mounted, b"x"), os.read(arrived, 1)
    print(os.listdir(folder + b"/data"))
    sys.exit()
os.read(mounted, 1)
libc.call("mount", b"tmpfs", folder + b"/data", b"tmpfs", 0, None)
open(folder + b"/data/images", "w").close()
os.write(tell_arrived, b"x"), os.wait()
"""


def test_the_hosts_later_mounts_arrive(can_mount, tmp_path):
    command = [sys.executable, "-c", LATE_MOUNT, tmp_path]
    assert subprocess.check_output(command, text=True, timeout=60) == "[b'images']\n"


def test_lines_in_trainers_and_workers_count_under_pytest_cov(project):
    pytest.importorskip("pytest_cov")
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    project.write(
        re.search(r"```toml\n(\[tool\.coverage.*?)```", manual, re.S)[1], "pyproject.toml"
    )
    module = """
        import sys, torch

        class Data(list):
            def __getitem__(self, index):
                if not torch.utils.data.get_worker_info():
                    return 0
                if "pytest_cov.engine" in sys.modules:
                    return 0
                return 0
    """
    project.write(module, "data.py")
    project.write("import data\ndef test_it(dl): dl.check(data.Data([0, 1]))")
    result = project.pytest("--cov=data", "--cov-report=term-missing", "--dl-workers=1")
    result.stdout.fnmatch_lines(["data.py * 0 * 100%*"])


def test_the_fix_for_a_lock_of_the_wrong_context(run):
    def source(context):
        counter = multiprocessing.get_context(context).Value("i", 0)
        return DataLoader(
            aimed.Calls(aimed.count_up, counter), multiprocessing_context="spawn", num_workers=1
        )

    if not hasattr(multiprocessing.get_context("fork").Lock(), "_is_fork_ctx"):
        pytest.skip("this Python sends such a lock, and the worker crashes")
    (_, broken, *_) = pytest_dataloader.run(lambda: source("fork"))
    assert 'get_context("spawn")' in broken.findings[0].text
    assert broken.findings[0].culprits == ["dataset.args[0]._lock"]
    assert run(lambda: source("spawn"), "spawn", step=int).steps == list(range(8))


def test_log_records_are_not_kept(run, caplog):
    def logs(_):
        logging.getLogger().warning("a record")
        return len(caplog.records)

    assert run(range(1), "main", step=logs).steps == [0]


class Prefetches:
    def __init__(self):
        self.loader = DataLoader(range(4), num_workers=1)
        self.batches = iter(self.loader)

    def __iter__(self):
        return self.batches


class Generates(Prefetches):
    def __init__(self):
        self.loader = DataLoader(range(4), num_workers=1)
        self.batches = (batch for batch in self.loader)


@pytest.mark.parametrize("start", ["main", "fork"])
def test_a_wrapper_that_started_in_the_test(run, start):
    wrapper = Prefetches()
    assert run(wrapper, start, step=int).steps == [0, 1, 2, 3] == list(map(int, wrapper))
    with pytest.raises(UsageError, match=r"Generates\.batches is a generator.*pass a function"):
        run(Generates(), start)


class Centred(list):
    mean = 0

    def __getitem__(self, index):
        return super().__getitem__(index) - self.mean


def centred_too_late():
    loader = DataLoader(Centred([1, 3]), num_workers=1, persistent_workers=True)
    loader.dataset.mean = sum(map(int, loader)) // 2
    return loader


def test_persistent_workers_that_the_source_started_are_kept(run):
    assert run(centred_too_late, step=int).steps == [1, 3]
    assert "were started again" in run(centred_too_late()).caveats[0]


def test_a_loader_that_the_source_only_used_is_no_part_of_the_result(run):
    result = run(lambda: list(centred_too_late().dataset))
    assert (len(result.loaders), result.caveats) == (1, [])
