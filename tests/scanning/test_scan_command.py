import csv
import inspect
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest
import scanned
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader import UsageError
from pytest_dataloader.child.trainer.factory_arguments import converted
from pytest_dataloader.cli import main
from pytest_dataloader.scanning import options
from pytest_dataloader.system import cgroups

COMMAND = [sys.executable, "-m", "pytest_dataloader"]


def command(*words, **environment):
    return subprocess.run(
        [*COMMAND, *words],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )


def test_the_lists_that_a_scan_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-2017").mkdir()
    for name in ["labels", "a", "b <i>", "c"]:
        (tmp_path / "-2017" / name).write_text("=<b>" if " " in name else "1")
    outputs = ["--csv=bad.csv", "--html=bad.html", "--bad-indices=indices", "--bad-files=files"]
    done = command("scan", f"{scanned.__file__}:Texts", "--arg", "root=-2017", "--json", *outputs)
    report = json.loads(done.stdout)
    assert (done.returncode, report["total"], report["read"], report["complete"]) == (1, 3, 3, True)
    assert report["bad"][0]["files"] == ["-2017/labels", "-2017/b <i>"]
    assert (tmp_path / "indices").read_text() == "1\n"
    assert (tmp_path / "files").read_text() == "./-2017/b <i>\n"
    with open("bad.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["index"], row["cause"]) == ("1", report["bad"][0]["cause"])
    page = (tmp_path / "bad.html").read_text()
    assert "b &lt;i&gt;" in page and "<b>" not in page


def six(length):
    target = [f"{scanned.__file__}:six_flaws", f"--arg=length={length}"]
    return ["scan", *target, "--stall=2", "--journal=scan.jsonl"]


def assert_the_six(output, length):
    report = json.loads(output)
    codes = {"error": "dataset-error", "segfault": "worker-crash", "grey": "odd-sample"}
    flaws = scanned.six_flaws(length).flaws
    expected = [(index, codes.get(flaw, flaw)) for index, flaw in flaws.items()]
    assert [(each["index"], each["code"]) for each in report["bad"]] == expected
    assert (report["total"], report["read"], report["complete"]) == (length, length, True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [20_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_killed_and_resumed(tmp_path, monkeypatch, length):
    monkeypatch.chdir(tmp_path)
    journal = tmp_path / "scan.jsonl"
    with subprocess.Popen([*COMMAND, *six(length)]) as first:
        while first.poll() is None and not (journal.exists() and b"SEGV" in journal.read_bytes()):
            time.sleep(0.02)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    done = command(*six(length), "--json")
    assert_the_six(done.stdout, length)
    assert done.returncode == 1 and "were read earlier" in done.stdout


@pytest.mark.slow
def test_two_shards_under_torchrun(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([*torchrun, "--nproc-per-node=2", *COMMAND[1:], *six(200_000)], check=True)
    assert main(["merge", "--json", "scan.0-of-2.jsonl", "scan.1-of-2.jsonl"]) == 1
    assert_the_six(capsys.readouterr().out, 200_000)


def test_a_shard_is_no_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["scan", f"{scanned.__file__}:Flawed", "--journal=scan.jsonl"]
    done = command(*words, RANK="1", WORLD_SIZE="3")
    assert done.returncode == 0 and "pytest-dataloader merge scan.*-of-3.jsonl" in done.stdout
    assert main(["merge", "scan.1-of-3.jsonl"]) == 1
    said = capsys.readouterr().out
    assert "Read 33 of 100 samples" in said and "no journal here: [0, 2]" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--shard 2/2", "counts from 0"),
        ("--shard 0/2", "needs --journal"),
        ("--shard 0/2 --journal j --csv c", "give it to `merge`"),
        ("--journal j --csv j", "both name"),
        ("--workers 1,2", "one `workers`"),
        ("--limit 0", "a number of samples"),
        ("--arg split", "name=value"),
        ("--arg a=1 --arg a=2", "given twice"),
    ],
)
def test_wrong_usage(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["scan", "data:build", *words.split()]) == 2
    assert message in capsys.readouterr().err


def slurm(own, first, last, many, step=1):
    values = {"ID": own, "MIN": first, "MAX": last, "COUNT": many, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


def test_the_launchers_shard():
    assert options.launchers_shard({"WORLD_SIZE": "8"}) == (0, 1)
    assert options.launchers_shard(slurm(4, 1, 4, 4)) == (3, 4)
    assert options.launchers_shard(slurm(10, 0, 20, 3, step=10)) == (1, 3)
    assert options.launchers_shard(slurm(2, 1, 2, 2) | {"RANK": "1", "WORLD_SIZE": "4"}) == (5, 8)
    with pytest.raises(UsageError, match="not an even run"):
        options.launchers_shard(slurm(3, 1, 7, 3))


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
def test_the_containers_cores(project, monkeypatch, cgroup, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    project.write(cgroup, "proc/self/cgroup")
    assert cgroups.usable_cores(project.path) == 64
    for name, value in files.items():
        project.write(value, f"sys/fs/cgroup/{name}")
    assert cgroups.usable_cores(project.path) == 1


def factory(
    plain, split: str, root: "pathlib.Path", most: int | None, train=True, size=8, name="x"
):
    pass


PARAMETERS = inspect.signature(factory).parameters


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("plain", "3", 3),
        ("plain", "[1, 2]", [1, 2]),
        ("plain", "data/train", "data/train"),
        ("plain", "false", False),
        ("split", "2017", "2017"),
        ("split", "'val'", "val"),
        ("name", "none", "none"),
        ("root", "~/data", pathlib.Path.home() / "data"),
        ("most", "None", None),
        ("size", "032", 32),
        ("train", "no", False),
    ],
)
def test_an_argument_gets_the_type_that_the_factory_expects(name, typed, value):
    made = converted(name, typed, PARAMETERS[name])
    assert (made, type(made)) == (value, type(value))


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@given(st.sampled_from(["train", "size"]), st.text())
def test_any_text_gives_the_expected_type_or_a_usage_error(name, typed):
    try:
        made = converted(name, typed, PARAMETERS[name])
    except UsageError as error:
        assert name in str(error)
    else:
        assert type(made) in ((bool,) if name == "train" else (int, float))
