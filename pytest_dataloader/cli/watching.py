"""The `watch` command. The standard streams and the exit code are the watched command's own."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import shlex
import signal
import sys
from argparse import Namespace
from pathlib import Path

from pytest_dataloader.cli.arguments import settings_of
from pytest_dataloader.cli.output import write
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import output_path, refuse_overlap
from pytest_dataloader.report import data
from pytest_dataloader.watching.run import Watched
from pytest_dataloader.watching.run import watch as watch_command

#: What a shell exits with for a command that it cannot find, and for one that it cannot run.
_NOT_FOUND, _CANNOT_RUN = 127, 126


def watch(args: Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UsageError("watch needs a command, as in: watch -- python train.py")
    outputs = {
        option: output_path(typed, option, Path.cwd())
        for option, typed in (("--json", args.json), ("--html", args.html))
    }
    refuse_overlap(files=outputs, folders={})
    try:
        seen = watch_command(words, settings_of(args), _say)
    except OSError as error:
        _say(f"pytest-dataloader: error: cannot run {words[0]!r}: {error.strerror}")
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
    try:
        _write(seen, shlex.join(words), outputs)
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
        write("--json", path, data.dumps(document))
    if path := outputs["--html"]:
        from pytest_dataloader.report import html

        write("--html", path, html.page(document))


def _die_of(number: int) -> int:
    """Process 1 of a container cannot, and returns what a shell would."""
    # The command has left its own core, if any.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
