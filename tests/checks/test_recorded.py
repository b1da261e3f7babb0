"""Every check, judged on recordings of real runs. No test here starts a process."""

import functools
import os
import re
import subprocess
from pathlib import Path

import pytest
import recordings
from recorded_cases import CASES, RUNS

from pytest_dataloader.checks import registry
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.codes import SCANNED, all_codes
from pytest_dataloader.model.origins import origin_of

load = functools.cache(recordings.load)
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.run)


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("a check started a process")

    monkeypatch.setattr(os, "fork", refuse, raising=False)
    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)


def judged(name):
    """The finding, and the recorded extra runs that no check asked for."""
    extra_runs = recordings.PlayedBack(load(name))
    return recordings.verdict(load(name), extra_runs), extra_runs.unused


def is_found(case):
    try:
        found, _ = judged(case.run)
    except recordings.NotRecorded:
        # The fault went unnoticed, so the run was taken for a healthy one and compared.
        return False
    return found is not None and found.code == case.code and case.says in found.text


@each_case
def test_the_fault_is_found(case):
    found, unused = judged(case.run)
    assert found and found.code == case.code
    assert case.says in found.text
    assert not unused


@each_case
def test_its_near_miss_is_not_taken_for_it(case):
    found, unused = judged(case.near_miss)
    assert (found and found.code) == case.instead
    assert not unused


@pytest.mark.parametrize("check", registry.all_checks(), ids=lambda check: check.find.__name__)
def test_disabling_a_check_fails_a_case_for_each_of_its_codes(check, monkeypatch):
    passing = [case for case in CASES if case.code in check.codes and is_found(case)]
    others = [each for each in registry.all_checks() if each.find is not check.find]
    monkeypatch.setattr(registry, "all_checks", others.copy)
    assert {case.code for case in passing if not is_found(case)} == set(check.codes)


@pytest.mark.parametrize("code", sorted({case.code for case in CASES}))
def test_the_manual_shows_what_a_recorded_run_prints(code):
    manual = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    section = manual.partition(f"\n### {code}\n")[2].partition("\n#")[0]
    example = re.search(r"<!-- recorded: (\w+) -->\n```text\n(.*?)\n```", section, re.DOTALL)
    run = example[1] if example else next(case.run for case in CASES if case.code == code)
    found, _ = judged(run)
    printed = re.sub("/project/(checks/)?", "", found.text).partition("\n\nManual: ")[0]
    wanted = f"its section should show:\n\n<!-- recorded: {run} -->\n```text\n{printed}\n```"
    assert example and found.link == f"docs/findings.md#{code}", wanted
    pattern = re.escape(example[2]).replace(r"\.\.\.", ".*?")
    assert re.fullmatch(pattern, printed, re.DOTALL), wanted


def test_every_code_has_a_case():
    assert {case.code for case in CASES} == set(all_codes()) - set(SCANNED)


def test_every_run_is_recorded_and_judged():
    files = {file.stem for file in recordings.FOLDER.iterdir()}
    assert files == set(RUNS) == {name for case in CASES for name in (case.run, case.near_miss)}


def test_no_recording_names_the_machine_that_made_it():
    text = "".join(file.read_text() for file in recordings.FOLDER.iterdir())
    top_folders = set(re.findall(r"""["' ]/(\w+)/""", text))
    assert top_folders <= {"project", "env", "dev"}


def test_recorded_frames_keep_their_origins():
    failures = [*load("missing_record").trace.failures, *load("lock_in_spawn").trace.failures]
    origins = {origin_of(frame.file) for failure in failures for frame in failure.error.frames}
    assert origins == {"plugin", "torch", "python", "user"}


def test_a_field_that_was_not_recorded_takes_its_default():
    data = {"plan": {"cell": {"id": "fork", "start": "fork"}, "settings": {}}}
    trace = recordings.decode(data, Trace)
    assert trace == Trace(trace.plan)
