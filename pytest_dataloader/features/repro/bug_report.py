"""The Markdown file beside a script, to paste into an issue. For `make.py`, in the controller.

Its last line is a hidden record, from which the fault's other cells learn of the script. They may
run in other xdist workers, so this file is all that they share.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass, field

from pytest_dataloader.features.repro import privacy
from pytest_dataloader.features.repro.privacy import Withheld
from pytest_dataloader.model.redaction import printable
from pytest_dataloader.model.result import Finding
from pytest_dataloader.report import machine

_RECORD = re.compile(r"<!-- pytest-dataloader (\{.*\}) -->\n\Z")


@dataclass(frozen=True)
class Made:
    """What was made for a fault. The kind is `none` if no script could be written."""

    kind: str
    verified: bool
    note: str | None
    signs: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    workers: int = 0
    start: str = "fork"
    #: Whether the folder beside the script holds all the data that it needs.
    is_data_copied: bool = False


def render(found: Finding, made: Made, name: str, files: list[str], withheld: Withheld) -> str:
    """`files` are those that the script looks for in its data folder."""
    parts = [f"# DataLoader fault: {found.code}", _fenced(found.text)]
    parts += ["## How to reproduce", *_steps(made, name)]
    if files:
        where = f"`{name}_data` beside it, or from the folder that `--data` names"
        parts += [f"It reads these files from {where}:", _fenced(printable("\n".join(files)))]
    if made.note:
        parts.append(_fenced(made.note))
    parts += ["## Environment", _fenced(machine.describe(machine.facts()))]
    report = privacy.clean_text("\n\n".join(parts), withheld)
    # A `-->` in the record would end the comment.
    record = json.dumps(asdict(made)).replace(">", r"\u003e")
    return f"{report}\n\n<!-- pytest-dataloader {record} -->\n"


def record_in(report: str) -> Made | None:
    match = _RECORD.search(report)
    return Made(**json.loads(match[1])) if match else None


def _steps(made: Made, name: str) -> list[str]:
    if made.kind == "none":
        return ["There is no script."]
    if not made.verified:
        state = "It is **not verified**."
    elif made.kind == "project":
        state = "It was run from the project's folder, and showed the fault."
    else:
        state = "It was run apart from the project and its data, and showed the fault."
    command = f"python {name}.py"
    if made.folders:
        command = f"PYTHONPATH={os.pathsep.join(made.folders)} {command}"
    return [f"The script is of the `{made.kind}` kind. {state}", _fenced(command)]


def _fenced(content: str) -> str:
    """The fence is longer than any run of backticks in the content."""
    fence = "```"
    while fence in content:
        fence += "`"
    return f"{fence}\n{content}\n{fence}"
