"""The closing table of tests against cells."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_dataloader.model.result import LoaderRun
from pytest_dataloader.model.tables import aligned
from pytest_dataloader.model.units import show_size
from pytest_dataloader.report.data import Json, test_of, verdict

Grid = dict[str, dict[str, Json]]


def grid(runs: Sequence[Json]) -> Grid:
    """Runs by test and cell. A test's second run in a cell goes in a row of its own."""
    rows: Grid = {}
    for run in runs:
        name, cell, call = test_of(run), run["cell"]["id"], 1
        while cell in rows.get(name, ()):
            call += 1
            name = f"{test_of(run)} ({call})"
        rows.setdefault(name, {})[cell] = run
    return rows


def by_cells(runs: Sequence[Json]) -> dict[tuple[str, ...], Grid]:
    """One grid for each set of cells, in an order that does not depend on xdist."""
    groups: dict[tuple[str, ...], Grid] = {}
    for name, cells in sorted(grid(runs).items()):
        order = tuple(sorted(cells, key=lambda cell: (cell != "main", cell)))
        groups.setdefault(order, {})[name] = cells
    return groups


def _size(size: int) -> str:
    return show_size(size).replace(" ", "").replace("iB", "")


def _entry(run: Json) -> str:
    word = f"({verdict(run)})" if run["expected"] else verdict(run)
    peak = _size(run["shm"]["peak"]) if run["shm"]["peak"] else ""
    if verdict(run) == "shm-exhausted" and run["shm"]["limit"]:
        peak = f">{_size(run['shm']['limit'])}"
    start = run["cell"]["start"]
    own_choice = "" if run["cell"]["id"].partition("-")[0] == start else f"(ran {start})"
    return " ".join(filter(None, [word + "*" * bool(run["caveats"]), peak, own_choice]))


def _conditions(cells: dict[str, Json]) -> str:
    shm = next(iter(cells.values()))["shm"]
    warm = ", warm" * any(run["spawn"] == "warm" for run in cells.values())
    return f"{_size(shm['limit']) if shm['limit'] else 'none'}, {shm['backend']}{warm}"


def _tables(cells: tuple[str, ...], rows: Grid, width: int) -> Iterator[str]:
    """The first form that fits: names beside their rows, names above them, or a list of cells."""
    table = [[*cells, "limit, backend"]]
    table += [[*(_entry(row[cell]) for cell in cells), _conditions(row)] for row in rows.values()]
    beside = aligned([[name, *row] for name, row in zip(["", *rows], table, strict=True)])
    head, *lines = [f"    {line}" for line in aligned(table)]
    if max(map(len, beside)) <= width:
        yield from beside
    elif max(map(len, [head, *lines])) <= width:
        yield head
        for pair in zip(rows, lines, strict=True):
            yield from pair
    else:
        for name, row in rows.items():
            yield f"{name}  (limit {_conditions(row)})"
            entries = [f"{cell}: {_entry(row[cell])}" for cell in cells]
            across = max(1, (width - 4) // (max(map(len, entries)) + 2))
            entries += [""] * (-len(entries) % across)
            chunks = [entries[start : start + across] for start in range(0, len(entries), across)]
            yield from (f"    {line}" for line in aligned(chunks))


def loaders_seen(run: Json) -> list[str]:
    """A script's loaders, or a source's several. One that was asked for needs no mention."""
    loaders = [LoaderRun(**each) for each in run.get("loaders", ())]
    is_news = len(loaders) > 1 or any(each.built_at for each in loaders)
    return [str(each) for each in loaders] if is_news and not run["built_at"] else []


def table(runs: Sequence[Json], width: int) -> Iterator[str]:
    for cells, rows in by_cells(runs).items():
        yield from _tables(cells, rows, width)
        yield ""
    if any(run["expected"] for run in runs):
        yield "A finding in parentheses is one that its test expects."
    notes: dict[tuple[str, str], list[str]] = {}
    for run in sorted(runs, key=test_of):
        remarks = [f"* {caveat}" for caveat in run["caveats"]] + run["overrides"]
        remarks += [f"ignored: {found['code']}" for found in run["ignored"]]
        remarks += loaders_seen(run)
        if run.get("referee") == "agrees":
            remarks.append("the referee agrees")
        for found in run["findings"]:
            if made := found["reproducer"]:
                state = made["kind"] if made["verified"] else "not verified"
                remarks.append(f"reproducer: {made['path']} ({state})")
        for remark in remarks:
            notes.setdefault((test_of(run), remark), []).append(run["cell"]["id"])
    for (test, remark), where in notes.items():
        cells_shown = ", ".join(sorted(set(where))) if len(where) <= 3 else f"{len(where)} cells"
        yield f"{test} [{cells_shown}] {remark}"
