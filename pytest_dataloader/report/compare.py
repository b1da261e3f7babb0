"""Several JSON reports side by side, each judged against the ones before it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.model.tables import aligned
from pytest_dataloader.model.units import MIB, show_size
from pytest_dataloader.report.data import Json, has_failed, verdict
from pytest_dataloader.report.terminal import grid

#: A peak has changed when it moves by both this share and these bytes.
_SHARE, _BYTES = 0.10, MIB


@dataclass(frozen=True)
class Row:
    test: str
    entries: list[str]
    changes: list[str]
    regression: bool


@dataclass(frozen=True)
class Comparison:
    columns: list[str]
    rows: list[Row]

    @property
    def regressions(self) -> int:
        return sum(row.regression for row in self.rows)

    def _table(self) -> list[list[str]]:
        table = [["test", *self.columns, "change"]]
        for row in self.rows:
            change = ("REGRESSION: " if row.regression else "") + ", ".join(row.changes)
            table.append([row.test, *row.entries, change])
        return table

    def _total(self) -> str:
        changed = sum(bool(row.changes) for row in self.rows)
        return f"{len(self.rows)} runs compared: {changed} changed, {self.regressions} regressed"

    def text(self) -> str:
        return "\n".join([*aligned(self._table()), "", self._total()])

    def markdown(self) -> str:
        head, *body = [[_escaped(entry) for entry in row] for row in self._table()]
        lines = [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body]]
        return "\n".join([*lines, "", self._total()])


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", " ".join(text.split()))


def _row(test: str, runs: Sequence[Json | None]) -> Row:
    changes, regression = [], False
    known = [run for run in runs if run]
    for before, after in itertools.pairwise(known):
        old, new = before["shm"]["peak"], after["shm"]["peak"]
        both_found = "ok" not in (verdict(before), verdict(after))
        if verdict(before) != verdict(after) or has_failed(before) != has_failed(after):
            changes.append("finding" if both_found else "verdict")
            regression |= has_failed(after) and not has_failed(before)
        # A run that failed stopped early, so its peak says little.
        elif not both_found and abs(new - old) > max(_BYTES, _SHARE * old):
            changes.append("peak")
            regression |= new > old
    changes += ["not in every report"] * (len(known) < len(runs))
    entries = [f"{verdict(run)}, {show_size(run['shm']['peak'])}" if run else "-" for run in runs]
    return Row(test, entries, list(dict.fromkeys(changes)), regression)


def compare(reports: Sequence[tuple[str, Json]]) -> Comparison:
    """`reports` are pairs of a file's name and its content, oldest first."""
    versions = [f"torch {report['environment']['torch']}" for _, report in reports]
    columns = [
        version if versions.count(version) == 1 else f"{version} ({name})"
        for version, (name, _) in zip(versions, reports, strict=True)
    ]
    tables = [
        {
            f"{test} [{cell}]": run
            for test, row in grid(report["runs"]).items()
            for cell, run in row.items()
        }
        for _, report in reports
    ]
    tests = sorted({test for table in tables for test in table})
    return Comparison(
        columns, [_row(test, [table.get(test) for table in tables]) for test in tests]
    )
