"""Where the commands' output goes."""

from __future__ import annotations

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind, is_stream, require_replaceable
from pytest_dataloader.report import data
from pytest_dataloader.report.progress import ERASE_LINE, is_drawn_on
from pytest_dataloader.system.files import write_whole

STDERR = 2


@contextlib.contextmanager
def users_output_to_stderr() -> Iterator[None]:
    """Standard output is for the report alone, which may be JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(STDERR, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def say(line: str) -> None:
    """Tells of a result as soon as it is known, in place of any status line."""
    print(ERASE_LINE if is_drawn_on(STDERR) else "", line, sep="", file=sys.stderr, flush=True)


def write(option: str, path: Path, kind: Kind, text: str) -> None:
    # The output may go to the standard output too, and must follow what was printed.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    try:
        require_replaceable(path, kind)
        write_whole(path, text)
    except OSError as error:
        raise UsageError(f"{option}: could not write {path}: {error.strerror}") from None


def is_rewritable(path: Path | None) -> TypeGuard[Path]:
    """Whether an output can hold what is known so far. A stream would get it again and again."""
    return path is not None and not is_stream(path)


def report(args: Namespace, document: data.Json, text: str) -> None:
    """Prints one of the two, and writes the JSON to its file if there is one."""
    print(data.dumps(document).rstrip() if args.json else text)
    if args.json_file:
        write("--json", args.json_file, args.json_kind, data.dumps(document))
