"""Changes this process's environment for a while, so that only certain children see the change."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def changed(name: str, value: str) -> Iterator[None]:
    """Leaves alone a variable that is not set.

    Adding or removing one may move the environment under a native thread that is reading it.
    """
    before = os.environ.get(name, value)
    # Two threads may be here at once, and the later one then finds the change made.
    if before == value:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ[name] = before
