"""`watch` runs a command as it is, and diagnoses a failure of its loaders when that comes."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
from loaders import MIB

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.watch import monitor
from pytest_dataloader.features.watch import run as verdict
from pytest_dataloader.features.watch.messages import Watch
from pytest_dataloader.features.watch.monitor import WatchedProcess
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.places import ErrorInfo, Place
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol import descendants, signals
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import LoaderInfo, PassDone, Phase, Received
from pytest_dataloader.protocol.usage import Batch

slow = pytest.mark.slow
WATCH = [sys.executable, "-m", "pytest_dataloader", "watch"]
RANKED = Path(__file__).parents[1] / "ranked_script.py"
SCRIPT = """
import contextlib, os, random, sys, time, torch
from loaders import *
from torch.utils.data import DataLoader

def main():
{body}

if __name__ == "__main__":
    main()
"""


def watch(*words, **options):
    return subprocess.run([*WATCH, *words], capture_output=True, text=True, timeout=300, **options)


@pytest.fixture
def script(project):
    return lambda body: [sys.executable, project.write(SCRIPT.format(body=body), "train.py")]


def test_streams_and_the_exit_code_pass_through(project):
    done = watch("--", "sh", "-c", "cat; echo --json >&2; exit 7", input="in\n")
    assert (done.returncode, done.stdout) == (7, "in\n")
    assert done.stderr.startswith("--json\n") and "no DataLoader was seen" in done.stderr


def test_signals_pass_both_ways(project):
    shell = "trap 'echo warned' USR1; echo ready; for n in $(seq 600); do sleep 0.1; done"
    with subprocess.Popen(
        [*WATCH, "sh", "-c", shell], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "warned\n"
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_a_command_that_cannot_run_is_named(project, tmp_path):
    done = watch("--", "no-such-command", env={**os.environ, "TMPDIR": str(tmp_path)})
    assert done.returncode == 127 and "cannot run 'no-such-command'" in done.stderr
    assert list(tmp_path.iterdir()) == []
    assert "watch needs a command" in watch("--").stderr


LATE = """
    import sitecustomize
    torch.multiprocessing.set_start_method("fork")
    print(sitecustomize.MINE, torch.initial_seed() != 0)
    with contextlib.suppress(ZeroDivisionError):
        list(DataLoader(Numbers(at=1, fault=lambda: 1 / 0), num_workers=1))
    for batch in DataLoader(Numbers(2000, at=1500, fault=missing), 4, num_workers=1):
        pass
"""


def test_a_late_error_is_named_and_a_caught_one_is_not(project, script, monkeypatch):
    project.write("MINE = 'mine'", "own/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "own"), prepend=os.pathsep)
    done = watch("--json=report.json", "--", *script(LATE))
    assert (done.returncode, done.stdout) == (1, "mine True\n")
    assert done.stderr.index("Traceback") < done.stderr.index("dataset-error: dataset[1500]")
    (run,) = json.loads((project.path / "report.json").read_text())["runs"]
    assert run["batches"] == 1 + 1500 // 4
    assert [each["indices"] for each in run["findings"]] == [[1500]]


FORKS = """
    if not (pid := os.fork()):
        list(DataLoader(Numbers()))
        os._exit(0)
    os.waitpid(pid, 0)
"""


def test_a_plain_fork_that_loads_and_exits_with_0_has_not_failed(script):
    done = watch("--", *script(FORKS))
    assert done.returncode == 0 and "8 batches" in done.stderr
    assert "unknown status" not in done.stderr


FAILURES = {
    "prefetched": (
        "for _ in DataLoader(Numbers(at=1, fault=missing), num_workers=1): time.sleep(1); [][0]",
        "loading is not at fault: the training process raised IndexError",
    ),
    "caught long ago": (
        "with contextlib.suppress(OSError): list(DataLoader(Numbers(at=1, fault=missing)))\n"
        "    list(DataLoader(Numbers(), num_workers=1)), [][0]",
        "loading is not at fault: the training process raised IndexError",
    ),
    "crash caught long ago": (
        "with contextlib.suppress(RuntimeError):\n"
        "        list(DataLoader(Numbers(at=1, fault=segfault), num_workers=1))\n"
        "    import gc; gc.collect(); list(DataLoader(Numbers())), [][0]",
        "loading is not at fault: the training process raised IndexError",
    ),
    "replaced": (
        "with contextlib.suppress(OSError): list(DataLoader(Numbers(at=1, fault=missing)))\n"
        "    raise SystemExit(1)",
        "traceback-lost: dataset[1] raised FileNotFoundError",
    ),
    "crash": (
        "list(DataLoader(Numbers(at=5, fault=segfault), num_workers=2))",
        "worker-crash: worker 1 died with SIGSEGV(-11) while reading dataset[5]",
    ),
    "spawn": (
        "list(DataLoader(Numbers(at=5, fault=missing), num_workers=1, "
        "multiprocessing_context='spawn'))",
        "dataset-error: dataset[5]",
    ),
    "lambda": (
        "list(DataLoader(Numbers(), collate_fn=lambda rows: rows, num_workers=1, "
        "multiprocessing_context='spawn'))",
        "unpicklable-callable: collate_fn cannot be pickled",
    ),
    "exit after the error": (
        "try: list(DataLoader(Numbers(at=1, fault=missing), num_workers=1))\n"
        "    except OSError: sys.exit(1)",
        "dataset[1] raised FileNotFoundError",
    ),
}


@slow
@pytest.mark.parametrize("name", FAILURES)
def test_what_ended_the_command_is_told(script, name):
    body, words = FAILURES[name]
    done = watch("--", *script(f"    {body}"))
    assert done.returncode == 1 and words in done.stderr


@slow
def test_a_full_shm_is_sized(script, can_mount):
    mounted = 'mount -t tmpfs -o size=6m tmpfs /dev/shm && exec "$@"'
    train = script(f"    list(DataLoader(Blocks({MIB}, 64), batch_size=8, num_workers=2))")
    words = ["unshare", "-Urm", "sh", "-c", mounted, "sh", *WATCH, "--", *train]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert "shm-exhausted: /dev/shm has 6 MiB" in done.stderr and "--shm-size" in done.stderr


WAITS = """
    with contextlib.suppress(OSError):
        list(DataLoader(Numbers(at=1, fault=missing)))
    time.sleep(3)

    def wait():
        while not os.path.exists("go"):
            time.sleep(0.05)
        return torch.tensor([3, 4])

    for batch in DataLoader(Numbers(at=3, fault=wait), num_workers=1):
        pass
    time.sleep(3)
"""


def test_a_wait_for_a_batch_is_a_hang_and_the_commands_own_code_is_not(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    folder, plan = str(tmp_path), Plan(Cell("watch", "fork"), Settings(stall=10), program=Watch())
    (tmp_path / "registered").mkdir()
    # This process plays the trainer, and answers the monitor's request for its stack.
    channel = Channel(folder, descendants.register(folder))
    channel.emit(descendants.Member(since=0.0, trains=True))
    channel.emit(LoaderInfo())
    slot = channel.claim(TRAINER)
    slot.pid, slot.worker = os.getpid(), -1
    watching = monitor.WatchMonitor(folder, plan)

    def told_within(seconds):
        told = []
        for _ in range(seconds):
            clock.now += 1
            told += [verdict.finding_of(trace).text for trace in watching.look(has_ended=False)]
        return told

    with open(channel.own_path("stack-0"), "w") as stack, contextlib.closing(watching):
        signals.answer_with_stack(signals.DUMP_STACK, stack.fileno())
        try:
            slot.enter(Phase.CALLBACK)
            assert told_within(30) == []
            slot.enter(Phase.FETCH)
            slot.note_index(0, 3)
            assert told_within(9) == []
            (text,) = told_within(30)
        finally:
            faulthandler.unregister(signals.DUMP_STACK)
    assert text.startswith("hang") and "stuck reading dataset[3]" in text


@slow
def test_a_hang_is_told_once_and_the_command_goes_on(project, script):
    words = [*WATCH, "--stall=2", "--", *script(WAITS)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        assert any("worker 0 is stuck reading dataset[3]" in line for line in process.stderr)
        (project.path / "go").touch()
        rest = process.stderr.read()
    assert process.returncode == 0 and "1 finding" in rest


@slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("none", "watched 33 batches in 2 processes: no finding"),
        ("raise", "rank 1 of 2"),
        ("segfault", "loading is not at fault: rank 1 ended with SIGSEGV"),
        ("uneven", "uneven-ranks: rank 1 runs out"),
    ],
)
def test_ranks_under_torchrun(project, fault, words):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    local = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--log-dir=logs"
    command = [sys.executable, *torchrun, *local, RANKED, f"--fault={fault}", "--workers=1"]
    with subprocess.Popen(
        [*WATCH, "--stall=10", *command], stderr=subprocess.PIPE, text=True
    ) as job:
        assert any(words in line for line in job.stderr)
        job.terminate()
        assert "pytest-dataloader: loading is not" not in job.stderr.read()


def test_what_is_kept_does_not_grow(tmp_path):
    writer = Channel(str(tmp_path), os.getpid())
    plan = Plan(Cell("watch", "fork"), Settings())
    process = WatchedProcess(Channel(str(tmp_path), os.getpid()), Trace(plan))
    for number in range(3000):
        place = Place(number)
        caught = Failure(Phase.FETCH, ErrorInfo("KeyError", "caught"), place)
        events = [LoaderInfo(number), caught, Batch(place), Received(number)]
        for event in [*events, PassDone(number, 0, 1, False)]:
            writer.emit(event)
        if number % 100 == 99:
            process.read()
    trace = process.trace
    assert process.batches == 3000 and trace.failures == []
    assert max(map(len, (trace.loaders, trace.passes, trace.batches_from))) < 100
    assert 512 * os.stat(writer.own_path("events")).st_blocks < MIB // 4


def test_the_command_does_not_wait_for_an_import_of_torch():
    code = "import sys; from pytest_dataloader.cli import main; main(['watch', '--', 'true']); "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
