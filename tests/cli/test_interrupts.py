"""Commands tell each result when it is known, and keep their results when they are ended."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from pytest_dataloader.cli import main
from pytest_dataloader.commands.interrupts import Interrupts

DATA = """
    import pathlib, signal, time
    from torch.utils.data import DataLoader, get_worker_info

    class Rows:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            assert not callable(signal.getsignal(signal.SIGTERM))
            if (info := get_worker_info()) and info.num_workers == 2:
                pathlib.Path("waiting").touch()
                time.sleep(600)
            return index

    def loader():
        return DataLoader(Rows())
"""
QUICK = "data.py:loader", "--trainer=fork", "--epochs=1", "--stall=300", "--json=r.json"


@pytest.fixture
def ended(project):
    """Runs a command until a loader has two workers, and then signals its group, as CI does."""
    project.write(DATA, "data.py")

    def run(ending, *words):
        command = [sys.executable, "-m", "pytest_dataloader", *words, *QUICK]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, start_new_session=True, **pipes) as running:
            while running.poll() is None and not (project.path / "waiting").exists():
                time.sleep(0.05)
            os.killpg(running.pid, ending)
            out, err = running.communicate()
        return running.returncode, out, err, json.loads((project.path / "r.json").read_text())

    return run


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_check_keeps_its_verdicts(ended, project, capsys, ending, code):
    words = "check", "--start=main,fork", "--workers=1,2", "--no-confirm", "--html=r.html"
    status, out, err, report = ended(ending, *words)
    assert status == code and "main: ok\nfork-w1: ok\n" in err
    assert [run["cell"]["id"] for run in report["runs"]] == ["main", "fork-w1"]
    assert report["unfinished"] == ["fork-w2"]
    assert "has no verdict for: fork-w2" in (project.path / "r.html").read_text()
    assert out.endswith("Interrupted, with no verdict for: fork-w2\n") == (code > 0)
    assert main(["compare", "r.json", "r.json"]) == 1
    assert "NO PASS: r.json is of a command that did not finish" in capsys.readouterr().out


def test_size_keeps_what_it_has_measured(ended):
    status, out, err, sizing = ended(signal.SIGINT, "size", "--start=fork", "--workers=1,2")
    assert status == 130 and "fork-w1: peak " in err
    assert (sizing["complete"], sizing["confirmed"], sizing["cell"]["workers"]) == (False, False, 1)
    assert "the command did not finish" in out


def test_a_signals_echo_does_not_interrupt_the_report(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1.0)
    interrupts, before = Interrupts(), signal.getsignal(signal.SIGINT)
    with interrupts.raised():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert (interrupts.exit_code, signal.getsignal(signal.SIGINT)) == (130, before)
