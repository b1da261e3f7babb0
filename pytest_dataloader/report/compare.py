"""Several JSON reports side by side, each judged against the one before it.

The `compare` command calls this. It reads only the keys that `data.read` has checked.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.model.units import MIB, show_size
from pytest_dataloader.report.data import Json, has_failed, test_of, verdict
from pytest_dataloader.report.tables import aligned

#: A peak has changed when it moves by both this share and these bytes.
_SHARE, _BYTES = 0.10, MIB


@dataclass(frozen=True)
class ComparedTest:
    test: str
    entries: list[str]
    changes: list[str]
    regression: bool
    #: The columns that lack this run, although the column before has it.
    gone_from: list[str]


@dataclass(frozen=True)
class Comparison:
    columns: list[str]
    rows: list[ComparedTest]
    #: Why a report could not be judged at all. That is no pass.
    gaps: list[str]

    @property
    def regressions(self) -> int:
        return sum(row.regression for row in self.rows)

    @property
    def passed(self) -> bool:
        return not (self.regressions or self.gaps)

    def _table(self) -> list[list[str]]:
        table = [["test", *self.columns, "change"]]
        for row in self.rows:
            change = ("REGRESSION: " if row.regression else "") + ", ".join(row.changes)
            table.append([row.test, *row.entries, change])
        return table

    def _total(self) -> str:
        changed = sum(bool(row.changes) for row in self.rows)
        total = f"{len(self.rows)} runs compared: {changed} changed, {self.regressions} regressed"
        gone = sum(bool(row.gone_from) for row in self.rows)
        return f"{total}, {gone} gone" if gone else total

    def _notes(self) -> list[str]:
        gone = [f"gone from {column}: {row.test}" for row in self.rows for column in row.gone_from]
        return [*gone, *(f"NO PASS: {gap}" for gap in self.gaps)]

    def text(self) -> str:
        return "\n".join([*aligned(self._table()), "", self._total(), *self._notes()])

    def markdown(self) -> str:
        head, *body = [[_escaped(entry) for entry in row] for row in self._table()]
        lines = [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body]]
        notes = [f"- {_escaped(note)}" for note in self._notes()]
        return "\n".join([*lines, "", self._total(), *notes])


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", " ".join(text.split()))


def _change(before: Json, after: Json) -> tuple[str | None, bool]:
    """What differs between two runs of one cell, and whether that is a regression."""
    both_found = "ok" not in (verdict(before), verdict(after))
    if verdict(before) != verdict(after) or has_failed(before) != has_failed(after):
        newly_failed = has_failed(after) and not has_failed(before)
        return "finding" if both_found else "verdict", newly_failed
    old, new = before["shm"]["peak"], after["shm"]["peak"]
    # A run that failed stopped early, so its peak says little.
    if not both_found and abs(new - old) > max(_BYTES, _SHARE * old):
        return "peak", new > old
    return None, False


def _entry(run: Json | None) -> str:
    if run is None:
        return "-"
    return f"{verdict(run)}, {show_size(run['shm']['peak'])}"


def _row(test: str, runs: Sequence[Json | None], columns: Sequence[str]) -> ComparedTest:
    known = [run for run in runs if run]
    steps = [_change(before, after) for before, after in itertools.pairwise(known)]
    changes = list(dict.fromkeys(change for change, _ in steps if change))
    if len(known) < len(runs):
        changes.append("not in every report")
    regression = any(is_worse for _, is_worse in steps)
    neighbours = zip(itertools.pairwise(runs), columns[1:], strict=True)
    gone_from = [column for (before, after), column in neighbours if before and not after]
    return ComparedTest(test, [_entry(run) for run in runs], changes, regression, gone_from)


def _by_name(runs: Sequence[Json]) -> dict[str, Json]:
    """A test's later calls in a cell are numbered, so that each meets its like in other reports."""
    calls: Counter[tuple[str, str]] = Counter()
    named = {}
    for run in runs:
        test, cell = test_of(run), run["cell"]["id"]
        calls[test, cell] += 1
        if calls[test, cell] > 1:
            test += f" ({calls[test, cell]})"
        named[f"{test} [{cell}]"] = run
    return named


def _columns(reports: Sequence[tuple[str, Json]]) -> list[str]:
    """Each is headed by its release of torch, and by its file where that is not enough."""
    versions = [f"torch {report['environment']['torch']}" for _, report in reports]
    columns = []
    for version, (file, _) in zip(versions, reports, strict=True):
        is_unique = versions.count(version) == 1
        columns.append(version if is_unique else f"{version} ({file})")
    return columns


def _gaps(files: Sequence[str], tables: Sequence[dict[str, Json]]) -> list[str]:
    gaps = []
    earlier: set[str] = set()
    for file, table in zip(files, tables, strict=True):
        if not table:
            gaps.append(f"{file} holds no runs")
        elif earlier and earlier.isdisjoint(table):
            gaps.append(f"{file} has no run in common with an earlier report")
        earlier.update(table)
    return gaps


def compare(reports: Sequence[tuple[str, Json]]) -> Comparison:
    """`reports` are pairs of a file's name and its content, oldest first."""
    tables = [_by_name(report["runs"]) for _, report in reports]
    names = sorted({name for table in tables for name in table})
    columns = _columns(reports)
    rows = [_row(name, [table.get(name) for table in tables], columns) for name in names]
    gaps = _gaps([file for file, _ in reports], tables)
    for file, report in reports:
        if report.get("unfinished"):
            gaps.append(f"{file} is of a command that did not finish")
    return Comparison(columns, rows, gaps)
