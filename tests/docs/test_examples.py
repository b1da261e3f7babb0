"""The commands of the tutorial and the README print what those pages show.

A `python` block with a title is a file to write. A `console` block is a command and its output,
in which a line of three dots stands for any lines.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r'^```(?:python title="(.+?)"|console)\n(.*?)^```$', re.MULTILINE | re.DOTALL)
#: Older releases of torch print their bus error, and any release may warn of too few cores.
TORCHS_OUTPUT = re.compile(r"^-+ Captured stderr call -+\n(?:(?![_=]{3}).*\n)*", re.MULTILINE)
#: What differs between machines and releases. Backends differ by some pages, hence the fractions.
VARYING = [
    (r"(the system said) .*", r"\1"),
    (r"(memory limit) +[\d.]+ .iB", r"\1"),
    (r" in [\d.]+s.*", ""),
    (r"\b(tmpfs|emulated)\b", "backend"),
    (r"(\d)\.\d+ MiB", r"\1 MiB"),
    (r"^(FAILED .{40}).*", r"\1"),
    (r" +", " "),
]


def steady_lines(text):
    lines = TORCHS_OUTPUT.sub("", text).splitlines()
    for pattern, replacement in VARYING:
        lines = [re.sub(pattern, replacement, line) for line in lines]
    return lines


def output_of(command, folder):
    program, *arguments = shlex.split(command)
    # With CI set, pytest prints whole messages in its short summary.
    skipped = ("CI", "BUILD_NUMBER", "PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER", "FORCE_COLOR")
    environment = {name: value for name, value in os.environ.items() if name not in skipped}
    environment |= {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_PLUGINS": "started_by_tests"}
    return subprocess.run(
        [sys.executable, "-m", program.replace("-", "_"), *arguments],
        cwd=folder,
        env={**environment, "COLUMNS": "100"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    ).stdout


def assert_shows(page, printed):
    parts = [
        r"(?:.*\n)*?" if line == "..." else re.escape(line) + r"\n" for line in steady_lines(page)
    ]
    steady = "".join(f"{line}\n" for line in steady_lines(printed.rstrip()))
    assert re.fullmatch("".join(parts), steady), (
        f"the page shows\n{page}\nbut it printed\n{printed}"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the pages show Linux's output")
@pytest.mark.parametrize(
    ("page", "commands"),
    [
        pytest.param("docs/tutorial.md", 3, marks=pytest.mark.slow),
        pytest.param("docs/extending.md", 3, marks=pytest.mark.slow),
        ("README.md", 1),
    ],
)
def test_the_output_is_real(tmp_path, page, commands):
    # From Python 3.14 the default has a fourth cell.
    (tmp_path / "pytest.ini").write_text("[pytest]\ndl_start = main,fork,spawn\n")
    # The README leaves its dataset to the reader.
    (tmp_path / "data.py").write_text((ROOT / "examples/test_image_batches.py").read_text())
    ran = 0
    for file, text in BLOCK.findall((ROOT / page).read_text()):
        if file:
            (tmp_path / file).write_text(text)
        else:
            command, _, shown = text.removeprefix("$ ").partition("\n")
            assert_shows(shown, output_of(command, tmp_path))
            ran += 1
    assert ran == commands


def test_another_number_is_noticed():
    with pytest.raises(AssertionError, match="the page shows"):
        assert_shows("...\nneeds 330.8 MiB\n", "F\nneeds 367.6 MiB\n")
