"""Keeps a cell's diagnosis within pytest-timeout's limit, and other work outside it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pytest

#: pytest-timeout's settings for the test, and our deadline within them.
_TIMER = pytest.StashKey[tuple[Any, float]]()


def note_timeout(item: pytest.Item, timeout: Any) -> None:
    seconds = timeout.timeout
    # Leaves time to collect the stacks and to report.
    margin = min(max(1.0, seconds / 5), 5.0, seconds / 2)
    item.stash[_TIMER] = timeout, time.monotonic() + seconds - margin


def deadline_of(item: pytest.Item) -> float | None:
    """The `time.monotonic()` by which a hang must be diagnosed."""
    return item.stash[_TIMER][1] if _TIMER in item.stash else None


@contextlib.contextmanager
def outside_timeout(item: pytest.Item) -> Iterator[None]:
    """For work that the test did not ask for. Its timeout then starts again."""
    timer = item.stash.get(_TIMER, None)
    if timer:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        del item.stash[_TIMER]
    try:
        yield
    finally:
        if timer:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=timer[0])
