"""Changes this process's environment for a while, so that only certain children see the change."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextlib.contextmanager
def changed(name: str, value: str | None) -> Iterator[None]:
    """None removes the variable."""
    before = os.environ.get(name)
    _set(name, value)
    try:
        yield
    finally:
        # Two threads may be here at once, and the later one then found the change made.
        if before != value:
            _set(name, before)
