"""The JSON report: its form, its text, and reading it back.

The plugin and the commands turn each result into a run here, and every report is made from runs.
A key may be added but never renamed or removed, since stored reports must go on opening.
"""

from __future__ import annotations

import json
import math
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.redaction import redact_data
from pytest_dataloader.model.result import Finding, Result
from pytest_dataloader.report.versions import installed

SCHEMA = 1
Json = dict[str, Any]


def environment() -> Json:
    return {
        "python": platform.python_version(),
        "torch": installed("torch"),
        "platform": sys.platform,
        "plugin": installed("pytest-dataloader"),
    }


def _plain(index: Any) -> Any:
    if isinstance(index, list | tuple):
        return [_plain(item) for item in index]
    if isinstance(index, str):
        return str(index)
    is_plain = isinstance(index, int) or (isinstance(index, float) and math.isfinite(index))
    return index if is_plain else repr(index)


def _finding(found: Finding) -> Json:
    return {
        "code": found.code,
        "text": found.text,
        "basis": found.basis,
        "indices": _plain(found.indices),
        "files": found.files,
        "ids": found.ids,
        "worker": found.worker,
        "rank": found.rank,
        "surfaced_as": found.surfaced_as,
        "without_workers": found.without_workers,
        "culprits": found.culprits,
        "tried": [asdict(each) for each in found.tried],
        "cause": found.cause,
        "reproducer": found.reproducer and asdict(found.reproducer),
    }


def run_of(result: Result, test: str, ranks: int = 1) -> Json:
    """Only builtin types, so that xdist can carry it. `test` is the node id without the cell.

    It is redacted here, where the variables that the test set are still in force.
    """
    run = {
        "nodeid": result.nodeid,
        "test": test,
        "cell": asdict(result.cell),
        "ok": result.ok,
        "expected": False,
        "batches": result.batches,
        "seconds": round(result.seconds, 3),
        "caveats": result.caveats,
        "spawn": result.spawn,
        "why_cold": result.why_cold,
        "skipped": result.skipped,
        "trainer": result.trainer,
        "referee": result.referee,
        "loaders": [asdict(loader) for loader in result.loaders],
        "stopped": result.stopped,
        "dropped": result.dropped,
        "looks": result.looks,
        "ranks": ranks,
        "world_size": result.world_size,
        "shm": {**asdict(result.shm), "timeline": [list(point) for point in result.shm.timeline]},
        "memory": asdict(result.memory),
        "findings": [_finding(found) for found in result.findings],
        "ignored": [_finding(found) for found in result.ignored],
        "overrides": [],
        "built_at": None,
    }
    return dict(redact_data(run))


def verdict(run: Json) -> str:
    if run["findings"]:
        return str(run["findings"][0]["code"])
    return "ok" if run.get("ok", True) else "strict"


def has_failed(run: Json) -> bool:
    return verdict(run) != "ok" and not run.get("expected")


def test_of(run: Json) -> str:
    return str(run.get("test") or run["nodeid"].replace(f"[{run['cell']['id']}]", ""))


def document(runs: list[Json], unfinished: Sequence[str] = ()) -> Json:
    """`unfinished` names the cells that a command was ended before it had a verdict for."""
    return {
        "schema": SCHEMA,
        "environment": environment(),
        "runs": [run for run in runs if not run.get("skipped")],
        "skipped": {run["nodeid"]: run["skipped"] for run in runs if run.get("skipped")},
        "unfinished": list(unfinished),
    }


def dumps(data: Json) -> str:
    return json.dumps(redact_data(data), indent=1) + "\n"


def read(path: Path) -> Json:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is cut off, or is not JSON: {error}") from None
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is int and schema > SCHEMA:
        raise UsageError(f"{path} has schema {schema}; upgrade pytest-dataloader to read it")
    if schema != SCHEMA or not _can_be_compared(data):
        raise UsageError(f"{path} is not a report written by --dl-json")
    # An earlier release kept secrets, and a comparison gets posted.
    return dict(redact_data(data))


def _can_be_compared(report: Json) -> bool:
    try:
        return isinstance(report["environment"]["torch"], str) and all(
            test_of(run)
            and verdict(run)
            and isinstance(run["cell"]["id"], str)
            and isinstance(run["shm"]["peak"], int)
            for run in report["runs"]
        )
    except (KeyError, TypeError, AttributeError, IndexError):
        return False
