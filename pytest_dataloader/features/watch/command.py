"""The `watch` command. The standard streams and the exit code are the watched command's own."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from argparse import REMAINDER, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_dataloader.commands.options import add_command, epilog, refuse_on_windows, settings_of
from pytest_dataloader.commands.output import write
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind, output_path, refuse_overlap
from pytest_dataloader.model.redaction import redact_command
from pytest_dataloader.report import data

if TYPE_CHECKING:
    from pytest_dataloader.features.watch.run import Watched

#: What a shell exits with for a command that it cannot find, and for one that it cannot run.
_NOT_FOUND, _CANNOT_RUN = 127, 126


def declare(commands: Any) -> None:
    examples = ["watch -- torchrun --nproc-per-node 8 train.py --lr 0.1"]
    purpose = "run any command as it is, and diagnose a loader's failure when it comes"
    command = add_command(commands, watch, purpose, examples, json=None)
    command.epilog = epilog(examples, "exit code: the command's own")
    add = command.add_argument
    stall = "a wait for a batch that is told as a hang (default: %(default)s)"
    add("--stall", metavar="SECONDS", default="300", help=stall)
    add("--json", metavar="FILE", help="write a JSON report when the command ends")
    add("--html", metavar="FILE", help="write an HTML report when the command ends")
    add("words", nargs=REMAINDER, metavar="-- COMMAND", help="with its own arguments")


def watch(args: Namespace) -> int:
    refuse_on_windows("watch")
    from pytest_dataloader.features.watch.run import watch as watch_command

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UsageError("watch needs a command, as in: watch -- python train.py")
    outputs = {
        "--json": output_path(args.json, "--json", Path.cwd(), Kind.JSON_REPORT),
        "--html": output_path(args.html, "--html", Path.cwd(), Kind.HTML_REPORT),
    }
    refuse_overlap(files=outputs, folders={})
    try:
        seen = watch_command(words, settings_of(args), _say)
    except OSError as error:
        _say(f"pytest-dataloader: error: cannot run {words[0]!r}: {error.strerror}")
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
    try:
        _write(seen, redact_command(words), outputs)
    except UsageError as error:
        _say(f"pytest-dataloader: error: {error}")
    return seen.code if seen.code >= 0 else _die_of(-seen.code)


def _say(text: str) -> None:
    # The terminal may be gone, while the command goes on.
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def _write(seen: Watched, name: str, outputs: dict[str, Path | None]) -> None:
    if not any(outputs.values()):
        return
    result = seen.result()
    result.nodeid = name
    document = data.document([data.run_of(result, name)])
    if path := outputs["--json"]:
        write("--json", path, Kind.JSON_REPORT, data.dumps(document))
    if path := outputs["--html"]:
        from pytest_dataloader.report import html

        write("--html", path, Kind.HTML_REPORT, html.page(document))


def _die_of(number: int) -> int:
    """Process 1 of a container cannot, and returns what a shell would."""
    # Windows has no such module, and declares this command too.
    import resource

    # The command has left its own core, if any.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
