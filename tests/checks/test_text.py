"""Which of a stack's frames a finding shows."""

import re
from pathlib import Path

import pytest

import pytest_dataloader
from pytest_dataloader.checks import text
from pytest_dataloader.model.places import ErrorInfo, Frame

PACKAGE = Path(pytest_dataloader.__file__).parent
OUTER, INNER = Frame("/project/train.py", 1, "main"), Frame("/project/data.py", 2, "read")


def shown_around(path):
    return text.own_frames([OUTER, Frame(str(PACKAGE / path), 1, "hook"), INNER])


@pytest.mark.parametrize("path", text._IN_BETWEEN)
def test_a_hook_exists_and_keeps_the_frames_that_called_it(path):
    assert (PACKAGE / path).is_file()
    assert shown_around(path) == [OUTER, INNER]


def test_another_file_with_a_hooks_name_is_not_taken_for_it():
    assert shown_around("features/repro/script.py") == [INNER]


def in_library(*functions):
    return [Frame("/env/site-packages/codec/core.py", 1, function) for function in functions]


def test_the_users_frames_come_first_and_a_librarys_are_folded():
    frames = [*in_library("map", "apply"), INNER, *in_library("load", "parse", "scan", "decode")]
    assert text.stack(frames) == [
        "/project/data.py:2 in read",
        "codec/core.py:1 in load",
        "codec/core.py:1 in decode (2 more folded)",
    ]


def test_a_long_chain_keeps_its_two_ends_whole():
    error = None
    for number in range(9):
        frames = (OUTER, Frame("/project/data.py", number, f"level_{number}"))
        error = ErrorInfo("OSError", f"step {number}\nand its details", frames, cause=error)
    shown = text.traceback(error)
    assert re.findall(r"in level_(\d)", shown) == ["0", "8"] and shown.count("details") == 2
    assert "4 more errors" in shown and "OSError: step 7, at /project/data.py:7" in shown


def test_a_traceback_in_a_message_keeps_only_the_users_frames():
    quoted = [
        f'  File "{each.file}", line 1, in f\n    call()\n' for each in (*in_library("f"), INNER)
    ]
    shown = text.traceback(ErrorInfo("RemoteError", f"Traceback:\n{''.join(quoted)}KeyError: 3"))
    assert "data.py" in shown and "KeyError: 3" in shown and "codec" not in shown
