"""Groups runs by test, and words what is said of each. The terminal and the HTML page share it.

A stored report may lack the keys that later releases added, so those are read with `get`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.model.result import LoaderRun, script_notes
from pytest_dataloader.model.units import show_size
from pytest_dataloader.report.data import Json, has_failed, test_of, verdict


@dataclass(frozen=True)
class Row:
    #: The cell's id, and which call it was where the test ran several loaders in that cell.
    label: str
    run: Json


@dataclass(frozen=True)
class Group:
    """The runs of one test, with its failures first."""

    test: str
    rows: list[Row]

    @property
    def runs(self) -> list[Json]:
        return [row.run for row in self.rows]

    @property
    def failed(self) -> bool:
        return any(map(has_failed, self.runs))

    @property
    def conditions(self) -> str:
        """The limits and the backend. A test's cells all have the same."""
        run = self.runs[0]
        words = ["no shm limit"]
        if run["shm"]["limit"]:
            words = [f"shm limit {size_per_rank(run['shm']['limit'], run)}"]
        if run["memory"]["limit"]:
            words.append(f"memory limit {size_per_rank(run['memory']['limit'], run)}")
        if run.get("ranks", 1) > 1:
            words.append(f"{run['ranks']} ranks")
        if run.get("world_size", 1) > 1:
            words.append(f"world size {run['world_size']}")
        words.append(run["shm"]["backend"])
        return ", ".join(words)


def by_test(runs: Sequence[Json]) -> list[Group]:
    """Failed tests come first. The order does not depend on which xdist worker finished when."""
    runs_of: dict[str, list[Json]] = {}
    for run in runs:
        runs_of.setdefault(test_of(run), []).append(run)
    groups = [Group(test, _rows(own)) for test, own in runs_of.items()]
    return sorted(groups, key=lambda group: (not group.failed, group.test))


def _rows(runs: list[Json]) -> list[Row]:
    calls = Counter(run["cell"]["id"] for run in runs)
    seen: Counter[str] = Counter()
    rows = []
    for run in runs:
        label = cell = run["cell"]["id"]
        seen[cell] += 1
        if calls[cell] > 1:
            label += f" call {seen[cell]}"
        rows.append(Row(label, run))
    return sorted(rows, key=_row_order)


def _row_order(row: Row) -> tuple[bool, bool, str]:
    cell = row.run["cell"]["id"]
    return not has_failed(row.run), cell != "main", cell


def size_per_rank(size: int, run: Json) -> str:
    """A run is one rank's, so its sizes are not the container's where there are several."""
    if run.get("ranks", 1) > 1:
        return f"{show_size(size)} per rank"
    return show_size(size)


def outcome(run: Json) -> str:
    if run.get("skipped"):
        return f"skipped: {run['skipped']}"
    if run["expected"]:
        return f"{verdict(run)} (expected)"
    return verdict(run)


def shm_use(run: Json) -> str:
    shm = run["shm"]
    # A run that overflowed stopped there, so its peak is less than it needs.
    if verdict(run) == "shm-exhausted" and shm["limit"]:
        return f"needs over {show_size(shm['limit'])}"
    if shm["peak"]:
        return f"peak {show_size(shm['peak'])}"
    return ""


def own_start(run: Json) -> str:
    """Tells of a start method that the user's code chose in place of the cell's."""
    cell = run["cell"]
    if cell["id"].partition("-")[0] == cell["start"] or run.get("skipped"):
        return ""
    return f"(ran {cell['start']})"


def loaders_seen(run: Json) -> list[str]:
    """A script's loaders, or a source's several. One that was asked for needs no mention."""
    if run["built_at"]:  # The name of an audit's run already says which loader it is.
        return []
    loaders = [LoaderRun(**each) for each in run.get("loaders", ())]
    if len(loaders) > 1 or any(loader.built_at for loader in loaders):
        return [str(loader) for loader in loaders]
    return []


def notes(run: Json) -> list[str]:
    """What a reader must learn even of a run that passed.

    A referee that disagrees, or is unable, is among the caveats.
    """
    said = [f"caveat: {caveat}" for caveat in run["caveats"]]
    said += [f"ignored: {found['code']}" for found in run["ignored"]]
    said += loaders_seen(run)
    said += script_notes(run.get("stopped"), run.get("dropped", []))
    for found in run["findings"]:
        if script := found["reproducer"]:
            state = script["kind"] if script["verified"] else "not verified"
            said.append(f"reproducer: {script['path']} ({state})")
    return said


def referee_agrees(run: Json) -> bool:
    return run.get("referee") == "agrees"
