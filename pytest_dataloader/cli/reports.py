"""The `doctor` and `compare` commands, which run no loader."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytest_dataloader.commands import options
from pytest_dataloader.commands.output import report
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind
from pytest_dataloader.report import data


def declare(commands: Any) -> None:
    purpose = "describe this machine, ready to paste into a bug report"
    options.add_command(commands, doctor, purpose, ["doctor"], Kind.MACHINE_JSON)

    purpose = "compare JSON reports, each with the one before it"
    examples = ["compare torch21.json torch213.json --markdown"]
    command = options.add_command(commands, compare, purpose, examples, Kind.COMPARISON_JSON)
    command.add_argument("reports", nargs="+", type=Path, metavar="FILE", help="oldest first")
    command.add_argument("--markdown", action="store_true", help="print a Markdown table")


def doctor(args: Namespace) -> int:
    from pytest_dataloader.report import machine

    facts = machine.facts()
    report(args, facts, machine.describe(facts))
    return 0


def compare(args: Namespace) -> int:
    from pytest_dataloader.report.compare import compare as side_by_side

    if len(args.reports) < 2:
        raise UsageError("compare needs two or more reports: compare old.json new.json")
    compared = side_by_side([(str(path), data.read(path)) for path in args.reports])
    report(args, asdict(compared), compared.markdown() if args.markdown else compared.text())
    return not compared.passed
