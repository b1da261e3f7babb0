"""`dl.raises` and `dl.finds`, which the fixture makes and feeds with results.

An expectation that does not hold always fails the test, and says what happened in its place.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import TracebackType
from typing import Any

import pytest

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.codes import known_code
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding, LoaderFailure, Result
from pytest_dataloader.report.data import Json

_CELL = re.compile(r"main|(fork|spawn|forkserver)(-w\d+)?(-p\d+)?(-persistent)?")


def _pattern(match: str | re.Pattern[str] | None) -> re.Pattern[str]:
    try:
        return re.compile(match or "")
    except (re.error, TypeError) as error:
        raise UsageError(f"match={match!r} is not a regular expression: {error}") from None


def _mismatch(pattern: re.Pattern[str], text: str, what: str) -> str | None:
    # The prose of a finding is wrapped, and a pattern should not have to know where.
    if pattern.search(text) or pattern.search(" ".join(text.split())):
        return None
    hint = "; did you mean re.escape()?" if pattern.pattern in text else ""
    return f"{what} does not match {pattern.pattern!r}{hint}"


class Finds:
    def __init__(self, code: str, match: str | re.Pattern[str] | None) -> None:
        try:
            self.name = known_code(code)
        except ValueError as error:
            raise UsageError(f"{code!r} {error}") from None
        self._pattern = _pattern(match)

    def objection(self, found: Finding) -> str | None:
        if found.code != self.name:
            return f"the finding is {found.code}"
        return _mismatch(self._pattern, found.text, "its text")


class Raises:
    def __init__(
        self, kind: Any, match: str | re.Pattern[str] | None, index: Any, origin: str | None
    ) -> None:
        kinds = kind if isinstance(kind, tuple) else (kind,)
        if not kinds or not all(
            isinstance(k, type) and issubclass(k, BaseException) for k in kinds
        ):
            raise UsageError(f"dl.raises takes an exception class, such as KeyError, not {kind!r}")
        self.name = " or ".join(each.__name__ for each in kinds)
        self._kinds = {f"{each.__module__}.{each.__qualname__}" for each in kinds}
        self._pattern, self._index, self._origin = _pattern(match), index, origin

    def _is_of_kind(self, error: ErrorInfo) -> bool:
        return any(base.replace("__mp_main__", "__main__") in self._kinds for base in error.bases)

    def objection(self, found: Finding) -> str | None:
        error = found._error
        if not error:
            return f"the finding is {found.code}, and the training loop saw {found.surfaced_as}"
        if not self._is_of_kind(error):
            return f"loading raised {error.type}"
        if not found._reached:
            seen = found.surfaced_as
            if found.code == "traceback-lost" and seen != "no error":
                seen = f"a replacement, {seen}"
            return f"its traceback did not reach the training loop, which saw {seen}"
        if self._index is not None and self._index not in found.indices:
            return f"it was raised at {found.indices or 'no index'}, not at index {self._index!r}"
        frames = [frame for each in error.chain() for frame in each.frames]
        functions = [frame.function for frame in frames if origin_of(frame.file) != "plugin"]
        if self._origin and self._origin.rpartition(".")[2] not in functions:
            known = ", ".join(dict.fromkeys(functions))
            return f"{self._origin} is not in its traceback, which has {known}"
        return _mismatch(self._pattern, error.message, "its message")


def _cell_names(only: object) -> set[str]:
    words: Iterable[object] = [only]
    if isinstance(only, Iterable) and not isinstance(only, str):
        words = only
    names = " ".join(map(str, words)).lower().replace(",", " ").split()
    for name in names:
        if not _CELL.fullmatch(name):
            raise UsageError(
                f"only: {name!r} is not a start method or a cell id, such as spawn or fork-w4"
            )
    return set(names)


class Expectation:
    """A context manager. After the block, `finding` is what was found in an expected cell."""

    def __init__(
        self,
        wanted: Finds | Raises,
        cell: Cell,
        only: str | Iterable[str] | None,
        active: list[Expectation],
    ) -> None:
        self._wanted, self._active = wanted, active
        self._applies = only is None or not _cell_names(only).isdisjoint([cell.id, cell.start])
        self._seen: list[tuple[Result, Json]] = []
        self.finding: Finding | None = None

    def __enter__(self) -> Expectation:
        self._active.append(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        __tracebackhide__ = True
        self._active.remove(self)
        if error is not None and not isinstance(error, LoaderFailure):
            return False
        found = [(each, run) for result, run in self._seen for each in result.findings]
        if not self._applies:
            failed = next((result for result, _ in self._seen if not result.ok), None)
            if failed and error is None:
                raise LoaderFailure(failed)
            return False
        for each, run in found:
            if not self._wanted.objection(each):
                self.finding, run["expected"] = each, True
                return True
        why = "nothing went wrong" if self._seen else "the block ran no loader"
        if found:
            why = f"{self._wanted.objection(found[0][0])}\n\n{found[0][0].text}"
        raise pytest.fail.Exception(
            f"expected {self._wanted.name}, but {why}", pytrace=False
        ) from None
