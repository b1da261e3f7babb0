"""Tells what pytest set up in its process from what the test's own code did.

The plugin takes these notes before each test, and the launchers pass them to the trainer. Every
pytest run imports this module, so it imports nothing slow until a test needs it.
"""

from __future__ import annotations

import warnings
from typing import Any

#: The warning filters that were in force before the test's fixtures ran.
pytest_filters: list[Any] = []
_watching = False
#: The default method, if it had been settled before some test. An import may have chosen it.
_settled_before: str | None = None


def note_warning_filters() -> None:
    pytest_filters[:] = warnings.filters


def watch_start_method() -> None:
    global _watching, _settled_before
    from pytest_dataloader.compat import start_methods

    # Any earlier use of multiprocessing would make the test's `set_start_method` raise.
    _settled_before = start_methods.unsettle_default() or _settled_before
    start_methods.watch_for_a_choice()
    _watching = True


def stop_watching() -> None:
    global _watching
    _watching = False
    pytest_filters.clear()


def settled_start() -> str | None:
    """The start method that this process has settled on, by whatever means."""
    import multiprocessing

    return multiprocessing.get_start_method(allow_none=True) or _settled_before


def chosen_start() -> str | None:
    """The start method that the test in progress chose."""
    from pytest_dataloader.compat import start_methods

    return start_methods.choice_since_watching() if _watching else None
