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


def note_warning_filters() -> None:
    pytest_filters[:] = warnings.filters


def watch_start_method() -> None:
    global _watching
    from pytest_dataloader.compat import start_methods

    start_methods.watch_for_a_choice()
    _watching = True


def stop_watching() -> None:
    global _watching
    _watching = False
    pytest_filters.clear()


def chosen_start() -> str | None:
    """The start method that the test in progress chose."""
    from pytest_dataloader.compat import start_methods

    return start_methods.choice_since_watching() if _watching else None
