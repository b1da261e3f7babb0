import json
import os
import signal
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings
from started_by_tests import BUDGET_SECONDS

import pytest_dataloader
from pytest_dataloader.system import shm

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
#: Loading these would cost each run of pytest a fifth of a second.
_UNUSED_PLUGINS = ("anyio", "huggingface_hub", "hypothesispytest")


class Project:
    """A user's folder, in which pytest runs as a process of its own."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path

    def write(self, source, name="test_it.py"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        return file

    def tests(self, source):
        return self.write("import pytest, torch\nfrom loaders import *\n" + textwrap.dedent(source))

    def pytest(self, *args, looks=False):
        if not looks:
            # A second epoch would double the time of tests that are about something else.
            args = "-o", "dl_epochs=1", *args
        args = *(f"-pno:{name}" for name in _UNUSED_PLUGINS), "-p", "started_by_tests", *args
        return self.pytester.runpytest_subprocess("--dl-json=runs.json", *args, timeout=400)

    @property
    def runs(self):
        return json.loads((self.path / "runs.json").read_text())["runs"]


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return Project(pytester)


@pytest.fixture(autouse=True)
def time_for_experiments(monkeypatch):
    monkeypatch.setattr("pytest_dataloader.runner.trials.BUDGET_SECONDS", BUDGET_SECONDS)


@pytest.fixture(autouse=True)
def warm_failures_stand(monkeypatch):
    """Confirming one costs seconds. `test_cold.py` overrides this fixture, and tests that."""
    monkeypatch.setattr("pytest_dataloader.runner.cell._is_in_doubt", lambda trace: False)


@pytest.fixture
def run():
    """Runs one cell through the library, with no second epoch or resume, and returns its result."""

    def run_one(source, start="fork", settings=None, **arguments):
        names = ("before_epoch", "step", "keep", "sample_id", "each_sample")
        own = {name: arguments.pop(name) for name in names if name in arguments}
        chosen = {"start": start, "spawn": "warm", "epochs": 1, "resume": "off", **(settings or {})}
        (result,) = pytest_dataloader.run(source, arguments, **own, **chosen)
        return result

    return run_one


@pytest.fixture
def find(run):
    """Runs one cell, and returns its one finding, which must have this code."""

    def find_one(code, *args, **kwargs):
        findings = run(*args, **kwargs).findings
        assert [each.code for each in findings] == [code], [each.text for each in findings]
        assert "pytest_dataloader" + os.sep not in findings[0].text
        return findings[0]

    return find_one


@pytest.fixture
def can_mount():
    if why := shm.tmpfs.obstacle():
        pytest.skip(why)


@pytest.fixture(params=["tmpfs", "emulated"])
def backend(request):
    if request.param == "tmpfs":
        request.getfixturevalue("can_mount")
    return request.param
