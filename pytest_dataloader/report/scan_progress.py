"""Shows how far a scan has come: a bar on a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

#: Lines come ever more seldom, so that a scan of hours does not flood a log.
_FIRST_LINE_SECONDS, _LONGEST_PAUSE = 2.0, 60.0
_LINE = "{desc}{n_fmt}/{total_fmt} samples [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own thread would be running when the next process is forked.
    monitor_interval = 0


class ScanProgress:
    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Any = None
        #: When reading began, and how many samples a journal already had then.
        self._began: float | None = None
        self._initial = 0
        self._pause, self._line_at = _FIRST_LINE_SECONDS, _FIRST_LINE_SECONDS

    def __call__(self, read: int, wanted: int | None, failed: int) -> None:
        if self._began is None:
            self._began, self._initial = time.monotonic(), read
            if sys.stderr.isatty():
                self._bar = _Bar(
                    desc=self._label,
                    total=wanted,
                    initial=read,
                    unit=" samples",
                    leave=False,
                    miniters=0,
                )
        note = f"{failed:,} failed"
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(read - self._bar.n)
        elif (elapsed := time.monotonic() - self._began) > self._line_at:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._line_at = elapsed + self._pause
            line = tqdm.format_meter(
                read,
                wanted or 0,
                elapsed,
                prefix=f"{self._label}: ",
                unit=" samples",
                bar_format=_LINE,
                postfix=note,
                initial=self._initial,
            )
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
