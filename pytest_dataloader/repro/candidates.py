"""The scripts that could show a fault, best first. `make.py` asks, in the controller.

A script that needs only torch comes before one that imports the user's project. They are written
lazily, since drafts cost a run of the trainer, and each has its secrets taken out.
"""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.case import Case
from pytest_dataloader.protocol.drafts import Draft, Style
from pytest_dataloader.protocol.job import Target
from pytest_dataloader.protocol.programs import Extract, ListFiles
from pytest_dataloader.repro import privacy, reads, synthetic
from pytest_dataloader.repro.proofs import loud, silent
from pytest_dataloader.repro.proofs.proof import Proof
from pytest_dataloader.repro.reduce import Reducer
from pytest_dataloader.repro.script import Script

_STANDALONE_STYLES = (
    Style(copy=True, calls=False),
    Style(copy=True, calls=True, new_folders=True),
    Style(copy=True, calls=False, constructors=False),
    Style(copy=True, calls=True),
)
_PROJECT_STYLES = (
    Style(copy=False, calls=True, new_folders=True),
    Style(copy=False, calls=True),
    Style(copy=False, calls=False),
)
#: State that takes more characters than this reads worse than the call that builds it.
_LONG_STATE = 1500
#: The header names this many data files, and counts the rest.
_LISTED_FILES = 5
#: The files are those that this many batches read.
_BATCHES_FOR_FILES = 16
#: A script of a flaky fault tries so often that about this many tries should fail.
_EXPECTED_FAILURES = 5


@dataclass(frozen=True)
class Candidate:
    kind: str
    source: str
    signs: list[str]
    case: Case
    folders: tuple[str, ...] = ()
    secrets: frozenset[str] = frozenset()


class CandidateWriter:
    def __init__(self, found: Finding, trace: Trace, reducer: Reducer) -> None:
        self._found, self._trace, self._reducer = found, trace, reducer
        #: Why some kinds could not be written.
        self.obstacles: list[str] = []

    def candidates(self) -> Iterator[Candidate]:
        if self._found.code == "missing-main-guard":
            self.obstacles.append("the script itself is the reproducer")
        elif self._found.code == "shm-exhausted":
            yield from self._synthetic()
        else:
            yield from _distinct(self._reduced())

    def _synthetic(self) -> Iterator[Candidate]:
        whole = self._reducer.case
        smallest = synthetic.smallest_case(self._trace, whole)
        header = self._header("It holds none of the user's code or data, and reads no file.")
        for case in dict.fromkeys([smallest, whole]):
            source = synthetic.assemble(header, self._trace, case)
            yield Candidate("synthetic", source, synthetic.SIGNS, case)

    def _reduced(self) -> Iterator[Candidate]:
        self._reducer.reduce()
        reduced = self._reducer.case
        cases = [reduced]
        # What was taken away may matter in a new interpreter, though it did not here.
        without = reduced.without & {"class"}
        whole = replace(self._reducer.original, order=reduced.order, without=without)
        if whole != reduced:
            cases.append(whole)
        for styles in (_STANDALONE_STYLES, _PROJECT_STYLES):
            for case in cases:
                yield from self._written(case, styles)

    def _written(self, case: Case, styles: tuple[Style, ...]) -> Iterator[Candidate]:
        length = self._trace.loader.length
        ends_by_itself = case.order is not None or (length and length <= (case.batches or 0))
        if ends_by_itself:
            case = replace(case, batches=None)
        drafts = self._drafts(case, styles)
        files = self._files(case) if drafts else []
        for proof in self._proofs(case):
            for draft in drafts:
                header = self._header(_contents(draft, files), draft.folders)
                source = self._script(draft, case, proof).text(header)
                try:
                    source, secrets = _without_secrets(source)
                except SyntaxError as error:
                    self.obstacles.append(f"the copied code does not compile: {error.msg}")
                    continue
                kind = "project" if draft.folders else "standalone"
                yield Candidate(kind, source, proof.signs, case, draft.folders, secrets)

    def _drafts(self, case: Case, styles: tuple[Style, ...]) -> list[Draft]:
        source = self._reducer.job.source
        if not (sources.is_function(source) or isinstance(source, Target)):
            styles = tuple(style for style in styles if not style.calls)
        # If the source raised, there is no loader to look at.
        builds = bool(self._trace.loaders)
        if not builds:
            styles = tuple(style for style in styles if style.calls)
        answers = self._reducer.ask(Extract(case, styles, builds))
        if not answers:
            self.obstacles.append("the loader could not be built again")
            return []
        self.obstacles += [each for each in answers if isinstance(each, str)]
        return sorted((each for each in answers if isinstance(each, Draft)), key=_is_awkward)

    def _files(self, case: Case) -> list[str]:
        batches = min(case.batches or _BATCHES_FOR_FILES, _BATCHES_FOR_FILES)
        alone = replace(case, workers=0, batches=batches)
        return reads.files_read(self._reducer.run(alone, ListFiles()))

    def _proofs(self, case: Case) -> Iterator[Proof]:
        if self._reducer.is_silent:
            yield from silent.proofs_of(self._found, self._trace, case)
        else:
            yield loud.proof_of(self._found, self._trace, case)

    def _script(self, draft: Draft, case: Case, proof: Proof) -> Script:
        repeats = 1
        if self._reducer.flaky:
            failures, runs = self._reducer.flaky
            repeats = _EXPECTED_FAILURES * runs // failures
        return Script(
            draft,
            case,
            proof,
            seed=self._trace.plan.settings.seed,
            batched=self._trace.loader.batched,
            repeats=repeats,
            builds_only=not self._trace.loaders,
        )

    def _header(self, contents: str, folders: tuple[str, ...] = ()) -> list[str]:
        """The paragraphs of the script's docstring."""
        found = self._found
        lines = []
        if found._error and found.code == "traceback-lost":
            lines.append(f"Expected: {found.surfaced_as}")
        elif found._error:
            lines.append(f"Expected: {text.headline(found._error)}")
        if self._reducer.flaky:
            failures, runs = self._reducer.flaky
            lines.append(f"It is flaky: it occurred in {failures} of {runs} runs.")
        if folders:
            path = os.pathsep.join(os.path.relpath(folder) for folder in folders)
            lines.append(f"Run it with PYTHONPATH={shlex.quote(path)}")
        lines.append(contents)
        paragraphs = (_summary(found), "\n".join(lines))
        return [privacy.clean_text(text.printable(each)) for each in paragraphs]


def _distinct(candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    """Two styles often give the same code, under docstrings that may differ."""
    seen = set()
    for candidate in candidates:
        _, _, code = candidate.source.split('"""', 2)
        if code not in seen:
            seen.add(code)
            yield candidate


def _is_temporary(path: str) -> bool:
    return path.startswith(tempfile.gettempdir())


def _is_awkward(draft: Draft) -> bool:
    """It needs files that will soon be gone, or it is long to read."""
    if any(map(_is_temporary, draft.paths)):
        return True
    return not draft.style.calls and len("".join(draft.statements)) > _LONG_STATE


def _without_secrets(source: str) -> tuple[str, frozenset[str]]:
    secrets = privacy.secrets_in(source)
    if secrets:
        # The docstring may quote them, and must keep its layout.
        end = source.index('\n"""')
        source = privacy.clean_text(source[:end], secrets) + source[end:]
    return privacy.clean_source(source, secrets), secrets


def _summary(found: Finding) -> str:
    """The finding's first line, without what is true only of the cell that met it."""
    sentence = found.text.partition("\n")[0].rpartition(" (")[0]
    if found.without_workers:
        sentence = sentence.split(" in worker ")[0].removesuffix(" in the training process")
    return sentence


def _contents(draft: Draft, files: list[str]) -> str:
    """Tells someone who is about to post the script what of theirs is in it."""
    copied = [f"{', '.join(names)} from {file}" for file, names in draft.copied.items()]
    if not draft.style.calls:
        copied.append("reduced state")
    if draft.style.new_folders:
        files = [path for path in files if not _is_temporary(path)]
    here = os.getcwd() + os.sep
    paths = [path.removeprefix(here) for path in dict.fromkeys([*draft.paths, *files])]
    listed = ", ".join(paths[:_LISTED_FILES])
    if len(paths) > _LISTED_FILES:
        listed += f", and {len(paths) - _LISTED_FILES} more"
    included = "; ".join(copied) or "none of the project"
    return f"Includes {included}. Reads {listed or 'no data file'}."
