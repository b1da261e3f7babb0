"""Output settings as people type them, in each kind of file, and reports that must not be lost."""

import json
from pathlib import Path

import pytest

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.plugin.options import Configured
from pytest_dataloader.report import data, html
from pytest_dataloader.system.shm import tmpfs

STORED = Path(__file__).parents[1] / "stored" / "schema-1.json"
FILES = {
    "pytest.ini": "[pytest]",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
    "pyproject.toml": "[tool.pytest.ini_options]",
}
if pytest.version_tuple >= (9,):
    FILES["pytest.toml"] = "[pytest]"


@pytest.fixture
def configure(pytester):
    """Reads options and a file in this process. pytester's folder is also the home folder."""

    def read(*options, text="", file="pytest.ini"):
        (pytester.path / file).write_text(f"{FILES[file]}\n{text}\n")
        return Configured.from_config(pytester.parseconfig(*options))

    return read


@pytest.fixture(autouse=True)
def _no_other_plugin(pytester, monkeypatch):
    # Loading the others would take most of each test's time.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p pytest_dataloader.plugin")


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("value", "name"),
    [
        ('"r.json"', "r.json"),
        ("'r.json'  # the report", "r.json"),
        ('["r.json"]', "r.json"),
        ('"~/out/r.json"', "out/r.json"),
        ('"$HOME/r.json"', "r.json"),
        ('"run #1, final.json"', "run #1, final.json"),
        ('"./false"', "false"),
        ("false", None),
        ('""', None),
    ],
)
def test_a_path_means_the_same_in_every_file(configure, pytester, file, value, name):
    outputs = configure(text=f"dl_json = {value}", file=file).outputs
    assert outputs == ({"json": pytester.path / name} if name else {})


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dl_repro = true", "dl_repro: .* is not a path"),
        ("dl_html = 1", "dl_html: .* is not a path"),
        ('dl_json = ["a.json", "b.json"]', "dl_json: .* is a list"),
        ('dl_workers = "1,000"', "dl_workers: .* is ambiguous"),
        ("dl_shm = 256", "dl_shm: .* has no unit.* Write 256M"),
        ("dl_cuda = true", "dl_cuda: .* is not a CUDA mode"),
        ('dl_json = "r"\ndl_html = "./r"', "dl_json and dl_html both name"),
    ],
)
def test_a_mistake_is_refused_in_every_file(configure, file, text, words):
    with pytest.raises(pytest.UsageError, match=words):
        configure(text=text, file=file)


@pytest.mark.parametrize("file", FILES)
def test_settings_mean_the_same_in_every_file(configure, file):
    text = (
        'dl_cuda = false\ndl_shm = "8M" # small\ndl_start = ["fork", "main"]\ndl_audit = true # on'
    )
    configured = configure(text=text, file=file)
    settings = configured.settings
    assert (settings.cuda, settings.shm, settings.start) == ("off", 2**23, ("fork", "main"))
    assert configured.audit


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("r.json  # the team's report", "r.json"),
        ("r.json ; the report", "r.json"),
        ("\n  # the report\n  r.json", "r.json"),
        ("~/r.json", "r.json"),
        ("my runs/r#1.json", "my runs/r#1.json"),
    ],
)
def test_bare_text_in_an_ini_file(configure, pytester, value, name):
    assert configure(text=f"dl_json = {value}").outputs == {"json": pytester.path / name}


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("a, b", "is a list"),
        ("a.json b.json", "is a list"),
        ("\n  a\n  b", "is a list"),
        ("run #1.json", "space after its mark"),
        ("r.json# the report", "space before its mark"),
    ],
)
def test_unclear_text_in_an_ini_file_is_refused(configure, value, words):
    with pytest.raises(pytest.UsageError, match=f"dl_json: .*{words}"):
        configure(text=f"dl_json = {value}")


def test_a_toml_list_is_no_warning(pytester):
    keys = 'filterwarnings = ["error"]\ndl_workers = [1, 2]'
    pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\n{keys}")
    pytester.makepyfile("def test_it(): pass")
    pytester.runpytest_subprocess().assert_outcomes(passed=1, warnings=0)


def test_an_option_replaces_the_key_or_turns_it_off(configure, pytester):
    text = "dl_json = true\ndl_html = r.html"
    outputs = configure("--dl-json=~/r.json", "--dl-html=false", text=text).outputs
    assert outputs == {"json": pytester.path / "r.json"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--dl-workers=1,000"], "is ambiguous"),
        (["--dl-json="], "is empty"),
        (["--dl-json=-"], "/dev/stdout"),
        (["--dl-json=out/"], "names a folder"),
        (['--dl-json="r.json"'], "has quotes"),
        (["--dl-json=~r.json"], "unknown user"),
        (["--dl-json=$NO_SUCH_VARIABLE/r.json"], "NO_SUCH_VARIABLE, which is not set"),
        (["--dl-json", "test_it.py"], "names a Python file"),
        (["--dl-json=" + "x" * 300], "too long"),
        (["--dl-repro=new/" + "é" * 150], "too long"),
        (["--dl-html=" + "x/" * 3000 + "r.html"], "too long"),
        (["--dl-repro=pytest.ini"], "is a file"),
        (["--dl-json=pytest.ini"], "is not a JSON report"),
        (["--dl-html=pytest.ini"], "is not an HTML report"),
        (["--dl-json=r", "--dl-repro=r"], "--dl-json and --dl-repro both name"),
        (["--dl-json=r", "--dl-html=r/r.html"], "needs as a folder"),
        (["--dl-json=r", "--junitxml=r"], "--junitxml and --dl-json both name"),
    ],
)
def test_a_bad_option_is_refused(configure, options, words):
    with pytest.raises(pytest.UsageError, match=words):
        configure(*options)


@pytest.mark.parametrize(
    "options",
    [
        "--co",
        "--setup-only",
        "--setup-plan",
        "--fixtures",
        "--fixtures-per-test",
        "--cache-show",
        "-k nothing",
        "absent.py",
    ],
)
def test_a_session_that_runs_no_test_keeps_the_reports(pytester, options):
    pytester.makepyfile("def test_it(): pass")
    reports = {pytester.path / "r.json": STORED.read_text()}
    reports[pytester.path / "r.html"] = html.page(data.read(STORED))
    for report, text in reports.items():
        report.write_text(text)
    pytester.runpytest_inprocess("--dl-json=r.json", "--dl-html=r.html", *options.split())
    assert {report: report.read_text() for report in reports} == reports


def test_a_file_that_a_test_makes_is_not_replaced(pytester):
    pytester.makepyfile("import pathlib\ndef test_it(): pathlib.Path('r.json').write_text('[1]')")
    result = pytester.runpytest_inprocess("--dl-json=r.json")
    result.stdout.fnmatch_lines(["could not write *r.json: it exists, and is not a JSON report*"])
    assert result.ret != 0 and (pytester.path / "r.json").read_text() == "[1]"


def test_tests_that_check_no_loader_leave_no_stale_verdict(pytester):
    pytester.makepyfile("def test_it(): pass")
    report = pytester.makefile(".json", r=STORED.read_text())
    pytester.runpytest_inprocess("--dl-json=r.json")
    assert json.loads(report.read_text())["runs"] == []


@pytest.mark.parametrize(
    ("sharers", "asked", "shown"),
    [
        ((), "auto", "emulated, *"),
        (("_gone",), "auto", "estimated (this torch does not allow emulated)*"),
        (("_gone",), "emulated", "none (this torch does not allow emulated)*"),
    ],
)
def test_the_header_names_a_backend_that_can_run(pytester, monkeypatch, sharers, asked, shown):
    monkeypatch.setattr(torch_internals, "_SHARERS", sharers)
    monkeypatch.setattr(tmpfs, "obstacle", lambda: "mounting is forbidden")
    result = pytester.runpytest_inprocess("--dl-shm=1M", f"--dl-shm-backend={asked}")
    result.stdout.fnmatch_lines([f"dataloader: torch 2.*, shm backend {shown}"])
