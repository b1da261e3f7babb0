"""Typed output settings: any text is read or refused in one line."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader import UsageError
from pytest_dataloader.cli import main
from pytest_dataloader.features.scan import outputs
from pytest_dataloader.features.scan.run import merge
from pytest_dataloader.model.output_paths import Kind, output_path, refuse_overlap
from pytest_dataloader.plugin.options import meaning_of
from pytest_dataloader.report import data, html
from pytest_dataloader.system.files import write_whole

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
AWKWARD = st.text("ab.,#; []'\"\n\0é-")


@given(AWKWARD, st.booleans())
def test_an_accepted_path_can_be_written(tmp_path_factory, text, from_ini):
    base = tmp_path_factory.mktemp("out")
    try:
        value = meaning_of(text, "key", is_path=True) if from_ini else text
        path = output_path(value, "key", base, Kind.JSON_REPORT)
    except UsageError as error:
        assert str(error).startswith("key: ") and "\n" not in str(error)
    else:
        write_whole(path, "report")
        assert path.read_text() == "report"


@given(st.text("ab.,#; []'"), st.sampled_from(["", ' # it\'s "here"', "\t; here"]))
def test_quotes_keep_a_name_whole(name, comment):
    assert meaning_of(f'"{name}"{comment}', "key", is_path=True) == name


@pytest.mark.parametrize(
    ("link", "name", "words"),
    [("link", "link", "link"), ("absent", "link/r.json", "is a broken link")],
)
def test_a_link_that_leads_nowhere_is_refused(tmp_path, link, name, words):
    (tmp_path / "link").symlink_to(link)
    with pytest.raises(UsageError, match=f"cannot write to .*, since .*{words}"):
        output_path(name, "key", tmp_path, Kind.JSON_REPORT)


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
def test_a_file_in_a_closed_folder_is_refused(tmp_path):
    (tmp_path / "r.json").touch()
    tmp_path.chmod(0o500)
    with pytest.raises(UsageError, match="no permission"):
        output_path("r.json", "key", tmp_path, Kind.JSON_REPORT)


FILE_KINDS = [kind for kind in Kind if kind not in (Kind.FOLDER, Kind.JOURNAL)]


def kinds_that_may_replace(path):
    accepted = set()
    for kind in FILE_KINDS:
        try:
            output_path(path, "key", path.parent, kind)
        except UsageError as error:
            assert "Name another file" in str(error)
        else:
            accepted.add(kind)
    return accepted


def test_an_output_replaces_only_its_own_kind(tmp_path):
    scan = merge([STORED / "journal-1.jsonl"], ())
    (script,) = (ROOT / "examples" / "reproducer").glob("*.py")
    earlier = {
        Kind.JSON_REPORT: (STORED / "schema-1.json").read_text(),
        Kind.HTML_REPORT: html.page(data.read(STORED / "schema-1.json")),
        Kind.SCAN_JSON: (STORED / "scan-schema-1.json").read_text(),
        Kind.PROFILE_JSON: (STORED / "profile-schema-1.json").read_text(),
        Kind.SCAN_PAGE: outputs.page(scan),
        Kind.SCAN_TABLE: outputs.table(scan),
        Kind.BAD_INDICES: "3\ntrain\t('c', 3)\n'a b'\n" * 9000,
        Kind.BAD_FILES: "./-a/b <i>\ngone since.jpg\nc\n" * 9000,
        Kind.REPRODUCER: script.read_text(),
        Kind.BUG_REPORT: script.with_suffix(".md").read_text(),
    }
    for kind, text in earlier.items():
        write_whole(tmp_path / "out", text)
        # A sizing that meets a fault writes a report of that.
        also = {Kind.SIZING_JSON} if kind is Kind.JSON_REPORT else set()
        assert kinds_that_may_replace(tmp_path / "out") == {kind, *also}


@pytest.mark.parametrize(
    "content",
    [
        b"#!/bin/sh\n./train\n",
        b"x,y\n1,2\n",
        b"1,2\n3,4\n",
        b"notes of my own",
        b'{"schema": 1, "runs": []}',
        b"<!doctype html><title>DataLoader report</title>",
        b"\x89PNG\r\n\x1a\n\0",
        (STORED / "journal-1.jsonl").read_bytes(),
    ],
    ids=lambda content: ascii(content[:12]),
)
def test_no_output_replaces_another_file_even_through_a_link(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    (tmp_path / "link").symlink_to("file")
    assert not kinds_that_may_replace(tmp_path / "file") | kinds_that_may_replace(tmp_path / "link")


def test_an_empty_file_and_a_pipe_take_any_output(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for name in ("empty", "pipe"):
        assert kinds_that_may_replace(tmp_path / name) == set(FILE_KINDS)
    refuse_overlap({"one": tmp_path / "pipe", "other": tmp_path / "pipe"}, {})
    os.link(tmp_path / "empty", tmp_path / "twin")
    with pytest.raises(UsageError, match="both name"):
        refuse_overlap({"one": tmp_path / "empty", "other": tmp_path / "twin"}, {})


@pytest.mark.parametrize(
    "words",
    [
        "check absent:build --html {}",
        "script --html {} absent.py",
        "profile absent:build --html {}",
        "watch --json {} touch ran",
        "watch --html {} touch ran",
        "scan absent:build --csv {}",
        "scan absent:build --bad-files {}",
        "merge --bad-indices {} absent.jsonl",
        "merge --html {} absent.jsonl",
    ],
)
def test_every_command_refuses_before_it_works(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    journal = Path(shutil.copy(STORED / "journal-1.jsonl", tmp_path))
    assert main(words.format(journal.name).split()) == 2
    assert "it is a scan's journal, and not" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [journal]
    assert journal.read_bytes() == (STORED / journal.name).read_bytes()
