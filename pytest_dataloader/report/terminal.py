"""The closing table of tests against cells."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..model.tables import aligned
from ..model.units import show_size
from .data import Json, test_of, verdict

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


def usage(run: Json) -> str:
    shm = run["shm"]
    if run["cell"]["start"] == "main" and not shm["peak"]:
        return ""
    limit = f"/{show_size(shm['limit'])}" if shm["limit"] else ""
    return f"{show_size(shm['peak'])}{limit}".replace(" ", "").replace("iB", "")


def _entry(run: Json) -> str:
    marks = "*" * bool(run["caveats"]) + " (expected)" * bool(run.get("expected"))
    return f"{verdict(run)}{marks} {usage(run)}".strip()


def _backend(cells: dict[str, Json]) -> str:
    words = [run["shm"]["backend"] for run in cells.values()]
    words += ["warm" for run in cells.values() if run.get("spawn") == "warm"]
    return ", ".join(dict.fromkeys(words))


def _tables(cells: tuple[str, ...], rows: Grid, width: int) -> Iterator[str]:
    table = [["", *cells, "backend"]]
    table += [[name, *(_entry(row[c]) for c in cells), _backend(row)] for name, row in rows.items()]
    if max(map(len, lines := aligned(table))) <= width:
        yield from lines
        return
    # Too wide for a grid, so each test's cells flow below its name.
    for name, row in rows.items():
        yield f"{name}  [{_backend(row)}]"
        entries = [f"{cell}: {_entry(row[cell])}" for cell in cells]
        across = max(1, (width - 2) // (max(map(len, entries)) + 2))
        entries += [""] * (-len(entries) % across)
        chunks = [entries[start : start + across] for start in range(0, len(entries), across)]
        yield from (f"  {line}" for line in aligned(chunks))


def table(runs: Sequence[Json], width: int) -> Iterator[str]:
    for cells, rows in by_cells(runs).items():
        yield from _tables(cells, rows, width)
    notes: dict[tuple[str, str], list[str]] = {}
    for run in sorted(runs, key=test_of):
        remarks = [f"* {caveat}" for caveat in run["caveats"]] + run["overrides"]
        remarks += [f"ignored: {found['code']}" for found in run["ignored"]]
        for found in run["findings"]:
            if made := found["reproducer"]:
                state = made["kind"] if made["verified"] else "not verified"
                remarks.append(f"reproducer: {made['path']} ({state})")
        for remark in remarks:
            notes.setdefault((test_of(run), remark), []).append(run["cell"]["id"])
    if notes:
        yield ""
    for (test, remark), where in notes.items():
        cells_shown = ", ".join(sorted(set(where))) if len(where) <= 3 else f"{len(where)} cells"
        yield f"{test} [{cells_shown}] {remark}"
