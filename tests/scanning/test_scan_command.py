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
from pytest_dataloader.child.trainer.targets import converted_argument
from pytest_dataloader.cli import main
from pytest_dataloader.features.scan import options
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
        ("--workers 1,000", "is ambiguous"),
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


def srun(own, many):
    values = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": own, "NTASKS": 64, "STEP_NUM_TASKS": many}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("environment", "shard"),
    [
        (srun(2, 4), (2, 4)),
        (srun(2, 4) | slurm(2, 1, 2, 2), (6, 8)),
        (srun(1, 2) | {"RANK": "5", "WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2"}, (5, 8)),
        (srun(1, 2) | {"RANK": "1", "WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "1"}, (5, 8)),
        (srun(1, 2) | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),
        # A batch script, the shell of salloc, and that of srun --pty.
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1)),
        (srun(0, 4) | {"SLURM_STEP_ID": "4294967290"}, (0, 1)),
        (srun(0, 4) | {"SLURM_PTY_PORT": "40000"}, (0, 1)),
    ],
)
def test_each_task_of_srun_takes_its_own_shard(environment, shard):
    assert options.launchers_shard(environment) == shard


def test_every_shard_sees_the_variables_of_a_lone_process():
    def seen_by(number, shards=8):
        ranks = ["RANK", "LOCAL_RANK", "GROUP_RANK", "SLURM_LOCALID", "SLURM_NODEID", "PMI_RANK"]
        sizes = ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NNODES", "OMPI_COMM_WORLD_SIZE"]
        environment = srun(number, 8) | slurm(number, 0, 7, 8) | {"LORA_RANK": "16"}
        environment |= dict.fromkeys(ranks, str(number)) | dict.fromkeys(sizes, "8")
        options.hide_launcher(environment, (0, shards))
        return environment

    assert seen_by(3) == seen_by(5)
    others = {name for name, value in seen_by(3).items() if value not in ("0", "1")}
    assert others == {"SLURM_JOB_ID", "LORA_RANK"}
    assert seen_by(3, shards=1)["SLURM_ARRAY_TASK_ID"] == "3"


SOURCE = """
    import os, time, uuid
    import torch.distributed

    SKIPPED = open("skipped.txt").read()

    class Rows:
        def __init__(self, token="", grouped=False):
            if grouped:
                torch.distributed.init_process_group("gloo")
            rank, size = (int(os.environ.get(f"SLURM_{name}", 1)) for name in ("PROCID", "NTASKS"))
            self.rows = list(range(20))[rank % size :: size]
            self.token, self.names, self.id = token, set("abcdef"), uuid.uuid4().hex
            self.began = time.time()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            open("ids.txt").close()
            assert self.rows[index] != 13, (self.token, len(self.names), self.id, self.began)
            return index
"""


@pytest.fixture
def rows(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write(SOURCE, "rows.py")
    for name in ("skipped.txt", "ids.txt"):
        project.write("4\n", name)
    return ["scan", "rows.py:Rows", "--workers=1"]


@pytest.mark.slow
def test_shards_under_srun_merge_and_keep_no_secret(rows, capsys):
    words = [*rows, "--journal=s.jsonl", "--arg=grouped=true"]
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}

    def task(number, token):
        environment = (
            srun(number, 2) | group | dict.fromkeys(["RANK", "PYTHONHASHSEED"], str(number))
        )
        assert command(*words, f"--arg=token={token}", **environment).returncode == 0

    task(0, "first0secret")
    task(1, "first0secret")
    merge = ["merge", "s.0-of-2.jsonl", "s.1-of-2.jsonl"]
    assert main(merge) == 1 and "Read all 20 samples; 1 is bad" in capsys.readouterr().out
    assert not any("0secret" in pathlib.Path(name).read_text() for name in merge[1:])
    for name in ("skipped.txt", "ids.txt"):
        assert main([*merge, "--bad-indices", name]) == 2
        assert "the scan has read that file" in capsys.readouterr().err
    os.remove(merge[2])
    task(1, "other0secret")
    assert main(merge) == 2 and "with another secret" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["skipped.txt", pytest.param("ids.txt", marks=pytest.mark.slow)])
def test_a_list_does_not_replace_a_file_that_the_scan_reads(rows, name):
    done = command(*rows, "--bad-indices", name)
    assert done.returncode == 2 and "the scan has read that file" in done.stderr
    assert ("1 is bad" in done.stderr) == (name == "ids.txt")
    assert pathlib.Path(name).read_text() == "4\n"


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
    made = converted_argument(name, typed, PARAMETERS[name])
    assert (made, type(made)) == (value, type(value))


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@given(st.sampled_from(["train", "size"]), st.text())
def test_any_text_gives_the_expected_type_or_a_usage_error(name, typed):
    try:
        made = converted_argument(name, typed, PARAMETERS[name])
    except UsageError as error:
        assert name in str(error)
    else:
        assert type(made) in ((bool,) if name == "train" else (int, float))
