"""Writes one script and one bug report for each distinct fault.

The plugin and the command call `reproduce`, in the controller, after a cell has been examined.

    reduce -> candidates (a draft from a trainer, and a proof) -> verify -> script, bug report

Several cells may meet one fault, in several xdist workers at once. The first to lock the bug report
makes the files, and the others use them. A script is called verified only if it showed the fault.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_dataloader.checks import text
from pytest_dataloader.model.result import Finding, Reproducer
from pytest_dataloader.repro import bug_report, privacy
from pytest_dataloader.repro.bug_report import Made
from pytest_dataloader.repro.candidates import Candidate, CandidateWriter
from pytest_dataloader.repro.proofs.loud import lacked_gpu
from pytest_dataloader.repro.reduce import Reducer, identity
from pytest_dataloader.repro.verify import run_alone
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import Examined
from pytest_dataloader.system.files import write_whole

#: Each one costs a new interpreter or two.
_MOST_CANDIDATES = 8
#: A file's name has this much of the test's name, and of the digest that makes it unique.
_NAME_LENGTH = 40
_DIGEST_LENGTH = 8
#: The system knows a process's start only to about this many seconds.
_CLOCK_SLACK = 1


@dataclass(frozen=True)
class _Verdict:
    verified: bool
    #: Why the script is not verified, or what its reader should know if it is.
    note: str | None = None


def reproduce(examined: Examined, test: str, folder: Path, base: Path, caller: Caller) -> None:
    """Sets each finding's `reproducer`. Paths are given from `base`."""
    for found in examined.result.findings:
        stem = folder / _name_for(test, found)
        try:
            made, is_new = _make_once(examined, found, stem, caller)
            start = examined.result.cell.start
            if not is_new and not _holds_under(start, made, found, stem, caller):
                stem = stem.with_name(f"{stem.name}_{start}")
                made, _ = _make_once(examined, found, stem, caller)
        except OSError as error:
            text.add(found, f"No reproducer was written: {error}")
        else:
            _attach(found, made, stem, base)


def _name_for(test: str, found: Finding) -> str:
    """It is the same in every cell and every run, so a fault does not pile up files."""
    key = repr((test, identity(found))).encode(errors="replace")
    digest = hashlib.sha256(key).hexdigest()[:_DIGEST_LENGTH]
    function = test.split("::")[-1].lower()
    words = re.sub(r"[^a-z0-9]+", "_", function).removeprefix("test_")
    words = words[:_NAME_LENGTH].strip("_")
    return f"repro_{words}_{found.code.replace('-', '_')}_{digest}"


def _attach(found: Finding, made: Made, stem: Path, base: Path) -> None:
    file = stem.with_suffix(".md" if made.kind == "none" else ".py")
    if file.is_relative_to(base):
        file = file.relative_to(base)
    found.reproducer = Reproducer(str(file), made.kind, made.verified, made.note)
    state = f"{made.kind}, verified" if made.verified else "not verified"
    if made.note:
        state += f"; {made.note}"
    text.add(found, f"Reproducer: {file} ({state})")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def _make_once(examined: Examined, found: Finding, stem: Path, caller: Caller) -> tuple[Made, bool]:
    """What this run has made for the fault, and whether it was made just now."""
    report = stem.with_suffix(".md")
    with _locked(report):
        # Every xdist worker has started before any test runs.
        is_of_this_run = report.stat().st_mtime > psutil.Process().create_time() + _CLOCK_SLACK
        if is_of_this_run:
            if made := bug_report.record_in(report.read_text(encoding="utf-8")):
                return made, False
        return _make(examined, found, stem, caller), True


def _holds_under(start: str, made: Made, found: Finding, stem: Path, caller: Caller) -> bool:
    """Whether another cell's script will do for a cell with this start method."""
    if not made.verified or start in ("main", "fork"):
        return True
    if made.workers and made.start == start:
        return True
    # An error that never leaves its worker would only be waited for.
    if not made.workers and found._error and not found._reached:
        return True
    source = stem.with_suffix(".py").read_text(encoding="utf-8")
    folders = [os.path.abspath(each) for each in made.folders]
    flags = ["--workers", str(made.workers or 1), "--start", start]
    outcome = run_alone(source, folders, *flags, progress=caller.progress)
    return not outcome.objection(made.signs)


def _make(examined: Examined, found: Finding, stem: Path, caller: Caller) -> Made:
    reducer = Reducer(examined, found, caller)
    writer = CandidateWriter(found, examined.trace, reducer)
    script, report = stem.with_suffix(".py"), stem.with_suffix(".md")
    secrets: frozenset[str] = frozenset()
    if choice := _choose(writer, found, caller):
        chosen, verdict = choice
        secrets = chosen.secrets
        made = Made(
            kind=chosen.kind,
            verified=verdict.verified,
            note=_note(verdict.note, reducer, secrets),
            signs=chosen.signs,
            folders=[os.path.relpath(each) for each in chosen.folders],
            workers=chosen.case.workers,
            start=chosen.case.start,
        )
        write_whole(script, chosen.source)
    else:
        obstacle = next(iter(writer.obstacles), "the source cannot be written")
        made = Made(kind="none", verified=False, note=_note(obstacle, reducer, secrets))
        script.unlink(missing_ok=True)
    # The report is written in place, since it is also the lock.
    report.write_text(bug_report.render(found, made, stem.name, secrets), encoding="utf-8")
    return made


def _choose(
    writer: CandidateWriter, found: Finding, caller: Caller
) -> tuple[Candidate, _Verdict] | None:
    """The first candidate that is verified, or else the first of all."""
    first = None
    for candidate in itertools.islice(writer.candidates(), _MOST_CANDIDATES):
        verdict = _verify(candidate, found, caller)
        if verdict.verified:
            return candidate, verdict
        first = first or (candidate, verdict)
    return first


def _verify(candidate: Candidate, found: Finding, caller: Caller) -> _Verdict:
    source, folders = candidate.source, candidate.folders
    outcome = run_alone(source, folders, progress=caller.progress)
    if objection := outcome.objection(candidate.signs):
        return _Verdict(False, objection)
    if found.code == "cuda-in-worker":
        if lacked_gpu(outcome.output):
            return _Verdict(True, "with no GPU it fails at the use of CUDA")
    elif found.without_workers is False and candidate.kind != "synthetic":
        alone = run_alone(source, folders, "--workers", "0", progress=caller.progress)
        if alone.status != 0:
            return _Verdict(False, f"it fails with no workers too: {alone.last_line}")
    return _Verdict(True)


def _note(remark: str | None, reducer: Reducer, secrets: frozenset[str]) -> str | None:
    notes = [remark] if remark else []
    if reducer.flaky:
        failures, runs = reducer.flaky
        notes.append(f"flaky: it occurred in {failures} of {runs} runs")
    return privacy.clean_text("; ".join(notes), secrets) or None
