"""The `pytest-dataloader` command, which its script and `python -m pytest_dataloader` call.

Wrong usage ends in one line and exit code 2, never in a traceback.
"""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Sequence

from pytest_dataloader.cli import arguments, commands
from pytest_dataloader.model.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    # Python's last collections would walk all of torch, and make each command end later.
    atexit.register(gc.freeze)
    try:
        args = arguments.parse(sys.argv[1:] if argv is None else argv)
        return int(getattr(commands, args.command)(args))
    except UsageError as error:
        print(f"pytest-dataloader: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
