"""The `pytest-dataloader` command, which its script and `python -m pytest_dataloader` call.

Each command declares itself in its own module, and imports the runner only when it runs, so that
`compare` and `--help` do not wait for torch. Wrong usage ends in one line and exit code 2.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_dataloader import __version__, hookspecs
from pytest_dataloader.cli import cells, reports
from pytest_dataloader.commands import options, target
from pytest_dataloader.commands.interrupts import Interrupts
from pytest_dataloader.features.profile import command as profile
from pytest_dataloader.features.scan import command as scan
from pytest_dataloader.features.sizing import command as sizing
from pytest_dataloader.features.watch import command as watch
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import output_path
from pytest_dataloader.model.redaction import redact, remember

#: Stands for a bare --json while argparse reads, which would take the next word for its file.
_BARE_JSON = "--json=\0"


def main(argv: Sequence[str] | None = None) -> int:
    # Python's last collections would walk all of torch, and make each command end later.
    atexit.register(gc.freeze)
    words = list(sys.argv[1:] if argv is None else argv)
    remember(words)
    plugins, interrupts = list(hookspecs.added), Interrupts()
    try:
        args = _parse(words)
        for plugin in args.plugin:
            target.load_plugin(plugin)
        # A watched command gets the signals itself.
        with contextlib.nullcontext() if args.command == "watch" else interrupts.raised():
            return int(args.run(args))
    except UsageError as error:
        print(f"pytest-dataloader: error: {redact(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return interrupts.exit_code
    finally:
        hookspecs.added[:] = plugins


def _parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="pytest-dataloader",
        description="Find out why a PyTorch DataLoader fails, and what it needs.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (cells, sizing, watch, scan, profile, reports):
        module.declare(commands)
    examples = (each.get_default("examples") for each in commands.choices.values())
    top.epilog = options.epilog([line for lines in examples for line in lines])
    return top


def _parse(words: list[str]) -> argparse.Namespace:
    """Leaves in `json` whether to print JSON, and in `json_file` where to write it."""
    if words[:1] == ["watch"]:
        # Its standard output is the watched command's, so its --json always takes a file.
        return _parser().parse_args(words)
    marked = [_BARE_JSON if word == "--json" else word for word in words]
    if words[:1] == ["size"] and "--script" in words:
        args = sizing.parse_with_script(_parser(), marked)
    else:
        args = _parser().parse_args(marked)
    args.args = ["--json" if word == _BARE_JSON else word for word in vars(args).get("args", [])]
    typed, args.json = args.json, f"--json={args.json}" == _BARE_JSON
    args.json_file = None if args.json else output_path(typed, "--json", Path.cwd(), args.json_kind)
    return args
