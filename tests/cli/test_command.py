"""The `pytest-dataloader` command."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pytest_dataloader.cli import main
from pytest_dataloader.report import machine
from pytest_dataloader.system import cgroups
from pytest_dataloader.system.processes import is_alive

MODULE = """
    from loaders import *
    from torch.utils.data import DataLoader
    print("imported")

    class Own(Blocks):
        pass

    def blocks():
        return DataLoader(Own(length=200), batch_size=4, num_workers=2)

    def broken():
        return Numbers(at=1, fault=missing)
"""


@pytest.fixture
def command(project):
    project.write(MODULE, "pkg/data.py")
    project.write("", "pkg/__init__.py")
    return lambda *args: project.pytester.run(sys.executable, "-m", "pytest_dataloader", *args)


@pytest.mark.slow
def test_check_passes_and_prints_only_json(command):
    result = command("check", "pkg/data.py:blocks", "--json", "--start=main,spawn", "--spawn=warm")
    assert result.ret == 0
    assert [run["batches"] for run in json.loads(result.stdout.str())["runs"]] == [50, 50]


def test_check_reports_a_finding_with_its_reproducer(command, project):
    result = command("check", "pkg.data:broken", "--start=fork", "--repro=out", "--html=r.html")
    assert result.ret == 1 and (project.path / "r.html").exists()
    result.stdout.fnmatch_lines(["dataset-error: *", "Reproducer: out/*.py (standalone, verified)"])


@pytest.mark.slow
def test_a_finding_in_two_cells_is_printed_once(command):
    options = "--start=fork", "--prefetch=1,2", "--shm=8M", "--ranks=2", "--no-confirm"
    command("check", "pkg.data:broken", *options).stdout.fnmatch_lines(
        [
            "dataset-error: *prefetch 2)",
            "The same as in the fork-p1 cell, above.",
            "",
            "pkg.data:broken  (shm limit 4 MiB per rank, 2 ranks, *)",
            "  fork-p1  dataset-error*",
            "  fork-p2  dataset-error*",
        ],
        consecutive=True,
    )


def test_script_passes_its_arguments_on(command, project):
    project.write(
        "import sys, torch\nfor _ in torch.utils.data.DataLoader(range(int(sys.argv[2]))): pass",
        "t.py",
    )
    result = command("script", "--start=main", "--json", "t.py", "--batches", "3")
    assert (result.ret, json.loads(result.stdout.str())["runs"][0]["batches"]) == (0, 3)


def test_size_finds_what_fits(command):
    options = "--start=fork", "--shm=36M", "--ranks=2", "--workers=1,2", "--prefetch=1,2"
    options += "--trainer=fork", "--batches=12", "--epochs=1"
    result = command("size", "pkg.data:blocks", "--json", *options)
    sizing = json.loads(result.stdout.str())
    rows = {(row["workers"], row["prefetch"]): row for row in sizing["options"]}
    assert [key for key, row in rows.items() if not row["fits"]] == [(2, 2)]
    assert round(rows[1, 2]["shm"] / 2**20) == 16 and rows[1, 2]["samples_per_second"] > 0
    fastest = max(
        row["samples_per_second"] for row in rows.values() if row["fits"] and row["workers"]
    )
    assert sizing["best"]["samples_per_second"] == fastest
    assert (result.ret, round(sizing["minimum"] / 2**20), sizing["confirmed"]) == (1, 48, True)
    result.stderr.fnmatch_lines(["minimum: 48*", "workers 2, prefetch 2: shm at most *not fit"])
    mib = sizing["recommended"] // 2**20
    assert f"--shm-size={mib}m" in sizing["snippets"]["docker"]
    assert f"sizeLimit: {mib}Mi" in sizing["snippets"]["kubernetes"]


@pytest.mark.slow
def test_size_when_nothing_fits(command):
    result = command(
        "size", "pkg.data:blocks", "--start=fork", "--shm=7M", "--workers=1", "--prefetch=1"
    )
    result.stdout.fnmatch_lines(
        ["*- num_workers=0, with*", "*- batch_size=1,*", "*4, 1048576] uint8"]
    )


@pytest.mark.dataloader(start="spawn", workers=1, prefetch=1)
def test_the_fixture_sizes_its_cell_with_the_datasets_tensors(dl):
    import torch

    sizing = dl.size(torch.utils.data.TensorDataset(torch.zeros(8, 2**18)))
    assert round(sizing.minimum / 2**20) == 8 + 3 and sizing.confirmed


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["check", "data"], "names no function"),
        (["check", "absent.py:f"], "there is no file"),
        (["check", "absent:f"], "No module named"),
        (["check", "json:lods"], "did you mean 'loads'"),
        (["size", "json:loads", "--shm=big"], "--shm: 'big' is not a size"),
        (["check", "json:loads", "--shm=256"], "has no unit"),
        (["check", "json:loads", "--repro=true"], "--repro: 'true' is not a path"),
        (["check", "json:loads", "--html=" + "x" * 300], "too long"),
        (["script", "--html=out", "--repro=./out", "t.py"], "--html and --repro both name"),
        (["script", "--html", "t.py", "other.py"], "names a Python file"),
        (["script", "absent.py"], "there is no script"),
        (["compare", "one.json"], "two or more"),
    ],
)
def test_wrong_usage_is_one_line_and_exit_code_2(capfd, monkeypatch, args, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(args) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


@pytest.mark.slow
def test_outputs_go_to_the_home_folder(command, project):
    result = command("check", "pkg.data:blocks", "--start=main", "--no-confirm", "--html=~/r.html")
    # pytester makes its folder the home folder.
    assert result.ret == 0 and (project.path / "r.html").exists()
    assert not (project.path / "~").exists()


def test_help_has_examples(capsys):
    with pytest.raises(SystemExit):
        main(["size", "--help"])
    assert "pytest-dataloader size train.py:build_loader" in capsys.readouterr().out


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["shm_size"] > 0 and "spawn" in facts["start_methods"]
    assert "/dev/shm size" in machine.describe(facts)


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": "4096"}, 4096),
        ("3:memory:/docker/abc", {"memory/memory.limit_in_bytes": "8192"}, 8192),
        ("3:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_the_containers_memory_limit(project, cgroup, files, limit):
    project.write(cgroup, "proc/self/cgroup")
    for name, value in files.items():
        project.write(value, f"sys/fs/cgroup/{name}")
    assert cgroups.memory_limit(project.path) == limit


def test_a_command_whose_every_cell_is_skipped_is_no_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    (tmp_path / "train.py").touch()
    assert main(["script", "--start=forkserver", str(tmp_path / "train.py")]) == 2
    assert "every cell was skipped" in capsys.readouterr().err


MEETING = """
    import os, pathlib, time
    from loaders import *

    def meet():
        pathlib.Path(f"{os.getpid()}.here").touch()
        while len(list(pathlib.Path().glob("*.here"))) < 2:
            time.sleep(0.05)
        return Numbers(at=1, fault=missing)
"""


def test_cells_run_side_by_side_and_are_reported_in_order(command, project):
    project.write(MEETING, "meeting.py")
    words = ["meeting.py:meet", "--start=main,fork", "--jobs=2", "--trainer=fork", "--no-confirm"]
    result = command("check", *words, "--json")
    runs = json.loads(result.stdout.str())["runs"]
    told = [(run["cell"]["id"], run["findings"][0]["code"]) for run in runs]
    assert (result.ret, told) == (1, [("main", "dataset-error"), ("fork", "dataset-error")])


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_cells_side_by_side_end_with_their_command(project, ending):
    project.write(MEETING.replace("< 2", "< 3"), "meeting.py")
    words = ["check", "meeting.py:meet", "--start=main,fork", "--jobs=2"]
    with subprocess.Popen([sys.executable, "-m", "pytest_dataloader", *words]) as running:
        while running.poll() is None and len(list(project.path.glob("*.here"))) < 2:
            time.sleep(0.05)
        started = psutil.Process(running.pid).children(recursive=True)
        running.send_signal(ending)
    deadline = time.monotonic() + 15
    while any(is_alive(each.pid) for each in started) and time.monotonic() < deadline:
        time.sleep(0.05)
    # A command that ignored the signal would end too, once its cells had stalled.
    assert running.returncode in (-ending, 128 + ending)
    assert len(started) >= 6 and not any(is_alive(each.pid) for each in started)
