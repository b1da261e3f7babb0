"""multiprocessing's default start method, which it offers no way to set or to watch.

One object holds both the platform's default and the method that a program has settled on.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.context
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes

_holder: Any = multiprocessing.context._default_context


def set_platform_default(method: str) -> None:
    _holder._default_context = multiprocessing.get_context(method)


@changes.condition(
    "A given `start` wins over the method that the code asks for.",
    test="test_a_given_start_overrules_the_code",
)
def overrule_choices() -> None:
    """Makes `set_start_method` choose the platform's default, whatever it is asked for."""
    default = _holder._default_context
    patches.replace(_holder, "get_context", lambda method=None: default)


@contextlib.contextmanager
def left_unsettled() -> Iterator[None]:
    """For a call that settles the start method in passing, which is not ours to settle."""
    before = _holder._actual_context
    try:
        yield
    finally:
        _holder._actual_context = before


def unsettle_default() -> str | None:
    """Undoes the settling of the platform's own default, so that a program may still choose.

    Returns that method, if it was settled.
    """
    if type(_holder._actual_context) is not type(_holder._default_context):
        return None
    method: str = _holder._actual_context.get_start_method()
    _holder._actual_context = None
    return method


@changes.tap(
    "A start method that the test chose must be told from the default that it merely used.",
    test="test_a_start_method_that_the_test_chose_stands",
)
def watch_for_a_choice() -> None:
    """Makes a call of `set_start_method` distinguishable from the mere use of the default.

    Both leave a context in the same attribute. So the contexts that are there now are exchanged
    for twins that behave alike, and multiprocessing's own can then only come from such a call.
    """
    _holder._default_context = type(_holder._default_context)()
    if _holder._actual_context is not None:
        _holder._actual_context = type(_holder._actual_context)()


def choice_since_watching() -> str | None:
    for method in multiprocessing.get_all_start_methods():
        if _holder._actual_context is multiprocessing.get_context(method):
            return method
    return None
