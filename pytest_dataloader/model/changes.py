"""Declares a change that the plugin makes to a process, on the code that makes it.

A cell's verdict must be plain torch's own, and each change is a way to lose that. So a new one
needs a reason, and a loader in `tests/aimed.py` that it would get wrong if it reached too far.
A test fails for any patch that is made by code with no such declaration.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Maker = TypeVar("_Maker", bound=Callable[..., Any])


class Change(NamedTuple):
    kind: str
    made_by: Callable[..., Any]
    reason: str
    #: A test function, or a loader of `tests/aimed.py`.
    test: str
    #: What it may still hide or cause, and how a result tells of that.
    blind_spot: str | None


#: The changes of the modules that have been imported.
TABLE: list[Change] = []


class _Kind(NamedTuple):
    name: str

    def __call__(
        self, reason: str, *, test: str, blind_spot: str | None = None
    ) -> Callable[[_Maker], _Maker]:
        def declare(maker: _Maker) -> _Maker:
            TABLE.append(Change(self.name, maker, reason, test, blind_spot))
            return maker

        return declare


#: Sets what a setting asked for. The referee has these, and no others.
condition = _Kind("condition")
#: Watches, and runs none of the user's code that could have an effect.
tap = _Kind("tap")
#: Undoes what pytest, or a fork from it or from the warm template, did.
repair = _Kind("repair")
#: May change anything, in an extra run or after the fault, to explain the verdict.
experiment = _Kind("experiment")
