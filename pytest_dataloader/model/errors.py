"""The error for a request that cannot be carried out."""

from __future__ import annotations

from collections.abc import Iterable


class UsageError(ValueError):
    """A setting or source is wrong, or a cell cannot run as asked. The message is one line."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word: the nearest known one, then all of them."""
    # Every pytest run imports this module, and few misspell a word.
    import difflib

    names = list(known)
    near = difflib.get_close_matches(word, names, n=1)
    guess = f"did you mean {near[0]!r}? " if near else ""
    return f"{guess}Use one of: {', '.join(names)}"
