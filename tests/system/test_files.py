"""Outputs are written whole or not at all."""

import subprocess
import sys

import pytest

from pytest_dataloader.system.files import write_whole

WRITE = """
import pathlib, resource, sys
from pytest_dataloader.system.files import write_whole
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_whole(pathlib.Path(sys.argv[1]), sys.argv[2])
"""


@pytest.mark.parametrize("name", ["report", "link"])
def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, name):
    (tmp_path / "report").write_text("old")
    (tmp_path / "link").symlink_to("report")
    command = [sys.executable, "-B", "-c", WRITE, tmp_path / name, "new" * 100]
    assert b"File too large" in subprocess.run(command, capture_output=True, check=False).stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "report": "old",
        "link": "old",
    }


def test_a_link_and_the_permissions_stay(tmp_path):
    report, link = tmp_path / "report", tmp_path / "link"
    report.touch(0o600)
    link.symlink_to(report)
    write_whole(link, "new")
    assert link.is_symlink() and report.read_text() == "new"
    assert report.stat().st_mode & 0o777 == 0o600


def test_the_longest_name_in_a_new_folder(tmp_path):
    path = tmp_path / "new" / ("x" * 255)
    write_whole(path, "text")
    assert path.read_text() == "text"


def test_redirected_output_is_added_to(tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("before", file=log, flush=True)
        command = [sys.executable, "-B", "-c", WRITE, "/dev/stdout", "report"]
        subprocess.run(command, stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "before\nreport"
