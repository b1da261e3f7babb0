"""Nothing that is stored holds a credential, or a raw control character."""

import csv
import io
import json
import sys
from xml.etree import ElementTree

import pytest

from pytest_dataloader.features.scan import outputs
from pytest_dataloader.features.scan.result import BadSample, Scan
from pytest_dataloader.report import data

SOURCE = """
    import os

    class Remote:
        def __init__(self, password=""):
            self.given = password
            os.environ["LOADED_SECRET"] = "Zq" + "7loaded"

        def __len__(self):
            return 4

        def __getitem__(self, index):
            known = [self.given, os.environ["LOADED_SECRET"], os.environ["STORE_TOKEN"]]
            raise OSError(f"\\x1b[2J\\0 https://ann:Zq7url@example.org/a refused {known}")
"""


def test_a_scans_reports(monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", "Zq7variable")
    bad = BadSample(("s3://ann:Zq7url@bucket/a", 1), "dataset-error", "Zq7variable \x1b[2J\0\r")
    scan = Scan(1, 1, True, [bad], [], [], ["Zq7variable \x07"], "")
    table, page = outputs.table(scan), outputs.page(scan)
    for text in (table, page, outputs.indices(scan), data.dumps(outputs.document(scan))):
        assert "Zq" not in text and "REDACTED" in text
    assert not set(table + page) & set("\0\x07\x1b")
    assert list(csv.reader(io.StringIO(table)))[1][2] == r"REDACTED \x1b[2J\x00\r"


@pytest.mark.slow
def test_pytests_reports(project):
    project.write(SOURCE, "remote.py")
    project.write("import sys, remote\nremote.Remote(sys.argv[2])[0]", "train.py")
    project.tests(
        """
        from remote import Remote

        @pytest.fixture(autouse=True)
        def token(monkeypatch):
            monkeypatch.setenv("STORE_TOKEN", "Zq7variable")

        def test_source(dl):
            dl.check(lambda: Remote())

        def test_script(dl):
            dl.script("train.py", "--password", "Zq7argument")

        def test_usage(dl):
            dl.check("https://ann:Zq7url@example.org", sample_id=os.environ["STORE_TOKEN"])

        import os
        """
    )
    result = project.pytest("--dl-start=fork", "--dl-html=page.html", "--junitxml=junit.xml")
    result.assert_outcomes(failed=3)
    for name in ("runs.json", "page.html", "junit.xml"):
        text = (project.path / name).read_text()
        assert "Zq" not in text and "REDACTED" in text and not set(text) & set("\0\x1b"), name
    assert len(ElementTree.parse(project.path / "junit.xml").findall(".//failure")) == 3


@pytest.mark.slow
def test_the_commands_reports(project, monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", "Zq7variable")
    project.write(SOURCE, "remote.py")
    command = (sys.executable, "-m", "pytest_dataloader")
    options = ("--arg", "password=Zq7argument", "--start=main", "--no-confirm", "--json")
    printed = project.pytester.run(*command, "check", "remote.py:Remote", *options).stdout.str()
    assert "Zq" not in printed and json.loads(printed)["runs"][0]["findings"]
    watched = (sys.executable, "-c", "pass", "--db-pass", "Zq7argument")
    project.pytester.run(*command, "watch", "--json", "runs.json", "--", *watched)
    assert project.runs[0]["nodeid"].endswith("-c pass --db-pass REDACTED")
