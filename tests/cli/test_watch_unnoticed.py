"""A job cannot tell that it is watched, and goes on whatever becomes of the taps."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

slow = pytest.mark.slow
WATCH = [sys.executable, "-m", "pytest_dataloader", "watch", "--"]
JOBS = Path(__file__).parents[1] / "watched_jobs.py"


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=400, **options)


@pytest.mark.parametrize(
    "starts", [("main", "fork"), pytest.param(("spawn", "forkserver"), marks=slow)], ids="-".join
)
def test_a_job_sees_the_same_with_and_without_watch(project, monkeypatch, starts):
    # The job counts the frozen objects, and CI would freeze some for its speed.
    monkeypatch.setenv("PLAIN_IMPORTS", "1")
    alone, watched = (run(*before, sys.executable, JOBS, *starts) for before in ([], WATCH))
    assert alone.returncode == 0, alone.stderr
    assert watched.stdout.splitlines() == alone.stdout.splitlines()
    *own, last = watched.stderr.splitlines()
    assert (watched.returncode, own) == (0, alone.stderr.splitlines())
    assert last.endswith("in 1 process: no finding")


TROUBLE = """
import contextlib, os, shutil, sys, torch
from loaders import Numbers
from torch.utils.data import DataLoader

def remove():
    for name in os.listdir(os.environ["TMPDIR"]):
        if name.startswith("dl-"):
            shutil.rmtree(os.path.join(os.environ["TMPDIR"], name))

def fill():
    with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/filler", "wb", 0) as file:
        while file.write(bytes(4096)):
            pass

def reuse_descriptors():
    own = os.open("own", os.O_CREAT | os.O_WRONLY)
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "/dl-" in os.readlink(f"/proc/self/fd/{name}"):
                os.dup2(own, int(name))

class Late(Numbers):
    def __getstate__(self):
        # The worker has its slot by now, and has not yet joined.
        if when == "starting":
            trouble()
        return vars(self)

if __name__ == "__main__":
    trouble, when, start = globals()[sys.argv[1]], sys.argv[2], sys.argv[3]
    if when == "first":
        trouble()
    loader = DataLoader(Late(400), 2, num_workers=1, multiprocessing_context=start, collate_fn=len)
    total = 0
    for epoch in range(1 if when == "starting" else 2):
        for size in loader:
            total += size
            if when == "midway" and total == 20:
                trouble()
    print(total // (epoch + 1), os.path.exists("own") and os.path.getsize("own"))
    sys.exit(3)
"""
REMOVED, FULL = "files were removed from the temporary folder", "the temporary folder is full"


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("remove midway fork", REMOVED),
        pytest.param("remove first fork", REMOVED, marks=slow),
        pytest.param("remove starting spawn", REMOVED, marks=slow),
        pytest.param("remove starting forkserver", REMOVED, marks=slow),
        pytest.param("fill first fork", FULL, marks=slow),
        pytest.param("fill midway fork", FULL, marks=slow),
        pytest.param("reuse_descriptors midway fork", "Bad file descriptor", marks=slow),
    ],
)
def test_a_job_outlives_the_taps(project, request, tmp_path_factory, words, why):
    command = [*WATCH, sys.executable, project.write(TROUBLE, "job.py"), *words.split()]
    if why == FULL:
        request.getfixturevalue("can_mount")
        mounted = 'mount -t tmpfs -o size=4m tmpfs "$TMPDIR" && exec "$@"'
        command = ["unshare", "-Urm", "sh", "-c", mounted, "sh", *command]
    done = run(*command, env={**os.environ, "TMPDIR": str(tmp_path_factory.mktemp("t"))})
    assert done.returncode == 3 and done.stdout in ("400 False\n", "400 0\n"), done.stderr
    (line,) = done.stderr.splitlines()
    assert "stopped watching" in line and why in line


def test_a_command_runs_where_watching_cannot_begin(tmp_path, can_mount):
    mounted = 'mount -t tmpfs -o size=4k tmpfs "$TMPDIR" && exec "$@"'
    command = ["unshare", "-Urm", "sh", "-c", mounted, "sh", *WATCH, "sh", "-c", "exit 3"]
    done = run(*command, env={**os.environ, "TMPDIR": str(tmp_path.parent)})
    assert done.returncode == 3 and "stopped watching" in done.stderr and "is full" in done.stderr


#: Makes each function of the taps fail in turn, in a fork of a watched process and its workers.
BREAKING = """
import contextlib, os, signal, sys, threading, torch
from loaders import Numbers, Stream, missing
from torch.utils.data import DataLoader
from pytest_dataloader.model.origins import PLUGIN
from pytest_dataloader.protocol import descendants

# Otherwise the first failure would end the watching of all later forks.
descendants.stop_watching = lambda *_: None
# These only hand a call to the code that contains failures.
ENTRIES = {"_first", "__iter__"}

def job():
    seen = [each.tolist() for each in DataLoader(Stream(4), 2)]
    loader = DataLoader(Numbers(6, at=3, fault=missing), 2, num_workers=1, worker_init_fn=int)
    iterator = iter(loader)
    for _ in range(4):
        try:
            seen.append(next(iterator).tolist())
        except (OSError, StopIteration) as error:
            seen.append(type(error).__name__)
    return seen

def in_a_fork(on_call):
    def trace(frame, event, _):
        code = frame.f_code
        # A generator's frame is also entered to close it, where Python only prints an error.
        is_call = frame.f_lasti < 8 and not code.co_name.startswith("<")
        # With the frame in hand, this would be taken for a signal handler of the job's.
        del frame
        is_entry = "patches" in code.co_names or code.co_name in ENTRIES
        if code.co_filename.startswith(PLUGIN + "child") and is_call and not is_entry:
            on_call(f"{code.co_filename}:{code.co_firstlineno}")

    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    signal.alarm(30)
    threading.settrace(trace)
    sys.settrace(trace)
    try:
        is_same = job() == expected
        sys.settrace(None)
        os._exit(not is_same)
    finally:
        os._exit(1)

def note(place):
    os.write(log, f"{place}\\n".encode())

def fail_at(wanted):
    def fail(place):
        if place == wanted:
            raise KeyError(place)
    return fail

expected = [[0, 1], [2, 3], [[0, 1], [1, 2]], "FileNotFoundError", [[4, 5], [5, 6]]]
expected.append("StopIteration")
log = os.open("places", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
assert job() == expected and in_a_fork(note)
places = sorted(set(open("places").read().splitlines()))
print(len(places), *[place for place in places if not in_a_fork(fail_at(place))])
"""


@slow
def test_any_tap_may_fail_at_any_call(project):
    done = run(*WATCH, sys.executable, project.write(BREAKING, "job.py"))
    assert done.returncode == 0, done.stderr
    many, *harmful = done.stdout.split()
    assert int(many) > 80 and harmful == []


SIGNALLED = """
import signal, torch
from torch.utils.data import DataLoader
from pytest_dataloader.child.taps.batch_samples import BatchSamples

def time_out(*_):
    raise TimeoutError

signal.signal(signal.SIGALRM, time_out)
real = BatchSamples.begin_batch
BatchSamples.begin_batch = lambda _: signal.raise_signal(signal.SIGALRM)
try:
    list(DataLoader(range(2)))
except TimeoutError:
    print("timed out")
BatchSamples.begin_batch = real
list(DataLoader(range(2)))
"""


@slow
def test_an_error_of_the_jobs_signal_handler_is_not_taken_for_a_taps(project):
    done = run(*WATCH, sys.executable, project.write(SIGNALLED, "job.py"))
    assert done.stdout == "timed out\n" and "watched 2 batches" in done.stderr
