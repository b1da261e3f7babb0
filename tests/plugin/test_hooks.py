"""Users' own checks, kinds of loader and advice. The check is the one that the manual shows."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
CHECKS = MANUAL.partition("## What a check is given")[0]
FILES = dict(re.findall(r'```python title="(.+?)"\n(.*?)```', CHECKS, re.DOTALL))
ADAPT, ADVISE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture
def page(pytester):
    for name, text in FILES.items():
        (pytester.path / name).write_text(text)
    return pytester


def command(*words, **variables):
    return subprocess.run(
        [sys.executable, "-m", "pytest_dataloader", *words],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


@pytest.mark.slow
def test_a_users_code_reaches_the_reports_under_xdist(page):
    pytest.importorskip("xdist")
    outputs = "--dl-json=runs.json", "--dl-html=runs.html"
    page.runpytest_subprocess("-n2", "--dl-start=main", *outputs).assert_outcomes(2, failed=1)
    runs = json.loads(Path("runs.json").read_text())["runs"]
    assert [found["code"] for run in runs for found in run["findings"]] == ["lone-sample"] * 2
    assert "a batch holds only dataset[8]" in Path("runs.html").read_text()


def test_an_installed_package_adds_its_check(page):
    site = page.mkdir("site")
    Path("conftest.py").rename(site / "my_checks.py")
    (site / "my_checks-1.dist-info").mkdir()
    (site / "my_checks-1.dist-info" / "METADATA").write_text("Name: my_checks\nVersion: 1\n")
    entry = "[pytest_dataloader]\nmine = my_checks\n"
    (site / "my_checks-1.dist-info" / "entry_points.txt").write_text(entry)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    done = command("check", "data.py:loader", "--start=main", "--json=out.json", PYTHONPATH=path)
    assert done.returncode == 1 and "lone-sample: a batch holds only" in done.stdout
    (run,) = json.loads(Path("out.json").read_text())["runs"]
    assert run["findings"][0]["code"] == "lone-sample"


def test_a_users_finding_gets_a_bug_report_and_no_script(page):
    done = command("check", "data.py:loader", "--start=main", "-p", "conftest.py", "--repro=out")
    assert done.returncode == 1 and ".md (not verified; its check" in " ".join(done.stdout.split())
    (report,) = Path("out").iterdir()
    assert report.suffix == ".md" and "a batch holds only dataset[8]" in report.read_text()


def test_a_plugin_with_no_hook_is_refused(page):
    Path("empty.py").touch()
    done = command("check", "data.py:loader", "--plugin", "empty.py")
    assert done.returncode == 2 and "has none of the hooks" in done.stderr


HOOKS = f"""
from torch.utils.data import DataLoader
from pytest_dataloader import Check, Finding

class Splits:
    def __init__(self):
        self.train, self.valid = DataLoader(range(4)), DataLoader(range(2))

{ADAPT}
{ADVISE}

def pytest_dataloader_checks():
    yield Check("no-mount", no_mount, is_cause=True)
    yield Check("careless", lambda trace: trace.delivered == 7 or None)

def no_mount(trace):
    for failure in trace.failures:
        if failure.error.type == "OSError" and "Stale" in failure.error.message:
            return Finding("no-mount", "the share is gone", indices=list(failure.indices))
"""
USES = """
import pytest, torch
from conftest import Splits
from pytest_dataloader import UsageError

class Stale(list):
    def __getitem__(self, index):
        raise OSError("Stale file handle")

def test_adapted(dl):
    assert [each.batches for each in dl.check(Splits).loaders] == [4, 2]

@pytest.mark.dataloader(shm="2M")
def test_advised(dl):
    with dl.finds("shm-exhausted", match="large-shm runner"):
        dl.check(lambda: [torch.zeros(2**20)] * 4)

def test_cause(dl):
    with dl.finds("no-mount") as caught:
        dl.check(Stale([0]))
    assert caught.finding.indices == [0]

def test_careless(dl):
    with pytest.raises(UsageError, match="careless must return a Finding"):
        dl.check(range(7))
"""


def test_each_hook_works_from_a_conftest(pytester):
    pytester.makeconftest(HOOKS)
    pytester.makepyfile(USES)
    pytester.runpytest_subprocess("--dl-start=fork").assert_outcomes(passed=4)
