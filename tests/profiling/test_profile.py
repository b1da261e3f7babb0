import json
import os
import pathlib
import subprocess
import sys

import profiled
import pytest

from pytest_dataloader.cli import main
from pytest_dataloader.features.profile.wording import ONE_THREAD
from pytest_dataloader.system import cgroups

slow = pytest.mark.slow
SAMPLE = "stored/profile-schema-1.json"


def command(name, *options, **variables):
    words = ["profile", f"{profiled.__file__}:{name}", "--seconds=0.3", *options]
    return subprocess.run(
        [sys.executable, "-m", "pytest_dataloader", *words],
        capture_output=True,
        text=True,
        env=os.environ | variables,
        timeout=300,
    )


def profile(name, *options, code=0, **variables):
    done = command(name, "--json", *options, **variables)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


@slow
@pytest.mark.parametrize("name", ["computing", "collate", "large_batches", "start_up"])
def test_a_planted_bottleneck_is_named(name):
    made = profile(name, "--workers=1")
    assert made["bottleneck"] == name.replace("_", "-")


@slow
@pytest.mark.parametrize("name", ["persistent", "reusing"])
def test_workers_that_are_kept_are_not_charged_to_each_epoch(name):
    made = profile(name, "--workers=1")
    assert made["split"]["start_up"] == 0 and made["bottleneck"] != "start-up"
    assert not made["persist"]


def test_a_loader_that_waits_gets_more_workers_and_its_line(tmp_path):
    page = tmp_path / "profile.html"
    made = profile("waiting", "--workers=0,4", "--step-ms=1ms", f"--html={page}")
    assert made["bottleneck"] == "waiting"
    assert [each["workers"] for each in made["trials"]] == [0, 1, 4]
    if not made["caveats"]:  # Some containers do not let py-spy read a process.
        assert made["lines"][0]["code"].endswith("# <the network>")
        assert "&lt;the network&gt;" in page.read_text()
    stored = json.loads((pathlib.Path(profiled.__file__).parent / SAMPLE).read_text())
    assert made.keys() >= stored.keys() and made["best"].keys() >= stored["best"].keys()


@slow
def test_a_slow_sample_is_named_by_its_record_and_its_file():
    made = profile("slow_samples", "--workers=1")
    assert made["bottleneck"] == "slow-samples"
    (sample,) = made["slow_samples"]
    assert sample["name"] == "dataset.dataset[50]"
    assert sample["files"] == [os.path.relpath(profiled.__file__)]


@slow
def test_only_settings_within_the_limits_are_run():
    made = profile("large_batches", "--shm=150M")
    timed = {(each["workers"], each["prefetch"]) for each in made["trials"] if each["wait"]}
    assert timed == {(0, None), (1, 1)}
    assert made["present"]["obstacle"] == "over 150 MiB of /dev/shm" and made["gain"] is None


@slow
def test_speed_that_comes_from_repeating_data_is_no_advice():
    done = command("unsharded", "--workers=4")
    assert done.returncode == 1 and "duplicate-samples" in done.stdout
    assert "Use num_workers" not in done.stdout


@slow
def test_a_setting_that_raises_is_ruled_out():
    made = profile("few_shards", "--workers=2,4")
    assert made["trials"][-1]["obstacle"] == "ValueError: fewer shards than workers"
    assert made["best"]["workers"] <= 2


@slow
def test_a_fault_after_the_first_batches_is_diagnosed():
    done = command("late_error")
    assert done.returncode == 1 and "dataset-error: dataset[60]" in done.stdout


@slow
@pytest.mark.skipif(cgroups.usable_cores() < 2, reason="NumPy starts no threads on one core")
def test_threads_are_counted_and_the_advice_removes_them():
    done = command("threaded", "--workers=2", OPENBLAS_NUM_THREADS="2")
    assert "each worker keeps 2 busy" in " ".join(done.stdout.split())
    advised = dict(each.split("=") for each in ONE_THREAD.split())
    assert profile("threaded", "--workers=2", **advised)["threads"] == 1


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--step-ms=fast", "'fast' is not a time in ms"),
        ("--step-ms=0.1s", "'0.1s' is not a time in ms"),
        ("--seconds=0", "must be read for some time"),
        ("--start=fork,spawn", "give one of fork, spawn and forkserver"),
    ],
)
def test_bad_usage(option, said, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(["profile", "profiled:waiting", option]) == 2
    assert said in capsys.readouterr().err
