"""Declares a command, and the options that several commands have.

The settings' options are made from their declarations, so they are the same as pytest's.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind
from pytest_dataloader.model.setting_help import HELP, option_name
from pytest_dataloader.model.settings import DECLARED, Settings

EXIT_CODES = "exit codes: 0 clean, 1 findings or a regression, 2 wrong usage"
TARGET = "package.module:function or file.py:function, which returns a dataset or loaders"


def epilog(examples: list[str], exit_codes: str = EXIT_CODES) -> str:
    lines = [f"  pytest-dataloader {line}" for line in examples]
    return "\n".join(["examples:", *lines, "", exit_codes])


def add_command(
    commands: Any,
    run: Callable[[argparse.Namespace], int],
    purpose: str,
    examples: list[str],
    json: Kind | None,
) -> argparse.ArgumentParser:
    """The command has the name of `run`. `json` is the kind of file that its --json writes."""
    command: argparse.ArgumentParser = commands.add_parser(
        run.__name__,
        help=purpose,
        description=purpose,
        epilog=epilog(examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.set_defaults(run=run, examples=examples, json_kind=json)
    if json:
        meaning = "print JSON, not text; --json=FILE writes it to a file beside the text"
        command.add_argument("--json", nargs="?", metavar="=FILE", help=meaning)
    command.add_argument(
        "-p",
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or a file that has hooks, such as conftest.py",
    )
    return command


def add_settings(command: argparse.ArgumentParser, *, reports: bool) -> None:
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
        command.add_argument(
            "--jobs", metavar="N", type=int, default=1, help="cells to run at once (default: 1)"
        )


def add_target(command: argparse.ArgumentParser, meaning: str, *, hooks: bool) -> None:
    command.add_argument("target", help=meaning)
    command.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument for the target; give it once for each",
    )
    if hooks:
        for option, does in (("--sample-id", "names a sample"), ("--each-sample", "checks each")):
            command.add_argument(option, metavar="FILE:FUNCTION", help=f"a function that {does}")


def add_launch_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("-m", "--module", action="store_true", help="the script is a module, as for python -m")
    add("--nproc-per-node", "--nproc_per_node", metavar="N", help="have torchrun start N ranks")


def settings_of(args: argparse.Namespace) -> Settings:
    given = {name: value for name in DECLARED if (value := vars(args).get(name)) is not None}
    return Settings().updated(given, option_name)


def refuse_on_windows(command: str) -> None:
    if sys.platform == "win32":
        raise UsageError(f"{command} does not work on Windows; run it under WSL")
