"""The closing table, which pytest's summary and the commands print.

It has one layout, whatever the number of cells and the width of the terminal: a line for the
test, a line for each of its runs, and then its notes. A test is folded into the last lines only
if these tell all that there is to know of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_dataloader.model.units import count
from pytest_dataloader.report import overview
from pytest_dataloader.report.data import Json, test_of
from pytest_dataloader.report.overview import Group
from pytest_dataloader.report.tables import aligned


def table(runs: Sequence[Json], *, verbose: bool) -> Iterator[str]:
    folded = []
    for group in overview.by_test(runs):
        if verbose or _needs_attention(group):
            yield from _lines_of(group, verbose)
            yield ""
        else:
            folded.append(group)
    if folded:
        yield from _folded_lines(folded)
    if not verbose:
        yield from _override_lines(runs)


def _needs_attention(group: Group) -> bool:
    notes = (overview.notes(run) or overview.own_start(run) for run in group.runs)
    return group.failed or any(notes) or any(run.get("skipped") for run in group.runs)


def _lines_of(group: Group, verbose: bool) -> Iterator[str]:
    yield f"{group.test}  ({group.conditions})"
    columns = [
        [
            row.label,
            overview.outcome(row.run),
            overview.shm_use(row.run),
            overview.own_start(row.run),
        ]
        for row in group.rows
    ]
    for line in [*aligned(columns), *_note_lines(group, verbose)]:
        yield f"  {line}"


def _note_lines(group: Group, verbose: bool) -> Iterator[str]:
    """Each note once, with its cells unless it holds for them all."""
    labels_of: dict[str, list[str]] = {}
    for row in group.rows:
        notes = overview.notes(row.run)
        if overview.referee_agrees(row.run):
            notes.append("the referee agrees")
        if verbose:
            notes += row.run["overrides"]
            if why := row.run.get("why_cold"):
                notes.append(f"spawn was cold, since {why}")
        for note in dict.fromkeys(notes):
            labels_of.setdefault(note, []).append(row.label)
    for note, labels in labels_of.items():
        if len(labels) == len(group.rows):
            yield f"- {note}"
        else:
            yield f"- [{', '.join(labels)}] {note}"


def _folded_lines(groups: list[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    facts = [f"{count(len(runs), 'loader run')} ended as expected"]
    if expected := sum(run["expected"] for run in runs):
        facts.append(f"{expected} with an expected finding")
    if confirmed := sum(map(overview.referee_agrees, runs)):
        facts.append(f"{confirmed} confirmed by the referee")
    highest = max(runs, key=lambda run: run["shm"]["peak"])
    if peak := highest["shm"]["peak"]:
        facts.append(f"highest peak {overview.size_per_rank(peak, highest)}")
    yield f"{', '.join(facts)} (-v lists each)"


def _override_lines(runs: Sequence[Json]) -> Iterator[str]:
    """One line for each option, however many tests have a marker that overrides it."""
    tests_of: dict[str, set[str]] = {}
    for run in runs:
        for override in run["overrides"]:
            option = override.rpartition(" overrides ")[2]
            tests_of.setdefault(option, set()).add(test_of(run))
    for option, tests in sorted(tests_of.items()):
        yield f"a marker overrides {option} in {count(len(tests), 'test')}"
