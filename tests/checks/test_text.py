"""Which of a stack's frames a finding shows."""

from pathlib import Path

import pytest

import pytest_dataloader
from pytest_dataloader.checks import text
from pytest_dataloader.model.places import Frame

PACKAGE = Path(pytest_dataloader.__file__).parent
OUTER, INNER = Frame("/project/train.py", 1, "main"), Frame("/project/data.py", 2, "read")


def shown_around(path):
    return text.own_frames([OUTER, Frame(str(PACKAGE / path), 1, "hook"), INNER])


@pytest.mark.parametrize("path", text._IN_BETWEEN)
def test_a_hook_exists_and_keeps_the_frames_that_called_it(path):
    assert (PACKAGE / path).is_file()
    assert shown_around(path) == [OUTER, INNER]


def test_another_file_with_a_hooks_name_is_not_taken_for_it():
    assert shown_around("repro/script.py") == [INNER]
