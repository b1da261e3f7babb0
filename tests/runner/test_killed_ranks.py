"""Killing a rank, its launcher or the command leaves no process and no file."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from test_cleanup import tagged, wait_until

SCRIPT = Path(__file__).parents[1] / "ranked_script.py"
LOCAL = (
    *("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
    *("--local-addr=127.0.0.1", "--log-dir=logs"),
)
COMMANDS = {
    "script": ["script", "--start=fork", "--stall=300", "--nproc-per-node=2", SCRIPT],
    "watch": ["watch", sys.executable, "-m", "torch.distributed.run", *LOCAL, SCRIPT],
}
CASES = [(name, victim) for name in COMMANDS for victim in ("command", "torchrun", "rank")]


def first_rank(command):
    """A rank's workers have its variables too, and are younger."""
    ranks = [each for each in command.children(True) if each.environ().get("LOCAL_RANK") == "0"]
    return min(ranks, key=lambda each: len(each.parents()))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "victim"), CASES)
def test_nothing_is_left(project, tmp_path_factory, name, victim):
    tag, temp = uuid.uuid4().hex, tmp_path_factory.mktemp("t")
    words = [*COMMANDS[name], "--fault=hang", "--workers=1"]
    # A checked script's writes are dropped, unless they go to a cache folder.
    marks = tmp_path_factory.mktemp("m")
    variables = {**os.environ, "TAG": tag, "TMPDIR": str(temp)}
    variables |= {"MARKS": str(marks), "XDG_CACHE_HOME": str(marks)}
    command = psutil.Popen(
        [sys.executable, "-m", "pytest_dataloader", *words],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert wait_until((marks / "begun").exists)
    # The runs that explain a finding then meet no hang.
    (marks / "mended").touch()
    rank = first_rank(command)
    {"command": command, "torchrun": rank.parent(), "rank": rank}[victim].kill()
    output, _ = command.communicate(timeout=300)
    assert command.returncode == -signal.SIGKILL if victim == "command" else command.returncode
    if victim == "rank":
        # The rank may have been waiting for the other, and then `watch` does not blame its loader.
        assert "SIGKILL" in output and ("rank 0 of 2" in output or "rank 0 ended" in output)
    wait_until(lambda: not tagged(tag))
    assert tagged(tag) == []
    # torch's compiler makes a folder for its cache as an optimizer imports it.
    # A watched command keeps its own folders for sockets, which a killed worker always leaves.
    not_ours = ("torchinductor", "pymp-") if name == "watch" else "torchinductor"
    assert [each for each in os.listdir(temp) if not each.startswith(not_ours)] == []
