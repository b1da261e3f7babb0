"""Decides whether a candidate shows the fault, and what it needs to do so. `make.py` asks.

    names no data ----> run apart ------------------------------------> standalone
    names data -------> run in the project, to learn what it reads
                          '--> run apart, with copies of those files --> standalone
                                 '--> if that fails -------------------> project

Only a run apart from the project and its data can make a script `standalone`, and the files in its
header are those that it was given for that run. The chosen script is then run in the same
way without the user's texts, to learn which of them the fault needs.
"""

from __future__ import annotations

import linecache
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_dataloader.features.repro import data_files, data_paths, privacy
from pytest_dataloader.features.repro.candidates import Candidate
from pytest_dataloader.features.repro.data_files import Needs
from pytest_dataloader.features.repro.privacy import Withheld
from pytest_dataloader.features.repro.sandbox import Run, Sandbox
from pytest_dataloader.features.repro.shrink import minimal
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.settings import Settings

#: Each trial with fewer files costs a new interpreter, so there are no more than this.
_MOST_TRIALS = 8
#: A script holds no more names of files that it only lists. Names are data too, so it holds the
#: larger number only with `repro_data`.
_FEW_NAMES = 48
_MANY_NAMES = 1000
#: A text that was not tried is taken out, which leaves the script unverified. So this many trials
#: are made however small `repro_budget` is.
_FEWEST_TEXT_TRIALS = 16
_UNTRIED_TEXT = "repro_budget ran out, so text that the fault may need was replaced"


@dataclass(frozen=True)
class Verdict:
    kind: str
    #: The header's sentence on the files that the script reads.
    reads: str
    withheld: Withheld
    trial: _Trial
    #: Why the script is not verified, or what its reader should know if it is.
    note: str | None = None
    #: What its data folder holds. A `project` script has none, and reads the data in place.
    needs: Needs | None = None
    reads_in_place: bool = False

    @property
    def verified(self) -> bool:
        return not self.trial.objection


@dataclass(frozen=True)
class _Trial:
    """A run that should show the fault, and where it applies, one that should not."""

    runs: list[Run]
    objection: str | None = None
    remark: str | None = None

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(path for run in self.runs for path in run.files))

    @property
    def paths(self) -> list[str]:
        return [path for run in self.runs for path in (*run.files, *run.listed, *run.written)]

    @property
    def listed(self) -> list[str]:
        return sorted({path for run in self.runs for path in run.listed})


@dataclass(frozen=True)
class Verifier:
    candidate: Candidate
    found: Finding
    settings: Settings
    sandbox: Sandbox
    #: The name of the data folder beside the script.
    folder_name: str
    withheld: Withheld

    def verdict(self) -> Verdict:
        candidate = self.candidate
        named = [
            each
            for each in data_paths.named_in(candidate.code)
            if each.path not in candidate.records
        ]
        needs = Needs(self.folder_name, tuple(named), records=candidate.records)
        if candidate.folders:
            return self._of_project(self._in_project(needs))
        if not named:
            trial = self._apart(needs)
            wants_data = any(run.lacked or run.listed for run in trial.runs)
            if not (trial.objection and wants_data):
                return self._of_standalone(needs, trial)
        return self._with_data(needs)

    def with_least_text(self, verdict: Verdict) -> Verdict:
        """Takes out each text that the fault is not shown to need."""
        texts = self.candidate.texts
        if not verdict.verified:
            return replace(verdict, withheld=texts.without(texts.doubtful))
        refused = self._refused_value(verdict.trial)
        # With another name for a file, a trial would leave new files among the user's.
        paths = "\0".join(verdict.trial.paths)
        doubtful = [text for text in texts.doubtful if text != refused and text not in paths]
        deadline = time.monotonic() + self.settings.repro_budget
        trials = 0

        def shows_fault(withheld: Withheld) -> bool:
            nonlocal trials
            trials += 1
            signs = privacy.clean_signs(self.candidate.signs, withheld)
            verifier = replace(self, sandbox=replace(self.sandbox, signs=signs), withheld=withheld)
            if verdict.needs:
                trial = verifier._apart(verdict.needs)
            else:
                trial = verifier._in_project(Needs(self.folder_name))
            return not trial.objection and self._refused_value(trial) == refused

        def is_spent() -> bool:
            return trials >= _FEWEST_TEXT_TRIALS and time.monotonic() > deadline

        withheld, was_seen = replace(texts, doubtful=tuple(doubtful)).search(shows_fault, is_spent)
        if was_seen:
            return replace(verdict, withheld=withheld)
        untried = replace(verdict.trial, objection=_UNTRIED_TEXT)
        return replace(verdict, withheld=withheld, trial=untried, note=_UNTRIED_TEXT)

    def _refused_value(self, trial: _Trial) -> str | None:
        """The text that could not be parsed or looked up, if that is the fault.

        A stand-in would fail too, but for a reason of its own. The user's own `raise` may quote
        anything, so it does not count.
        """
        error = self.found._error
        if not (error and error.frames and error.type in ("ValueError", "KeyError")):
            return None
        last = error.frames[-1]
        is_raised = "raise " in linecache.getline(last.file, last.line)
        if is_raised and origin_of(last.file) == "user":
            return None
        quoted = re.search(r""": b?(['"])(.*)\1$""", trial.runs[0].ending.last_line)
        return quoted[2] if quoted else None

    def _with_data(self, needs: Needs) -> Verdict:
        seen = self._in_project(needs)
        if seen.objection:
            return self._of_project(seen) if not needs.records else self._of_standalone(needs, seen)
        for offered in self._offers(needs, seen):
            if offered.spans_drives:
                return self._of_project(replace(seen, remark="its files lie on several drives"))
            trial = self._apart(offered)
            if not trial.objection:
                return self._of_standalone(*self._with_fewest_files(offered, trial))
        if needs.records:
            return self._of_standalone(offered, trial)
        return self._of_project(replace(seen, remark=f"apart from the project, {trial.objection}"))

    def _offers(self, needs: Needs, seen: _Trial) -> Iterator[Needs]:
        """The files that it read, and then also the names of those that it may have looked at."""
        relative = [place.path for place in needs.places if place.is_relative]
        reached = [*seen.files, *seen.listed]
        uses_cwd = any(run.uses_cwd for run in seen.runs) or any(
            data_paths.is_within(path, folder) for path in reached for folder in relative
        )
        absolute = [place.path for place in needs.places if not place.is_relative]
        folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in absolute]
        needs = replace(needs, files=seen.files, blanks=(*folders, *seen.listed), uses_cwd=uses_cwd)
        yield needs
        entries = [os.path.join(each, name) for each in seen.listed for name in os.listdir(each)]
        names = {*relative, *absolute, *entries}.difference(needs.files, needs.blanks)
        if 0 < len(names) <= (_MANY_NAMES if self.settings.repro_data else _FEW_NAMES):
            blanks = (*needs.blanks, *sorted(names))
            yield replace(needs, blanks=blanks, uses_cwd=uses_cwd or bool(relative))

    def _with_fewest_files(self, needs: Needs, trial: _Trial) -> tuple[Needs, _Trial]:
        best = needs, trial
        deadline = time.monotonic() + self.settings.repro_budget
        tried = {frozenset(needs.files): True}

        def suffice(files: Sequence[str]) -> bool:
            nonlocal best
            key = frozenset(files)
            if key not in tried and len(tried) <= _MOST_TRIALS and time.monotonic() < deadline:
                fewer = replace(needs, files=tuple(files))
                outcome = self._apart(fewer)
                tried[key] = not outcome.objection
                if tried[key]:
                    best = fewer, outcome
            return tried.get(key, False)

        # Another program may have opened some of them while the project was watched.
        files = trial.files if suffice(trial.files) else needs.files
        # A file that is opened by its name is needed. One that a listing turned up may not be.
        if trial.listed and len(files) > max(1, self.candidate.samples):
            # Reading ends at the fault, so the last file is the likeliest.
            if not suffice(trial.runs[0].files[-1:] or files):
                minimal(files, suffice)
        return best

    def _in_project(self, needs: Needs) -> _Trial:
        source = self.candidate.write(None, "", self.withheld)
        path = self.candidate.folders
        trial = self._trial(lambda args: self.sandbox.in_project(source, args, path, needs.places))
        runs = [
            replace(run, files=[path for path in run.files if path not in needs.records])
            for run in trial.runs
        ]
        return replace(trial, runs=runs)

    def _apart(self, needs: Needs) -> _Trial:
        source = self.candidate.write(needs, "", self.withheld)
        return self._trial(lambda args: self.sandbox.apart(source, args, needs))

    def _trial(self, run: Callable[[Sequence[str]], Run]) -> _Trial:
        first = run(())
        if objection := _lack_in(first) or first.ending.objection:
            return _Trial([first], objection)
        if self.found.code == "cuda-in-worker":
            if first.ending.lacked_gpu:
                return _Trial([first], remark="with no GPU it fails at the use of CUDA")
        elif self.found.without_workers is False and self.candidate.kind != "synthetic":
            alone = run(("--workers", "0"))
            objection = _lack_in(alone)
            if not objection and alone.ending.status != 0:
                objection = f"it fails with no workers too: {alone.ending.last_line}"
            return _Trial([first, alone], objection)
        return _Trial([first])

    def _of_standalone(self, needs: Needs, trial: _Trial) -> Verdict:
        sentence = "" if trial.objection else data_files.describe_needs(needs)
        note = trial.objection or trial.remark
        return Verdict(self.candidate.kind, sentence, self.withheld, trial, note, needs)

    def _of_project(self, trial: _Trial) -> Verdict:
        sentence = data_files.describe_reads_in_place(trial.files)
        note = trial.objection or trial.remark
        return Verdict("project", sentence, self.withheld, trial, note, None, bool(trial.files))


def _lack_in(run: Run) -> str | None:
    return f"it needs {data_files.listed(data_files.from_here(run.lacked))}" if run.lacked else None
