"""Declares and parses the command line for `main`.

The settings' options are made from their declarations, so they are the same as pytest's.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.setting_help import HELP, option_name
from pytest_dataloader.model.settings import DECLARED, Settings
from pytest_dataloader.report.versions import installed

_EXAMPLES = {
    "check": ["check train.py:build_loader --shm 256M", "check data.clips:Clips --repro repro"],
    "size": [
        "size train.py:build_loader",
        "size data.clips:loader --shm 64M --ranks 8",
        "size --ranks 2 --script train.py -- --lr 0.1",
    ],
    "script": ["script --shm 64M --batches 20 train.py --lr 0.1"],
    "doctor": ["doctor"],
    "compare": ["compare torch21.json torch213.json --markdown"],
}
_EXIT_CODES = "exit codes: 0 clean, 1 findings or a regression, 2 wrong usage"
_TARGET = "package.module:function or file.py:function, which returns a dataset or loaders"


def _epilog(*commands: str) -> str:
    lines = [f"  pytest-dataloader {line}" for name in commands for line in _EXAMPLES[name]]
    return "\n".join(["examples:", *lines, "", _EXIT_CODES])


def _add_settings(command: argparse.ArgumentParser, *, reports: bool) -> None:
    group = command.add_argument_group("settings")
    for name, (form, meaning) in HELP.items():
        kind: dict[str, Any] = {"metavar": form}
        if name in ("strict", "repro_data"):
            kind = {"action": "store_const", "const": True}
        elif name == "confirm":
            kind = {"action": argparse.BooleanOptionalAction}
        group.add_argument(option_name(name), help=meaning, **kind)
    if reports:
        command.add_argument("--html", metavar="FILE", help="write an HTML report")
        command.add_argument("--repro", metavar="DIR", help="write reduced reproducers")


def parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    top = argparse.ArgumentParser(
        prog="pytest-dataloader",
        description="Find out why a PyTorch DataLoader fails, and what it needs.",
        epilog=_epilog(*_EXAMPLES),
        formatter_class=raw,
    )
    top.add_argument("--version", action="version", version=installed("pytest-dataloader"))
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=_epilog(name),
            formatter_class=raw,
            allow_abbrev=False,
        )
        command.add_argument("--json", action="store_true", help="print JSON, not text")
        return command

    check = add("check", "run a loader in every cell, with no test written")
    check.add_argument("target", help=_TARGET)
    _add_settings(check, reports=True)
    check.set_defaults(confirm=True)
    size = add("size", "measure the /dev/shm that a loader needs, and what fits in --shm")
    size.add_argument("target", help=f"{_TARGET}; or with --script, a training script")
    size.add_argument(
        "--script", action="store_true", help="size a whole script; its arguments go after --"
    )
    _add_settings(size, reports=False)
    script = add("script", "run an unchanged training script in every cell")
    _add_settings(script, reports=True)
    script.add_argument("path", help="the script; all that follows it is passed on to it")
    script.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    add("doctor", "describe this machine, ready to paste into a bug report")
    compare = add("compare", "compare JSON reports, each with the one before it")
    compare.add_argument("reports", nargs="+", type=Path, metavar="FILE", help="oldest first")
    compare.add_argument("--markdown", action="store_true", help="print a Markdown table")
    return top


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top, words = parser(), list(argv)
    if words[:1] != ["size"] or "--script" not in words:
        return top.parse_args(words)
    if "--" in words:
        cut = words.index("--")
        return top.parse_args(words[:cut], argparse.Namespace(args=words[cut + 1 :]))
    args, unknown = top.parse_known_args(words, argparse.Namespace(args=[]))
    args.args = unknown
    if unknown and unknown != words[words.index(args.target) + 1 :]:
        raise UsageError(
            f"it is unclear which arguments are for {args.target}: put its own after --, as in "
            f"size --ranks 2 --script {args.target} -- {shlex.join(unknown)}"
        )
    return args


def settings_of(args: argparse.Namespace) -> Settings:
    given = {name: value for name in DECLARED if (value := getattr(args, name)) is not None}
    return Settings().updated(given, option_name)
