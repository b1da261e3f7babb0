"""Writes one script and one bug report for each distinct fault. Runs in the test process."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from pytest_dataloader.checks import text
from pytest_dataloader.model.result import Finding, Reproducer
from pytest_dataloader.report import data, machine
from pytest_dataloader.repro import privacy
from pytest_dataloader.repro.candidates import Candidate, Writer
from pytest_dataloader.repro.checks import lacked_gpu
from pytest_dataloader.repro.reduce import Reducer, identity
from pytest_dataloader.repro.verify import run_alone
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import Examined

#: Each one costs a new interpreter or two.
_MOST_CANDIDATES = 8
_RECORD = re.compile(r"<!-- pytest-dataloader (\{.*\}) -->\n\Z")


@dataclass(frozen=True)
class _Made:
    """The last line of a bug report, from which the fault's other cells learn of its script."""

    kind: str
    verified: bool
    note: str | None
    signs: list[str]
    folders: list[str]
    workers: int
    start: str


def reproduce(examined: Examined, test: str, folder: Path, base: Path, caller: Caller) -> None:
    """Sets each finding's `reproducer`. Paths are given from `base`."""
    for found in examined.result.findings:
        digest = hashlib.sha256(repr((test, identity(found))).encode(errors="replace")).hexdigest()
        words = re.sub(r"[^a-z0-9]+", "_", test.split("::")[-1].lower()).removeprefix("test_")
        name = f"repro_{words[:40].strip('_')}_{found.code.replace('-', '_')}_{digest[:8]}"
        try:
            made = _shared(examined, found, folder / name, caller)
            if not made:
                name += f"_{examined.result.cell.start}"
                made = _shared(examined, found, folder / name, caller, own=True)
        except OSError as error:
            text.add(found, f"No reproducer was written: {error}")
            continue
        assert made
        file = folder / f"{name}.{'md' if made.kind == 'none' else 'py'}"
        path = str(file.relative_to(base) if file.is_relative_to(base) else file)
        found.reproducer = Reproducer(path, made.kind, made.verified, made.note)
        state = f"{made.kind}, verified" if made.verified else "not verified"
        text.add(found, f"Reproducer: {path} ({'; '.join(filter(None, [state, made.note]))})")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def _shared(
    examined: Examined, found: Finding, stem: Path, caller: Caller, *, own: bool = False
) -> _Made | None:
    """None if another cell made this fault's script, and it does not hold for this cell."""
    report, file = stem.with_suffix(".md"), stem.with_suffix(".py")
    with _locked(report):
        # Every xdist worker has started before any test runs.
        is_of_this_run = report.stat().st_mtime > psutil.Process().create_time() + 1
        if not (record := is_of_this_run and _RECORD.search(report.read_text(encoding="utf-8"))):
            return _make(examined, found, stem, caller)
    made, cell = _Made(**json.loads(record[1])), examined.result.cell
    if (
        own
        or not made.verified
        or cell.start in ("main", "fork")
        or (made.workers and made.start == cell.start)
    ):
        return made
    flags = ["--workers", str(made.workers or 1), "--start", cell.start]
    # An error that never leaves its worker would only be waited for.
    if made.workers or found._reached or not found._error:
        folders = [os.path.abspath(each) for each in made.folders]
        outcome = run_alone(
            file.read_text(encoding="utf-8"), folders, *flags, progress=caller.progress
        )
        if outcome.objection(made.signs):
            return None
    return made


def _objection(
    candidate: Candidate, found: Finding, caller: Caller
) -> tuple[str | None, str | None]:
    """Why the script is not verified, and what is to be said if it is."""
    outcome = run_alone(candidate.source, candidate.folders, progress=caller.progress)
    if objection := outcome.objection(candidate.signs):
        return objection, None
    if found.code == "cuda-in-worker":
        return None, "with no GPU it fails at the use of CUDA" if lacked_gpu(
            outcome.output
        ) else None
    if found.without_workers is False and candidate.kind != "synthetic":
        alone = run_alone(
            candidate.source, candidate.folders, "--workers", "0", progress=caller.progress
        )
        if alone.status != 0:
            return f"it fails with no workers too: {alone.last_line}", None
    return None, None


def _make(examined: Examined, found: Finding, stem: Path, caller: Caller) -> _Made:
    reducer = Reducer(examined, found, caller)
    writer = Writer(found, examined.trace, reducer)
    chosen, verified, note = None, False, None
    for candidate in itertools.islice(writer.candidates(), _MOST_CANDIDATES):
        objection, remark = _objection(candidate, found, caller)
        if not chosen or not objection:
            chosen, verified, note = candidate, not objection, objection or remark
        if verified:
            break
    notes = [note if chosen else next(iter(writer.obstacles), "the source cannot be written")]
    if reducer.flaky:
        notes.append("flaky: it occurred in {} of {} runs".format(*reducer.flaky))
    secrets = chosen.secrets if chosen else frozenset()
    note = privacy.clean_text("; ".join(filter(None, notes)), secrets) or None
    made = _Made("none", False, note, [], [], 0, "fork")
    if chosen:
        folders = [os.path.relpath(each) for each in chosen.folders]
        made = _Made(
            chosen.kind,
            verified,
            note,
            chosen.signs,
            folders,
            chosen.case.workers,
            chosen.case.start,
        )
        data.write(stem.with_suffix(".py"), chosen.source)
    else:
        stem.with_suffix(".py").unlink(missing_ok=True)
    # In place, since this file is also the lock.
    stem.with_suffix(".md").write_text(
        _bug_report(found, made, stem.name, secrets), encoding="utf-8"
    )
    return made


def _fenced(content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}\n{content}\n{fence}"


def _bug_report(found: Finding, made: _Made, name: str, secrets: frozenset[str]) -> str:
    steps = ["There is no script."]
    if made.kind != "none":
        path = f"PYTHONPATH={os.pathsep.join(made.folders)} " if made.folders else ""
        state = (
            "It was run from an empty folder, and showed the fault."
            if made.verified
            else "It is **not verified**."
        )
        steps = [
            f"The script is of the `{made.kind}` kind. {state}",
            _fenced(f"{path}python {name}.py"),
        ]
    parts = [
        f"# DataLoader fault: {found.code}",
        _fenced(found.text),
        "## How to reproduce",
        *steps,
        *([_fenced(made.note)] if made.note else []),
        "## Environment",
        _fenced(machine.describe(machine.facts())),
    ]
    record = json.dumps(asdict(made)).replace(">", r"\u003e")
    return (
        privacy.clean_text("\n\n".join(parts), secrets)
        + f"\n\n<!-- pytest-dataloader {record} -->\n"
    )
