"""Shows how far a scan has come: a bar on a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import sys
from typing import Any

from pytest_dataloader.report.progress import Bar, Lines

#: Lines come ever more seldom, so that a scan of hours does not flood a log.
_FIRST_LINE_SECONDS, _LONGEST_PAUSE = 2.0, 60.0
_LINE = "{desc}: {n_fmt}/{total_fmt} samples [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class ScanProgress:
    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Any = None

    def __call__(self, read: int, wanted: int | None, failed: int) -> None:
        if self._bar is None:
            self._bar = self._new_bar(read, wanted)
        self._bar.set_postfix_str(f"{failed:,} failed", refresh=False)
        if self._bar.update(read - self._bar.n) and not sys.stderr.isatty():
            self._bar.mininterval = min(2 * self._bar.mininterval, _LONGEST_PAUSE)

    def _new_bar(self, read: int, wanted: int | None) -> Bar:
        options: dict[str, Any] = {"unit": " samples", "leave": False, "miniters": 0}
        if not sys.stderr.isatty():
            options["file"] = Lines(lambda line: print(line, file=sys.stderr, flush=True))
            options["delay"] = options["mininterval"] = _FIRST_LINE_SECONDS
            options["bar_format"] = _LINE
        return Bar(desc=self._label, total=wanted, initial=read, **options)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
