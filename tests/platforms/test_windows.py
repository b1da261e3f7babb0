"""Runs on Windows, and under Wine:  .ci/wine -m pytest tests/platforms/test_windows.py"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from windows_loaders import Locked, Numbers, Unsharded

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows or Wine")
HERE = Path(__file__).parent
#: One worker's prefetch and what the loop holds, with a little room for semaphores.
FOUR_BATCHES = pytest.approx(4 * 2**20, rel=0.02)


@pytest.fixture
def command(tmp_path):
    def run(*words):
        environment = {**os.environ, "PYTHONPATH": str(HERE)}
        words = [sys.executable, "-m", "pytest_dataloader", *words]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def wait_until(done, seconds=120):
    deadline = time.monotonic() + seconds
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_sound_loader_passes_and_its_peak_is_estimated(run):
    result = run(Numbers(), "spawn", {"shm": "64M", "open_files": 64}, batch_size=1, num_workers=1)
    assert (result.findings, result.batches, result.spawn) == ([], 8, "cold")
    assert (result.shm.backend, result.shm.peak) == ("estimated", FOUR_BATCHES)
    assert "open files were not limited, since Windows has no such limit" in result.caveats


def test_an_error_is_named_with_its_index(find):
    found = find("dataset-error", Numbers(error=5), "spawn", batch_size=2, num_workers=1)
    assert (found.indices, found.without_workers) == ([5], True)


def test_a_crash_is_named_by_its_exception(find):
    found = find("worker-crash", Numbers(crash=5), "spawn", batch_size=2, num_workers=1)
    assert found.indices == [5]
    assert "an access violation (0xC0000005)" in found.text
    assert "_read_null()" in found.text


def test_a_hang_has_its_stack(find):
    found = find("hang", Numbers(hang=5), "spawn", {"stall": 2}, batch_size=2, num_workers=1)
    assert found.indices == [5]
    assert "wait_for_ever" in found.text


def test_a_retry_loop_tells_of_its_error(find):
    assert "KeyError: 'pose'" in find("hang", Numbers(retry=5), "main", {"stall": 2}).text


def test_a_silent_fault_is_found(find):
    find("duplicate-samples", Unsharded(), "spawn", num_workers=2)


@pytest.mark.parametrize("source", [Locked, lambda: Locked()], ids=["built", "function"])
def test_a_lock_is_named_whether_or_not_the_trainer_can_get_it(find, source):
    source = source() if source is Locked else source
    assert find("unpicklable-state", source, "spawn", num_workers=1).culprits == ["dataset.lock"]


def test_a_source_that_no_trainer_can_get_is_said_to_be_unchecked(run):
    result = run(Locked(), "main")
    assert result.findings == []
    assert result.caveats[0].startswith("not checked: dataset.lock")


def test_cells_and_the_audit_run_under_pytest(project):
    shutil.copy(HERE / "windows_loaders.py", project.path)
    project.write("""
        import torch
        from windows_loaders import Numbers

        def test_cells(dl):
            dl.check(Numbers(), num_workers=1)

        def test_audited():
            next(iter(torch.utils.data.DataLoader(Numbers(error=7))))
    """)
    ran = project.pytest("--dl-audit", "--dl-spawn=warm", "--dl-html=report.html")
    ran.assert_outcomes(passed=3, skipped=1)
    codes = [[found["code"] for found in run["findings"]] for run in project.runs]
    assert codes == [[], [], ["dataset-error"], ["dataset-error"]]


def test_nothing_outlives_a_killed_controller(tmp_path):
    temp = tmp_path / "temp"
    temp.mkdir()
    code = (
        "import pytest_dataloader, windows_loaders as w;"
        f"pytest_dataloader.run(w.LeavesAHelper({str(tmp_path)!r}), dict(num_workers=1), "
        "start='spawn')"
    )
    environment = {**os.environ, "PYTHONPATH": str(HERE), "TMPDIR": str(temp)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as controller:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 3)
            assert list(temp.glob("dl-*"))
        finally:
            controller.kill()
    pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
    wait_until(lambda: not any(map(psutil.pid_exists, pids)) and not list(temp.glob("dl-*")), 20)


def test_a_script_with_no_main_guard(command, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nfor batch in torch.utils.data.DataLoader(range(8), num_workers=1):\n  pass"
    )
    assert "set writes=keep" in command("script", "train.py").stderr
    runs = json.loads(command("script", "--json", "--writes=keep", "train.py").stdout)["runs"]
    codes = {run["cell"]["id"]: [found["code"] for found in run["findings"]] for run in runs}
    assert codes == {"main": [], "spawn": ["missing-main-guard"]}


def test_a_scan_goes_past_an_error_a_crash_and_a_hang(command, tmp_path):
    words = ["windows_loaders:three_faults", "--workers=1", "--stall=2", "--journal=scan.jsonl"]
    first = command("scan", *words, "--bad-indices=bad.txt")
    assert first.returncode == 1, first.stderr
    assert (tmp_path / "bad.txt").read_bytes() == b"1\n3\n6\n"
    assert "an access violation" in first.stdout
    assert "wait_for_ever" in first.stdout
    assert command("scan", *words, "--bad-indices=again.txt").returncode == 1
    assert (tmp_path / "again.txt").read_bytes() == b"1\n3\n6\n"


def test_size_says_what_a_container_will_need(command):
    sized = command("size", "windows_loaders:Numbers", "--workers=1", "--json")
    sizing = json.loads(sized.stdout)
    assert (sizing["backend"], sizing["minimum"]) == ("estimated", FOUR_BATCHES)


def test_a_reproducer_fails_without_its_project(project, tmp_path):
    shutil.copy(HERE / "windows_loaders.py", project.path)
    data = project.write("1 2 three 4", "data/numbers.txt")
    project.write(f"""
        from windows_loaders import Lines

        def test_it(dl):
            dl.check(Lines({str(data)!r}))
    """)
    project.pytest("-k", "main", "--dl-repro=repro", "--dl-repro-data")
    made = project.runs[0]["findings"][0]["reproducer"]
    assert (made["kind"], made["verified"]) == ("standalone", True), made
    shutil.copytree(project.path / "repro", tmp_path / "sent")
    shutil.rmtree(data.parent)
    (script,) = (tmp_path / "sent").glob("*.py")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.stderr.rstrip().endswith("invalid literal for int() with base 10: 'three'")


@pytest.mark.parametrize("words", [["watch", "--", "python"], ["profile", "a:b"]])
def test_commands_that_need_posix_say_so(command, words):
    ran = command(*words)
    assert ran.returncode == 2
    assert "does not work on Windows" in ran.stderr


def test_doctor(command):
    assert json.loads(command("doctor", "--json").stdout)["start_methods"] == ["spawn"]
