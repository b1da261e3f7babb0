"""Says which files a script reads, in its header and its notes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pytest_dataloader.repro.data.needs import Needs

#: A sentence names this many files, and counts the rest.
_LISTED_FILES = 5
_NO_FILES = "Reads no data file."


def of_needs(needs: Needs) -> str:
    if not needs.contents:
        return _NO_FILES
    return (
        f"Reads {listed(list(needs.contents))} from the folder that --data names, which by default "
        f"is {needs.folder_name} beside this script."
    )


def of_reads_in_place(files: Sequence[str]) -> str:
    reads = f"Reads {listed(from_here(files))} in place." if files else _NO_FILES
    return f"{reads} Run it from the project's folder."


def from_here(paths: Sequence[str]) -> list[str]:
    return [path.removeprefix(os.getcwd() + os.sep) for path in paths]


def listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:_LISTED_FILES])
    if len(names) > _LISTED_FILES:
        text += f", and {len(names) - _LISTED_FILES:,} more"
    return text
