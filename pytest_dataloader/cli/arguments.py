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
    "script": [
        "script --shm 64M --batches 20 train.py --lr 0.1",
        "script --nproc-per-node 2 -m package.train",
    ],
    "watch": ["watch -- torchrun --nproc-per-node 8 train.py --lr 0.1"],
    "scan": [
        "scan data.py:Photos --arg root=/data/train --bad-files bad.txt",
        "scan train.py:build_loader --journal scan.jsonl",
    ],
    "profile": ["profile train.py:build_loader --step-ms 120 --shm 2G --html profile.html"],
    "merge": ["merge scan.*-of-8.jsonl --csv bad.csv"],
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
        command.add_argument(
            "--jobs", metavar="N", type=int, default=1, help="cells to run at once (default: 1)"
        )


def _add_target(command: argparse.ArgumentParser, meaning: str, *, hooks: bool) -> None:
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


def _add_launch_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("-m", "--module", action="store_true", help="the script is a module, as for python -m")
    add("--nproc-per-node", "--nproc_per_node", metavar="N", help="have torchrun start N ranks")


def _add_scan_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--workers", metavar="N", help="readers (default: the cores that this container has)")
    add("--start", metavar="METHOD", help="how readers start (default: the code's own, or fork)")
    add("--stall", metavar="SECONDS", help="time for one sample that makes a hang (default: 30)")
    add("--seed", metavar="N", help="seeds the source and the readers (default: 0)")
    add("--limit", metavar="N", type=int, help="read only the first N samples of each dataset")
    add("--journal", metavar="FILE", help="note the progress here, and resume from it")
    add("--shard", metavar="I/N", help="read part I of N, from 0 (default: torchrun's or SLURM's)")


def _add_scan_outputs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--ignore", metavar="CODES", help="finding codes that do not make a sample bad")
    add("--html", metavar="FILE", help="write an HTML report")
    add("--csv", metavar="FILE", help="write a row for each bad sample")
    add("--bad-indices", metavar="FILE", help="write each bad index on a line")
    add("--bad-files", metavar="FILE", help="write each file that only bad samples open on a line")


def _add_profile_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--step-ms", metavar="MS", default="0", help="the time of a training step (default: 0)")
    add("--seconds", metavar="SECONDS", default="1.5", help="time for each setting (default: 1.5)")
    add("--workers", metavar="N[,N]", help="worker counts to time (default: a search)")
    add("--prefetch", metavar="N[,N]", help="prefetch factors to time (default: a search)")
    add("--start", metavar="METHOD", help="how workers start (default: the code's own, or fork)")
    for name in ("shm", "memory", "held", "stall", "seed", "ignore"):
        form, meaning = HELP[name]
        add(option_name(name), metavar=form, help=meaning)
    add("--html", metavar="FILE", help="write an HTML report")


def _add_watch(commands: Any) -> None:
    purpose = "run any command as it is, and diagnose a loader's failure when it comes"
    watch = commands.add_parser(
        "watch",
        help=purpose,
        description=purpose,
        epilog=_epilog("watch").replace(_EXIT_CODES, "exit code: the command's own"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = watch.add_argument
    stall = "a wait for a batch that is told as a hang (default: %(default)s)"
    add("--stall", metavar="SECONDS", default="300", help=stall)
    add("--json", metavar="FILE", help="write a JSON report when the command ends")
    add("--html", metavar="FILE", help="write an HTML report when the command ends")
    add("words", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="with its own arguments")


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
    _add_target(check, _TARGET, hooks=True)
    _add_settings(check, reports=True)
    check.set_defaults(confirm=True)
    size = add("size", "measure the /dev/shm that a loader needs, and what fits in --shm")
    _add_target(size, f"{_TARGET}; or with --script, a training script", hooks=False)
    size.add_argument(
        "--script", action="store_true", help="size a whole script; its arguments go after --"
    )
    _add_launch_options(size)
    _add_settings(size, reports=False)
    script = add("script", "run an unchanged training script in every cell")
    _add_launch_options(script)
    _add_settings(script, reports=True)
    script.add_argument("path", help="the script; all that follows it is passed on to it")
    script.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    _add_watch(commands)
    scan = add("scan", "read every sample once, and list all the bad ones")
    _add_target(scan, _TARGET, hooks=True)
    _add_scan_options(scan)
    _add_scan_outputs(scan)
    merge = add("merge", "give the result of a scan from the journals of its shards")
    merge.add_argument("journals", nargs="+", type=Path, metavar="JOURNAL")
    _add_scan_outputs(merge)
    profile = add("profile", "learn where loading time goes, and how many workers are worth having")
    _add_target(profile, _TARGET, hooks=False)
    _add_profile_options(profile)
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
    given = {name: value for name in DECLARED if (value := vars(args).get(name)) is not None}
    return Settings().updated(given, option_name)
