"""Delta debugging: the fewest items for which a predicate still holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def minimal(
    items: Sequence[T],
    holds: Callable[[list[T]], bool],
    is_spent: Callable[[], bool] = lambda: False,
) -> list[T]:
    """A subsequence from which no single item can be taken, unless the search's budget is spent.

    `holds(items)` must be true.
    """
    kept = list(items)
    size = max(1, len(kept) // 2)
    while len(kept) > 1:
        before, start = len(kept), 0
        while start < len(kept):
            if is_spent():
                return kept
            rest = kept[:start] + kept[start + size :]
            if rest and holds(rest):
                kept = rest
            else:
                start += size
        if size == 1 and len(kept) == before:
            break
        size = max(1, min(size, len(kept)) // 2)
    return kept
