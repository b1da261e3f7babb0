"""Tells the user of a fault as soon as it is known, since its reproducer may take minutes."""

from __future__ import annotations

import time
from collections.abc import Callable

from pytest_dataloader.model.result import Finding
from pytest_dataloader.report.progress import LOG_SECONDS


class Announcer:
    def __init__(self, say: Callable[[str], None], show: Callable[[str], None] | None) -> None:
        """`say` prints a line that stays. `show` redraws the status line, if there is one."""
        self._say, self._show = say, show
        self._began = time.monotonic()
        self._due = self._began + LOG_SECONDS

    def verdict(self, found: Finding) -> None:
        headline, _, _ = found.text.partition("\n")
        self._say(f"{headline}; writing a reproducer")

    def progress(self, state: str) -> None:
        if self._show:
            self._show(state)
        elif (now := time.monotonic()) > self._due:
            self._due = now + LOG_SECONDS
            self._say(f"{state}, {now - self._began:.0f} s")
