"""Writes one script and one bug report for each distinct fault.

The plugin and the command call `reproduce`, in the controller, after a cell has been examined.

    reduce -> candidates (a draft from a trainer, and a proof) -> verify -> data, script, bug report

Several cells may meet one fault, in several xdist workers at once. The first to take its lock makes
the files, and the others use them. A script is called verified only if it showed the fault. Each
output appears whole, and if the controller is killed a sweeper removes all that is not an output.
"""

from __future__ import annotations

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pytest_dataloader.checks import text
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.result import Finding, Reproducer
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.repro import bug_report, privacy
from pytest_dataloader.repro.announcer import Announcer
from pytest_dataloader.repro.bug_report import Made
from pytest_dataloader.repro.candidates import Candidate, CandidateWriter
from pytest_dataloader.repro.data import copies, wording
from pytest_dataloader.repro.lock import locked
from pytest_dataloader.repro.reduce import Reducer, identity
from pytest_dataloader.repro.verify.sandbox import Sandbox
from pytest_dataloader.repro.verify.verifier import Verdict, Verifier
from pytest_dataloader.runner import folders
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import Examined
from pytest_dataloader.runner.launchers.sweeping import swept_if_killed
from pytest_dataloader.system import shm
from pytest_dataloader.system.files import write_whole

#: Each one costs a new interpreter or more.
_MOST_CANDIDATES = 8
#: A file's name has this much of the test's name, and of the digest that makes it unique.
_NAME_LENGTH = 40
_DIGEST_LENGTH = 8
#: The system knows a process's start only to about this many seconds.
_CLOCK_SLACK = 1


def reproduce(
    examined: Examined,
    test: str,
    folder: Path,
    base: Path,
    caller: Caller,
    say: Callable[[str], None],
) -> None:
    """Sets each finding's `reproducer`. Paths are given from `base`. `say` prints a line now."""
    announcer = Announcer(say, caller.progress)
    caller = replace(caller, progress=announcer.progress)
    start = examined.result.cell.start
    for found in examined.result.findings:
        maker = _Maker(examined, found, folder / _name_for(test, found), caller, announcer)
        try:
            made, is_new = maker.make_once()
            if not is_new and not maker.holds_under(start, made):
                maker = replace(maker, stem=Path(f"{maker.stem}_{start}"))
                made, _ = maker.make_once()
        except OSError as error:
            text.add(found, f"No reproducer was written: {error}")
        else:
            _attach(found, made, maker.stem, base)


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


@dataclass(frozen=True)
class _Maker:
    """Makes the files of one fault, whose paths all begin with `stem`."""

    examined: Examined
    found: Finding
    stem: Path
    caller: Caller
    announcer: Announcer

    @property
    def _settings(self) -> Settings:
        return self.examined.trace.plan.settings

    @property
    def _data_folder(self) -> Path:
        return Path(f"{self.stem}_data")

    def _unfinished(self, suffix: str) -> Path:
        return self.stem.with_name(f".{self.stem.name}.{suffix}")

    def _sandbox(self, signs: list[str]) -> Sandbox:
        backend, _ = shm.choose(self._settings.shm_backend)
        return Sandbox(signs, self.caller, may_mount=backend == "tmpfs")

    def make_once(self) -> tuple[Made, bool]:
        """What this run has made for the fault, and whether it was made just now."""
        unfinished = glob.escape(str(self._unfinished(""))) + "*"
        with (
            swept_if_killed(folders.pattern(), unfinished),
            locked(self._unfinished("lock"), lambda: self.announcer.progress("waiting")),
        ):
            if made := self._made_in_this_run():
                return made, False
            self.announcer.verdict(self.found)
            with folders.temporary_folder() as scratch:
                return self._make(scratch), True

    def _made_in_this_run(self) -> Made | None:
        report = self.stem.with_suffix(".md")
        # Every xdist worker has started before any test runs.
        began = psutil.Process().create_time() + _CLOCK_SLACK
        if report.exists() and report.stat().st_mtime > began:
            return bug_report.record_in(report.read_text(encoding="utf-8"))
        return None

    def holds_under(self, start: str, made: Made) -> bool:
        """Whether another cell's script will do for a cell with this start method."""
        if not made.verified or start in ("main", "fork"):
            return True
        if made.workers and made.start == start:
            return True
        # An error that never leaves its worker would only be waited for.
        if not made.workers and self.found._error and not self.found._reached:
            return True
        source = self.stem.with_suffix(".py").read_text(encoding="utf-8")
        path = [os.path.abspath(each) for each in made.folders]
        args = ["--workers", str(made.workers or 1), "--start", start]
        if made.is_data_copied:
            args += ["--data", str(self._data_folder)]
        with swept_if_killed(folders.pattern()):
            ending = self._sandbox(made.signs).again(source, args, path, made.kind == "project")
        return not ending.objection

    def _make(self, scratch: str) -> Made:
        reducer = Reducer(self.examined, self.found, self.caller)
        writer = CandidateWriter(self.found, self.examined.trace, reducer, scratch)
        script = self.stem.with_suffix(".py")
        secrets: frozenset[str] = frozenset()
        if choice := self._choose(writer):
            chosen, verdict = choice
            secrets = chosen.secrets
            is_copied, about_data = self._copy_data(verdict)
            made = Made(
                kind=verdict.kind,
                verified=verdict.verified,
                note=_note([verdict.note, about_data], reducer, secrets),
                # The bug report holds the signs, and one may quote a secret.
                signs=[each for each in chosen.signs if privacy.clean_text(each, secrets) == each],
                folders=[from_here(each) for each in chosen.folders],
                workers=chosen.case.workers,
                start=chosen.case.start,
                is_data_copied=is_copied,
            )
            write_whole(script, verdict.source)
            files = list(verdict.needs.contents) if verdict.needs else []
        else:
            obstacle = next(iter(writer.obstacles), "the source cannot be written")
            made = Made(kind="none", verified=False, note=_note([obstacle], reducer, secrets))
            script.unlink(missing_ok=True)
            files = []
        report = bug_report.render(self.found, made, self.stem.name, files, secrets)
        write_whole(self.stem.with_suffix(".md"), report)
        return made

    def _choose(self, writer: CandidateWriter) -> tuple[Candidate, Verdict] | None:
        """The first that is verified apart from the project, or else in it, or else the first."""
        tried: list[tuple[Candidate, Verdict]] = []
        for candidate in itertools.islice(writer.candidates(), _MOST_CANDIDATES):
            is_last_resort = candidate.folders or (
                candidate.records and not self._settings.repro_data
            )
            if is_last_resort and any(verdict.verified for _, verdict in tried):
                break
            sandbox = self._sandbox(candidate.signs)
            verifier = Verifier(
                candidate, self.found, self._settings, sandbox, self._data_folder.name
            )
            verdict = verifier.verdict()
            if verdict.verified and verdict.kind == candidate.kind:
                return candidate, verdict
            tried.append((candidate, verdict))
        return max(tried, key=lambda pair: pair[1].verified, default=None)

    def _copy_data(self, verdict: Verdict) -> tuple[bool, str | None]:
        """Whether the data folder now holds all that is needed, and what to say if not."""
        needs = verdict.needs
        if self._settings.repro_data and verdict.reads_in_place:
            return False, "its data was not copied, since it reads that in place"
        if not (needs and needs.contents):
            return False, None
        if not self._settings.repro_data:
            return (
                False,
                f"it needs {wording.listed(list(needs.contents))}, which repro_data copies",
            )
        remark = copies.publish(needs, self._data_folder, self._unfinished("data"))
        return remark is None, remark


def _note(remarks: list[str | None], reducer: Reducer, secrets: frozenset[str]) -> str | None:
    notes = [remark for remark in remarks if remark]
    if reducer.flaky:
        failures, runs = reducer.flaky
        notes.append(f"flaky: it occurred in {failures} of {runs} runs")
    return text.printable(privacy.clean_text("; ".join(notes), secrets)) or None
