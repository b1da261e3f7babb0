"""Tells what pytest set up in its process from what the test's own code did.

The plugin takes these notes before each test, and a trainer reads them. Every pytest run imports
this module, so it imports nothing slow.
"""

from __future__ import annotations

import warnings
from typing import Any

#: The warning filters that were in force before the test's fixtures ran.
pytest_filters: list[Any] = []
_watching = False


def note_warning_filters() -> None:
    pytest_filters[:] = warnings.filters


def watch_start_method() -> None:
    """Makes a call of `set_start_method` distinguishable from the mere use of the default.

    Both leave a context in the same attribute. So the contexts that are there now are exchanged
    for twins that behave alike, and multiprocessing's own can then only come from such a call.
    """
    global _watching
    import multiprocessing.context

    holder: Any = multiprocessing.context._default_context
    holder._default_context = type(holder._default_context)()
    if holder._actual_context is not None:
        holder._actual_context = type(holder._actual_context)()
    _watching = True


def stop_watching() -> None:
    global _watching
    _watching = False
    pytest_filters.clear()


def chosen_start() -> str | None:
    """The start method that the test in progress chose."""
    import multiprocessing

    name = multiprocessing.get_start_method(allow_none=True)
    if _watching and name in multiprocessing.get_all_start_methods():
        if multiprocessing.get_context() is multiprocessing.get_context(name):
            return name
    return None
