"""The start of a container's repr, at a cost that does not grow with the container.

`graph.safe_repr` calls it, in any process. A short repr must come out exactly as `repr` gives it,
because it becomes part of paths such as `sample['x']`.
"""

from __future__ import annotations

import itertools
import reprlib
from typing import Any


class BoundedRepr(reprlib.Repr):
    """Agrees with `repr` in at least the first `length` characters. Each is good for one use."""

    def __init__(self, length: int) -> None:
        super().__init__()
        # Each value takes a character or more, so those beyond this many would be cut off anyway.
        self._values_left = length
        self.maxlevel = self.maxlist = self.maxtuple = self.maxdict = self.maxset = length

    def repr1(self, x: Any, level: int) -> str:
        if self._values_left <= 0:
            return "..."
        self._values_left -= 1
        # reprlib goes by the type's name, and cuts the middle out of what is not a container.
        if type(x) in (list, tuple, dict, set, frozenset) and x:
            return super().repr1(x, level)
        return repr(x)

    # reprlib's own three would sort the whole container, which also runs the items' `__lt__`.

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        pairs = [
            f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}"
            for key, item in itertools.islice(x.items(), self.maxdict)
        ]
        return "{" + ", ".join(pairs) + "}"

    def repr_set(self, x: set[Any] | frozenset[Any], level: int) -> str:
        items = [self.repr1(item, level - 1) for item in itertools.islice(x, self.maxset)]
        return "{" + ", ".join(items) + "}"

    def repr_frozenset(self, x: frozenset[Any], level: int) -> str:
        return f"frozenset({self.repr_set(x, level)})"
