"""No process, mount, /dev/shm entry or folder outlives a run, however it ends."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

TEST = """
    import subprocess
    from multiprocessing.shared_memory import SharedMemory

    def fault():
        SharedMemory(os.environ["TAG"] + str(os.getpid()), create=True, size=64)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("begun", "a").write(f"{{os.getpid()}}\\n")
        return {ending}

    def by_name(worker_id):
        torch.multiprocessing.set_sharing_strategy("file_system")

    def test_it(dl):
        dl.check(Numbers(at=4, fault=fault), worker_init_fn=by_name)
"""


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


def tagged(tag):
    processes = psutil.process_iter(["environ", "cmdline"])
    return [p.info["cmdline"] for p in processes if (p.info["environ"] or {}).get("TAG") == tag]


@pytest.mark.parametrize(
    ("ending", "sent", "options", "status"),
    [
        pytest.param("torch.tensor([4, 5])", None, [], 0, marks=pytest.mark.slow),
        ("segfault()", None, [], 1),
        pytest.param("sleep()", None, ["--dl-stall=1"], 1, marks=pytest.mark.slow),
        ("sleep()", signal.SIGINT, [], 2),
        pytest.param("sleep()", signal.SIGKILL, [], -9, marks=pytest.mark.slow),
        ("sleep()", signal.SIGKILL, ["--dl-start=spawn", "--dl-spawn=warm"], -9),
    ],
    ids=["pass", "crash", "hang", "ctrl-c", "sigkill", "sigkill-warm"],
)
def test_nothing_is_left(project, tmp_path_factory, backend, ending, sent, options, status):
    project.tests(TEST.format(ending=ending))
    tag, temp = uuid.uuid4().hex, tmp_path_factory.mktemp("t")
    mounts = Path("/proc/self/mounts").read_text()
    # A second epoch would rightly fail the test, since each one leaves a process.
    options = ["--dl-start=fork", "--dl-shm=8M", "--dl-epochs=1", *options]
    command = [sys.executable, "-m", "pytest", *options]
    environment = {**os.environ, "TAG": tag, "TMPDIR": str(temp)}
    with subprocess.Popen([*command, f"--dl-shm-backend={backend}"], env=environment) as process:
        assert wait_until((project.path / "begun").exists)
        if sent:
            assert len(tagged(tag)) > 3
            process.send_signal(sent)
        assert process.wait(120) == status
    if sent == signal.SIGKILL:
        wait_until(lambda: not tagged(tag))
    assert tagged(tag) == []
    ours = (tag, *(f"torch_{pid}_" for pid in (project.path / "begun").read_text().split()))
    assert [name for name in os.listdir("/dev/shm") if name.startswith(ours)] == []
    assert list(temp.glob("dl-*")) == []
    assert Path("/proc/self/mounts").read_text() == mounts


#: The fault waits to be interrupted in the first run that reduces, or in the script.
WHILE_REPRODUCING = """
    import subprocess, sys

    def fault():
        if {condition}:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(os.path.join(os.environ["MARKS"][1:], "begun"), "w").close()
            sleep()
        missing()

    def test_it(dl):
        dl.check(Numbers(at=4, fault=fault))
"""
REDUCING, VERIFYING = "os.path.isdir('out')", "'pytest' not in sys.modules"


@pytest.mark.parametrize(
    ("condition", "sent"),
    [
        pytest.param(VERIFYING, signal.SIGKILL, id="verifying-sigkill"),
        pytest.param(VERIFYING, signal.SIGINT, id="verifying-ctrl-c", marks=pytest.mark.slow),
        pytest.param(REDUCING, signal.SIGKILL, id="reducing-sigkill", marks=pytest.mark.slow),
        pytest.param(REDUCING, signal.SIGINT, id="reducing-ctrl-c", marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_reproducer_leaves_nothing(project, tmp_path_factory, condition, sent):
    project.tests(WHILE_REPRODUCING.format(condition=condition))
    tag, temp, marks = uuid.uuid4().hex, tmp_path_factory.mktemp("t"), tmp_path_factory.mktemp("m")
    command = [sys.executable, "-m", "pytest", "--dl-start=main", "--dl-repro=out"]
    # As a plain path it would count as the script's data, and be hidden from it.
    environment = {**os.environ, "TAG": tag, "TMPDIR": str(temp), "MARKS": f"@{marks}"}
    with subprocess.Popen(command, env=environment) as process:
        assert wait_until((marks / "begun").exists)
        process.send_signal(sent)
        assert process.wait(120) in (2, -signal.SIGKILL)
    if sent == signal.SIGKILL:
        wait_until(lambda: not tagged(tag))
    assert tagged(tag) == []
    assert [*temp.iterdir(), *(project.path / "out").iterdir()] == []
