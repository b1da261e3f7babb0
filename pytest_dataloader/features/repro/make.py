"""Writes one script and one bug report for each distinct fault.

The plugin and the command call `reproduce`, in the controller, after a cell has been examined.

    reduce -> candidates (a draft from a trainer, and a proof) -> verify -> take text out -> files

Several cells may meet one fault, in several xdist workers at once. The first to take its lock makes
the files, and the others use them. A script is called verified only if it showed the fault. Each
output appears whole, and if the controller is killed a sweeper removes all that is not an output.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import psutil

from pytest_dataloader.features.repro import bug_report, data_files, privacy
from pytest_dataloader.features.repro.bug_report import Made
from pytest_dataloader.features.repro.candidates import CandidateWriter
from pytest_dataloader.features.repro.privacy import Withheld
from pytest_dataloader.features.repro.reduce import Reducer, identity
from pytest_dataloader.features.repro.sandbox import Sandbox
from pytest_dataloader.features.repro.verifier import Verdict, Verifier
from pytest_dataloader.model.codes import CODES
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.output_paths import Kind, require_replaceable
from pytest_dataloader.model.redaction import printable
from pytest_dataloader.model.result import Finding, Reproducer
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.report.progress import logged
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
_POLL_SECONDS = 0.05


def reproduce(
    examined: Examined,
    test: str,
    folder: Path,
    base: Path,
    caller: Caller,
    say: Callable[[str], None],
) -> None:
    """Sets each finding's `reproducer`. Paths are given from `base`. `say` prints a line now."""
    with logged(say) as log:
        caller = replace(caller, progress=caller.progress or log)
        for found in examined.result.findings:
            _reproduce(_Maker(examined, found, folder / _name_for(test, found), caller, say), base)


def _reproduce(maker: _Maker, base: Path) -> None:
    start, found = maker.examined.result.cell.start, maker.found
    try:
        made, is_new = maker.make_once()
        if not is_new and not maker.holds_under(start, made):
            maker = replace(maker, stem=Path(f"{maker.stem}_{start}"))
            made, _ = maker.make_once()
    except OSError as error:
        found.notes.append(f"No reproducer was written: {error}")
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
    found.notes.append(f"Reproducer: {file} ({state})")


@dataclass(frozen=True)
class _Maker:
    """Makes the files of one fault, whose paths all begin with `stem`."""

    examined: Examined
    found: Finding
    stem: Path
    caller: Caller
    say: Callable[[str], None]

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
            _locked(self._unfinished("lock"), self.caller.progress),
        ):
            if made := self._made_in_this_run():
                return made, False
            self._require_own_files()
            # The reproducer may take minutes, so the user learns of the fault first.
            self.say(f"{self.found.first_line}; writing a reproducer")
            with folders.temporary_folder() as scratch:
                return self._make(scratch), True

    def _require_own_files(self) -> None:
        report = self.stem.with_suffix(".md")
        require_replaceable(self.stem.with_suffix(".py"), Kind.REPRODUCER)
        require_replaceable(report, Kind.BUG_REPORT)
        if self._settings.repro_data and self._data_folder.exists() and not report.exists():
            raise FileExistsError(f"{self._data_folder} is there, and no bug report is beside it")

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
        note = self.found._no_script
        if self.found.code not in CODES and not self.found._claim:
            note = "its check does not say how a script would show it"
        if note:
            made = Made(kind="none", verified=False, note=note)
            report = bug_report.render(self.found, made, self.stem.name, [], {})
            write_whole(self.stem.with_suffix(".md"), report)
            return made
        reducer = Reducer(self.examined, self.found, self.caller)
        writer = CandidateWriter(self.found, self.examined.trace, reducer, scratch)
        script = self.stem.with_suffix(".py")
        withheld: Withheld = {}
        if choice := self._choose(writer):
            verifier, verdict = choice
            verdict = verifier.with_least_text(verdict)
            chosen, withheld = verifier.candidate, verdict.withheld
            is_copied, about_data = self._copy_data(verdict)
            signs = privacy.clean_signs(chosen.signs, withheld)
            made = Made(
                kind=verdict.kind,
                verified=verdict.verified,
                note=_note([verdict.note, about_data], reducer, withheld),
                # The bug report holds the signs, and one may quote a secret.
                signs=[each for each in signs if privacy.clean_text(each) == each],
                folders=[from_here(each) for each in chosen.folders],
                workers=chosen.case.workers,
                start=chosen.case.start,
                is_data_copied=is_copied,
            )
            write_whole(script, chosen.write(verdict.needs, verdict.reads, withheld))
            files = list(verdict.needs.contents) if verdict.needs else []
        else:
            obstacle = next(iter(writer.obstacles), "the source cannot be written")
            made = Made(kind="none", verified=False, note=_note([obstacle], reducer, withheld))
            script.unlink(missing_ok=True)
            files = []
        report = bug_report.render(self.found, made, self.stem.name, files, withheld)
        write_whole(self.stem.with_suffix(".md"), report)
        return made

    def _choose(self, writer: CandidateWriter) -> tuple[Verifier, Verdict] | None:
        """The first that is verified apart from the project, or else in it, or else the first."""
        tried: list[tuple[Verifier, Verdict]] = []
        for candidate in itertools.islice(writer.candidates(), _MOST_CANDIDATES):
            is_last_resort = candidate.folders or (
                candidate.records and not self._settings.repro_data
            )
            if is_last_resort and any(verdict.verified for _, verdict in tried):
                break
            withheld = candidate.texts.without()
            sandbox = self._sandbox(privacy.clean_signs(candidate.signs, withheld))
            verifier = Verifier(
                candidate, self.found, self._settings, sandbox, self._data_folder.name, withheld
            )
            verdict = verifier.verdict()
            if verdict.verified and verdict.kind == candidate.kind:
                return verifier, verdict
            tried.append((verifier, verdict))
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
                f"it needs {data_files.listed(list(needs.contents))}, which repro_data copies",
            )
        remark = data_files.publish(needs, self._data_folder, self._unfinished("data"))
        return remark is None, remark


def _note(remarks: list[str | None], reducer: Reducer, withheld: Withheld) -> str | None:
    notes = [remark for remark in remarks if remark]
    if reducer.flaky:
        failures, runs = reducer.flaky
        notes.append(f"flaky: it occurred in {failures} of {runs} runs")
    return printable(privacy.clean_text("; ".join(notes), withheld)) or None


@contextlib.contextmanager
def _locked(path: Path, progress: Callable[[str], None] | None) -> Iterator[None]:
    """Lets one process at a time make a fault's files. The lock's file is not left behind."""
    lock = filelock.FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_POLL_SECONDS)
        except filelock.Timeout:
            if progress:
                progress("waiting")
    try:
        yield
    finally:
        # Windows cannot remove an open file, and there filelock does it.
        with contextlib.suppress(PermissionError):
            path.unlink(missing_ok=True)
        lock.release()
