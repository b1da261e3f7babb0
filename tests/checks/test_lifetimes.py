"""Workers that do not leave, epochs that leave something alive, and healthy ones like them."""

import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.util import Finalize

import pytest
from pasting import code_in, editor_fixture, prose_of  # noqa: F401
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

ONE_WORKER, TWO_EPOCHS = {"workers": 1}, {"epochs": 2}
REPORTER = """
    def report():
        while True:
            time.sleep(1)

    def start(worker):
        thread = threading.Thread(target=report, name="reporter")
        # FIX
        thread.start()
"""
UNREAD_QUEUE = """
    import multiprocessing

    def build():
        queue = multiprocessing.get_context("fork").Queue()

        def start(worker):
            queue.put(bytes(2**20))
            # FIX

        return DataLoader(range(4), worker_init_fn=start)
"""
BUSY_POOL = """
    from concurrent.futures import ThreadPoolExecutor

    def work():
        time.sleep(60)

    def start(worker):
        # FIX
        ThreadPoolExecutor().submit(work)
"""
DECODER = """
    import multiprocessing.util, subprocess

    def start(worker):
        process = subprocess.Popen(["sleep", "60"])
        # FIX
"""


def test_a_thread_is_named_and_the_fix_works(run, find, editor):
    # torch's wait is longer than this stall, and is no hang.
    settings = {**ONE_WORKER, "stall": 2}
    start = editor.save(REPORTER).start
    found = find("slow-shutdown", range(4), "fork", settings, worker_init_fn=start)
    assert "'reporter', which runs report, keeps worker 0 from leaving" in found.text
    assert "each epoch loses 5 s" in found.text
    start = editor.save(REPORTER, fix=code_in(found)[0]).start
    result = run(range(4), "fork", settings, worker_init_fn=start)
    assert (result.findings, result.caveats) == ([], [])


@pytest.mark.slow
def test_an_unread_queue_is_named_and_the_fix_works(run, find, editor):
    found = find("slow-shutdown", editor.save(UNREAD_QUEUE).build, "fork", ONE_WORKER)
    assert "QueueFeederThread" in found.text
    result = run(editor.save(UNREAD_QUEUE, fix=code_in(found)[0]).build, "fork", ONE_WORKER)
    assert (result.findings, result.caveats) == ([], [])


@pytest.mark.slow
def test_a_busy_pool_is_named_and_the_fix_works(run, find, editor):
    start = editor.save(BUSY_POOL).start
    found = find("slow-shutdown", range(4), "spawn", ONE_WORKER, worker_init_fn=start)
    assert "which runs work" in found.text
    start = editor.save(BUSY_POOL, fix=f"return {code_in(found)[0]}").start
    result = run(range(4), "spawn", ONE_WORKER, worker_init_fn=start)
    assert (result.findings, result.caveats) == ([], [])


def upload(seconds):
    time.sleep(seconds)


def upload_at_exit(seconds):
    return lambda worker: Finalize(None, upload, args=(seconds,), exitpriority=0)


@pytest.mark.slow
def test_an_exit_hook_is_named_and_persistent_workers_make_it_a_caveat(run, find):
    hook = upload_at_exit(60)
    found = find("slow-shutdown", range(4), "fork", ONE_WORKER, worker_init_fn=hook)
    assert "the exit hook upload keeps" in found.text
    result = run(range(4), "fork", {**ONE_WORKER, "persistent": True}, worker_init_fn=hook)
    assert result.ok
    assert result.caveats == ["the exit hook upload keeps worker 0 from leaving for 5 s"]


@pytest.mark.slow
def test_an_exit_hook_that_ends_in_time_is_a_caveat(run):
    result = run(range(4), "fork", ONE_WORKER, worker_init_fn=upload_at_exit(3))
    assert result.ok and "the exit hook upload" in result.caveats[0]


def refresh_token():
    pass


@pytest.mark.slow
def test_a_timer_is_named_by_its_function(find):
    def start(worker):
        threading.Timer(600, refresh_token).start()

    found = find("slow-shutdown", range(4), "fork", ONE_WORKER, worker_init_fn=start)
    assert "waits to call refresh_token" in found.text


class Closes(IterableDataset):
    def __init__(self, close):
        self.close = close

    def __iter__(self):
        # Recent releases of torch have forgotten the worker by the time that this is closed.
        in_worker = get_worker_info() is not None
        try:
            yield from range(100)
        finally:
            if in_worker:
                self.close()


def test_a_stream_that_is_cut_short_is_closed_as_its_worker_leaves(find):
    found = find("worker-crash", Closes(os.abort), "fork", {"batches": 2})
    assert "while it shut down" in found.text and "self.close()" in found.text


@pytest.mark.slow
def test_a_stream_that_is_slow_to_close_is_named(find):
    stream = Closes(lambda: upload(60))
    found = find("slow-shutdown", stream, "fork", {**ONE_WORKER, "batches": 2})
    assert "in upload" in found.text


class SlowThird:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(9 if index == 2 else 0)
        return index


@pytest.mark.slow
def test_a_worker_that_is_still_reading_is_not_slow_to_leave(run):
    result = run(SlowThird(), "fork", {**ONE_WORKER, "batches": 1})
    assert result.ok and not [caveat for caveat in result.caveats if "leaving" in caveat]


def abort_at_any_other_thread():
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.name != "QueueFeederThread":
            os.abort()


def keep_an_idle_pool(worker):
    keep_an_idle_pool.pool = ThreadPoolExecutor()
    keep_an_idle_pool.pool.submit(int).result()


def test_an_exit_hook_sees_no_thread_of_the_plugins(run):
    def start(worker):
        Finalize(None, abort_at_any_other_thread, exitpriority=0)

    result = run(range(4), "fork", worker_init_fn=start, batch_size=None)
    assert (result.findings, result.caveats) == ([], [])


def test_an_idle_pool_holds_nothing_up(run):
    result = run(range(4), "fork", worker_init_fn=keep_an_idle_pool)
    assert (result.findings, result.caveats) == ([], [])


class Starts:
    """A sampler that starts something in each epoch, and keeps the last few."""

    def __init__(self, start, keeps=100):
        self.start, self.keeps, self.kept = start, keeps, []

    def __iter__(self):
        self.kept = [*self.kept, self.start()][-self.keeps :]
        return iter(range(4))


def manager():
    return multiprocessing.get_context("fork").Manager()


def watcher():
    threading.Thread(target=time.sleep, args=(60,), daemon=True, name="watcher").start()


def by_a_shell():
    os.system("sleep 60 &")


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (manager, ["1 more process", ".Manager()", "SyncManager"]),
        pytest.param(watcher, ["1 more thread", "left watcher"], marks=pytest.mark.slow),
        pytest.param(by_a_shell, ["left sleep", "not known"], marks=pytest.mark.slow),
    ],
)
def test_a_leak_is_named_with_its_line(find, start, words):
    found = find("process-leak", range(4), "main", TWO_EPOCHS, sampler=Starts(start))
    assert [each for each in words if each not in prose_of(found)] == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_workers_leave_is_named_and_the_fix_works(run, find, editor, method):
    start = editor.save(DECODER).start
    found = find("process-leak", range(4), method, TWO_EPOCHS, worker_init_fn=start)
    assert "2 more processes" in found.text and "subprocess.Popen" in found.text
    assert found.without_workers is False
    start = editor.save(DECODER, fix=code_in(found)[0]).start
    result = run(range(4), method, TWO_EPOCHS, worker_init_fn=start)
    assert (result.findings, result.caveats) == ([], [])


def finishes_soon():
    return subprocess.Popen(["sleep", "2"])


@pytest.mark.parametrize(
    "sampler",
    [
        Starts(manager, keeps=1),
        pytest.param(Starts(manager, keeps=3), marks=pytest.mark.slow),
        pytest.param(Starts(finishes_soon), marks=pytest.mark.slow),
    ],
    ids=["replaced", "bounded", "passing"],
)
def test_what_does_not_pile_up_is_no_leak(run, sampler):
    result = run(range(4), "fork", TWO_EPOCHS, sampler=sampler)
    assert (result.findings, result.caveats) == ([], [])


class EndsItAfterTheLast:
    def __iter__(self):
        process = subprocess.Popen(["sleep", "60"])
        yield from range(40)
        process.kill()


@pytest.mark.slow
def test_what_only_a_cut_leaves_is_a_caveat(run):
    def build():
        return DataLoader(range(40), sampler=EndsItAfterTheLast())

    result = run(build, "main", {**TWO_EPOCHS, "batches": 2})
    assert result.ok and "cutting the epochs short" in result.caveats[-1]
    assert run(build, "main", TWO_EPOCHS).caveats == []


class LeaksBesideAHelper:
    """The helper of the first pass ends in the second, so the total does not rise."""

    helper = None

    def __iter__(self):
        subprocess.Popen(["sleep", "60"])
        if self.helper:
            self.helper.kill()
            self.helper.wait()
        else:
            self.helper = subprocess.Popen(["tail", "-f", "/dev/null"])
        yield from range(4)


@pytest.mark.slow
def test_a_helper_that_ends_hides_no_leak(find):
    found = find("process-leak", range(4), "main", TWO_EPOCHS, sampler=LeaksBesideAHelper())
    assert "The last epoch left sleep" in found.text
