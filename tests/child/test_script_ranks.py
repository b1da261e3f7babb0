"""Scripts with several ranks, under each kind of launcher.

Ranks that are forks start at once, so most faults are tried in those.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from loaders import MIB

from pytest_dataloader import UsageError
from pytest_dataloader.protocol import descendants

pytestmark = pytest.mark.dataloader(start="fork")
slow = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "ranked_script.py"
LAUNCHERS = ["fork", *(pytest.param(each, marks=slow) for each in ("spawn", "subprocess"))]
ALL_LAUNCHERS = [*LAUNCHERS, pytest.param("torchrun", marks=slow)]


@pytest.fixture
def train(dl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An optimizer imports this, which would take each forked rank two seconds.
    importlib.import_module("torch._dynamo")

    def run(*args, launcher="fork"):
        if launcher == "torchrun":
            return dl.script(SCRIPT, *args, nproc_per_node=2)
        return dl.script(SCRIPT, f"--launcher={launcher}", *args)

    return run


@pytest.mark.parametrize("launcher", ALL_LAUNCHERS)
def test_healthy_ranks_run_to_the_end(train, launcher):
    result = train("--workers=1", launcher=launcher)
    assert (result.world_size, result.caveats) == (2, [])
    assert [each.batches for each in result.loaders] == [1, 16]
    assert result.dropped == ["model.pt", "published"][: 1 if launcher == "torchrun" else 2]
    assert os.listdir() == []


@pytest.mark.dataloader(start="main", batches=3, epochs=2)
@pytest.mark.parametrize("launcher", ALL_LAUNCHERS)
def test_no_process_saves_a_model_that_was_cut_short(train, launcher):
    result = train(launcher=launcher)
    assert (result.batches, result.dropped) == (7, ["model.pt"])
    assert os.listdir() == []


@pytest.mark.slow
@pytest.mark.dataloader(start="main", world_size=2)
def test_world_size_runs_a_module_through_torchrun(dl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dl.finds("dataset-error", match=r"dataset\[\d+\] raised KeyError.*rank 1 of 2"):
        dl.script("ranked_script", "--fault=raise", "--r", 32, module=True)


@pytest.mark.parametrize("launcher", ALL_LAUNCHERS)
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("raise", "dataset-error", r"(?s)KeyError in worker 0.*rank 1 of 2.*no workers too"),
        ("exit", "dataset-error", r"KeyError in worker 0.*rank 1 of 2"),
        ("segfault", "worker-crash", r"(?s)SIGSEGV.*rank 1 of 2.*string_at"),
        ("source", "source-error", r"(?s)FileNotFoundError.*no shard for rank 1"),
    ],
    ids=["raise", "exit", "segfault", "source"],
)
def test_the_rank_that_failed_first_is_the_cause(dl, train, launcher, fault, code, words):
    if (launcher, fault) == ("subprocess", "source"):
        pytest.skip("this script's first rank would wait for the other for half an hour")
    with dl.finds(code, match=words):
        train(f"--fault={fault}", "--workers=1", "--epochs=1", launcher=launcher)


@slow
@pytest.mark.dataloader(start="main", stall=4)
def test_a_rank_that_runs_out_first_is_named(dl, train):
    with dl.finds("uneven-ranks", match=r"(?s)rank 1 runs out.*rank 1: 6 batches"):
        train("--fault=uneven")


@slow
@pytest.mark.dataloader(start="main", stall=3)
def test_a_hang_is_that_of_the_rank_which_is_loading(dl, train):
    with dl.finds("hang", match=r"(?s)reading dataset.*rank 1 of 2.*rank 0, .*backward"):
        train("--fault=hang")


@pytest.mark.dataloader(start="main")
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("frozen", "frozen-shuffle", r"loader.sampler.set_epoch\(epoch\)"),
        ("same", "duplicate-samples", "DistributedSampler"),
    ],
    ids=["frozen", "same"],
)
def test_a_silent_fault_between_the_ranks(dl, train, fault, code, words):
    with dl.finds(code, match=words):
        train(f"--fault={fault}")


@pytest.mark.dataloader(start="main")
def test_what_healthy_code_does_too_is_a_caveat(train):
    one_epoch, validation = train("--validate", "--epochs=1").caveats
    assert "one epoch, so a frozen shuffle would be missed" in one_epoch
    assert "read the same samples" in validation and "no optimizer" in validation


@pytest.mark.dataloader(start="main", batches=3)
def test_lengths_that_differ_past_the_cut_are_a_caveat(train):
    assert any("get 8 and 6 batches" in each for each in train("--fault=uneven").caveats)


WIDE = f"--width={MIB // 4}", "--workers=1", "--epochs=1", "--rows=48"


@pytest.mark.dataloader(shm="24M")
def test_the_ranks_share_one_limit(dl, train):
    with dl.finds("shm-exhausted", match="the loaders of 2 ranks need about 32"):
        train(*WIDE)


@slow
def test_size_measures_all_ranks_together(project):
    words = "size", "--start=fork", "--json", "--nproc-per-node=2", "--script", SCRIPT, "--", *WIDE
    done = project.pytester.run(sys.executable, "-m", "pytest_dataloader", *words)
    sizing = json.loads(done.stdout.str())
    assert round(sizing["minimum"] / MIB) == 2 * 4 * 4 and sizing["confirmed"]


@pytest.mark.dataloader(start="main", ranks=2)
def test_a_share_of_the_limits_is_refused_for_real_ranks(train):
    with pytest.raises(UsageError, match="starts its own ranks"):
        train()


def test_bad_options_are_named(dl):
    with pytest.raises(UsageError, match="nproc_per_node: 0 is not a whole number"):
        dl.script(SCRIPT, nproc_per_node=0)
    with pytest.raises(UsageError, match="there is no module called 'absent"):
        dl.script("absent.train", module=True)
    with pytest.raises(UsageError, match="is not a module's name"):
        dl.script("src/train.py", module=True)


HELPERS = """
import multiprocessing, sys, time, torch

def load(_):
    return len(list(torch.utils.data.DataLoader(range(4))))

def fail():
    raise ValueError("the script expects this")

if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    with context.Pool(2) as pool:
        pool.map(load, range(2))
    helper = context.Process(target=fail)
    helper.start()
    helper.join()
    for batch in torch.utils.data.DataLoader(range(8), num_workers=1):
        pass
"""


def test_helpers_that_a_script_ends_or_forgives_are_no_finding(dl, project):
    result = dl.script(project.write(HELPERS, "train.py"))
    assert (result.batches, result.world_size) == (8, 1)
    assert all("watched only for errors" in each for each in result.caveats)


@pytest.mark.parametrize("has_own", [False, True])
def test_the_hook_is_idle_without_its_variable(tmp_path, has_own):
    if has_own:
        (tmp_path / "sitecustomize.py").write_text("MINE = 1")
    code = (
        "import sys; print(sorted({*sys.modules, 'sitecustomize'}), sys.path, len(sys.meta_path))"
    )
    code += "; import sitecustomize; sitecustomize.MINE" * has_own

    def state(*paths):
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONHASHSEED": "1"}
        return subprocess.check_output([sys.executable, "-c", code], env=variables)

    hook = descendants.invite(str(tmp_path), None, [], None)["PYTHONPATH"].split(os.pathsep)[0]
    assert state(hook, tmp_path) == state(tmp_path)
