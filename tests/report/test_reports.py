"""The HTML page, stored JSON, and comparing reports."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader import UsageError
from pytest_dataloader.cli import main
from pytest_dataloader.report import data, html, terminal

#: Written by the first release. It must open in every later one, so never write it again.
STORED = Path(__file__).parents[1] / "stored" / "schema-1.json"
HOSTILE = "</pre><script>document.body.append('ran' + 'away')</script>|`"


def test_a_stored_report_opens_whole():
    report = data.read(STORED)
    assert report == json.loads(STORED.read_text())
    assert "shm-exhausted" in "".join(terminal.table(report["runs"], verbose=True))


def test_todays_report_has_every_stored_key(run):
    def keys(value):
        parts = value.items() if isinstance(value, dict) else ()
        return {(key, *below) for key, part in parts for below in {(), *keys(part)}}

    stored = next(run for run in data.read(STORED)["runs"] if run["findings"])
    fresh = data.run_of(run(lambda: 1 / 0, "main"), "test")
    assert keys(stored) <= keys(fresh)
    assert keys(stored["findings"][0]) <= keys(fresh["findings"][0])


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(tmp_path):
    report = data.read(STORED)
    failed = next(run for run in report["runs"] if run["findings"])
    failed["test"] = failed["findings"][0]["text"] = HOSTILE
    measure = (
        "<script>document.title = document.querySelector('polygon').getBBox().height > 50</script>"
    )
    page = html.page(report)
    assert "http" not in page
    (tmp_path / "page.html").write_text(page + measure)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.getuid() == 0),
    ]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>true</title>" in shown and "limit 300 MiB" in shown
    assert "&lt;/pre&gt;&lt;script&gt;" in shown and "ranaway" not in shown


@pytest.fixture
def compare(tmp_path, capsys):
    def compare_changed(change, *options, backwards=False):
        report = data.read(STORED)
        report["environment"]["torch"] = "9.9"
        change(next(run for run in report["runs"] if run["ok"] and run["shm"]["peak"] > 2**24))
        (tmp_path / "new.json").write_text(json.dumps(report))
        files = [str(STORED), str(tmp_path / "new.json")]
        return main(
            ["compare", *files[:: -1 if backwards else 1], *options]
        ), capsys.readouterr().out

    return compare_changed


def hangs(run):
    run["findings"] = [{"code": "hang"}]


def grows(run):
    run["shm"]["peak"] *= 2


@pytest.mark.parametrize(("change", "word"), [(hangs, "verdict"), (grows, "peak")])
def test_a_regression_fails_and_its_cure_does_not(compare, change, word):
    status, text = compare(change)
    assert status == 1 and f"REGRESSION: {word}" in text and "torch 9.9" in text
    status, text = compare(change, backwards=True)
    assert status == 0 and "1 changed, 0 regressed" in text


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_a_run_that_has_gone_is_named(compare, options):
    def renamed(run):
        run["test"] = "renamed"

    status, text = compare(renamed, *options, backwards=True)
    (gone,) = [line for line in text.splitlines() if "gone from torch 2." in line]
    assert status == 0 and ": renamed " in gone and "0 regressed, 1 gone" in text


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("kept", "words"), [(0, "holds no runs"), (1, "no run in common")])
def test_a_report_with_nothing_to_compare_is_no_pass(tmp_path, capsys, kept, words, order):
    report = data.read(STORED)
    report["runs"] = [{**run, "test": "other"} for run in report["runs"][:kept]]
    (tmp_path / "new.json").write_text(json.dumps(report))
    files = [str(STORED), str(tmp_path / "new.json")][::order]
    assert main(["compare", *files]) == 1
    assert words in capsys.readouterr().out.splitlines()[-1]
    assert main(["compare", *files, "--json"]) == 1
    (gap,) = json.loads(capsys.readouterr().out)["gaps"]
    assert words in gap


def test_markdown_keeps_names_as_text(compare):
    status, text = compare(lambda run: run.update(test=HOSTILE), "--markdown")
    assert status == 0 and "| --- |" in text and r"\</script\>\|\`" in text


@given(st.integers(0, 4000))
def test_a_cut_off_report_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(STORED.read_text()[:length])
    with pytest.raises(UsageError, match="cut off"):
        data.read(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "not a report"),
        ('{"schema": 1, "runs": [3]}', "not a report"),
        ('{"schema": 2}', "upgrade"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, text, words):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        data.read(tmp_path / "other.json")
