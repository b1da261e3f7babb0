"""The scripts that could show a fault, best first. `make.py` asks, in the controller.

A script that needs only torch comes before one that imports the user's project. They are written
lazily, since drafts cost a run of the trainer.
"""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro import privacy, synthetic
from pytest_dataloader.features.repro.data_files import Needs
from pytest_dataloader.features.repro.messages import Case, Draft, Extract, Style
from pytest_dataloader.features.repro.privacy import Texts, Withheld
from pytest_dataloader.features.repro.proofs import loud, ranks, resuming, silent
from pytest_dataloader.features.repro.proofs import proof as hooks
from pytest_dataloader.features.repro.proofs.proof import Proof
from pytest_dataloader.features.repro.reduce import Reducer
from pytest_dataloader.features.repro.script import ReproScript
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.redaction import printable, redact
from pytest_dataloader.model.result import Finding
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Target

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
#: A script of a flaky fault tries so often that about this many tries should fail.
_EXPECTED_FAILURES = 5


@dataclass(frozen=True)
class Candidate:
    kind: str
    #: The script as it would run in the project, with no header and nothing taken out.
    code: str
    #: Writes the script for these needs, with this sentence on the files that it reads, and
    #: without these texts.
    write: Callable[[Needs | None, str, Withheld], str]
    signs: list[str]
    case: Case
    folders: tuple[str, ...] = ()
    texts: Texts = field(default_factory=Texts)
    records: tuple[str, ...] = ()
    #: How many samples it reads, or 0 if that is not known.
    samples: int = 0


class CandidateWriter:
    def __init__(self, found: Finding, trace: Trace, reducer: Reducer, scratch: str) -> None:
        """Records are written below `scratch`, which must last until they have been copied."""
        self._scratch = scratch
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
        contents = "It holds none of the user's code or data, and reads no file."
        # The script is one process, however many ranks met the fault.
        header = self._header(replace(whole, world_size=1), contents)
        for case in dict.fromkeys([smallest, whole]):
            source = synthetic.assemble(header, self._trace, case)
            yield Candidate("synthetic", source, _always(source), synthetic.SIGNS, case)

    def _reduced(self) -> Iterator[Candidate]:
        self._reducer.reduce()
        reduced = self._reducer.case
        cases = [reduced]
        # What was taken away may matter in a new interpreter, though it did not here.
        without = reduced.without & {"class"}
        whole = replace(self._reducer.original, order=reduced.order, without=without)
        if whole != reduced:
            cases.append(whole)
        for case in cases:
            yield from self._written(case, self._standalone_styles())
        for case in cases:
            yield from self._written(case, _PROJECT_STYLES)
        if not self._copies_data:
            # Nobody can run such a script until its records are saved, so it comes last.
            yield from self._written(reduced, (self._with_records(),))

    @property
    def _copies_data(self) -> bool:
        return self._trace.plan.settings.repro_data

    def _standalone_styles(self) -> tuple[Style, ...]:
        if not self._copies_data:
            return _STANDALONE_STYLES
        # One record is less to give away than the file that a call would read it from.
        state, *others = _STANDALONE_STYLES
        return (state, self._with_records(), *others)

    def _with_records(self) -> Style:
        folder = tempfile.mkdtemp(dir=self._scratch)
        return Style(copy=True, calls=False, constructors=False, records=folder)

    def _written(self, case: Case, styles: tuple[Style, ...]) -> Iterator[Candidate]:
        length = self._trace.loader.length
        ends_by_itself = case.order is not None or (length and length <= (case.batches or 0))
        if ends_by_itself:
            case = replace(case, batches=None)
        drafts = self._drafts(case, styles)
        for proof in self._proofs(case):
            for draft in drafts:
                try:
                    yield self._candidate(self._script(draft, case, proof))
                except SyntaxError as error:
                    self.obstacles.append(f"the copied code does not compile: {error.msg}")

    def _candidate(self, script: ReproScript) -> Candidate:
        draft = replace(script.draft, definitions=privacy.without_remarks(script.draft.definitions))
        script = replace(script, draft=draft)
        code = script.text([])

        def write(needs: Needs | None, reads: str, withheld: Withheld) -> str:
            contents = f"{_contents(draft)} {reads}".rstrip()
            if withheld:
                contents += "\nText that the fault does not need has been replaced."
            header = self._header(script.case, contents, draft.folders)
            header = [privacy.clean_text(paragraph, withheld) for paragraph in header]
            return privacy.clean_source(script.text(header, needs), withheld)

        return Candidate(
            kind="project" if draft.folders else "standalone",
            code=code,
            write=write,
            signs=script.proof.signs,
            case=script.case,
            folders=draft.folders,
            texts=Texts.of(code, _frame_of(script)),
            records=draft.records,
            samples=len(script.case.indices(script.batched)),
        )

    def _drafts(self, case: Case, styles: tuple[Style, ...]) -> list[Draft]:
        source = self._reducer.job.source
        if not (sources.is_function(source) or isinstance(source, Target)):
            styles = tuple(style for style in styles if not style.calls)
        elif case.world_size > 1:
            # The objects' state would be that of one rank.
            styles = tuple(style for style in styles if style.calls)
        # If the source raised, there is no loader to look at.
        builds = bool(self._trace.loaders)
        if not builds:
            styles = tuple(style for style in styles if style.calls)
        if not styles:
            return []
        answers = self._reducer.ask(Extract(case, styles, builds))
        if not answers:
            self.obstacles.append("the loader could not be built again")
            return []
        self.obstacles += [each for each in answers if isinstance(each, str)]
        drafts = [each for each in answers if isinstance(each, Draft)]
        return _best_first([each for each in drafts if each.records or not each.style.records])

    def _proofs(self, case: Case) -> Iterator[Proof]:
        if self._found._between_ranks:
            yield ranks.proof_of(self._found, self._trace, case)
        elif self._found._stop:
            yield from resuming.proofs_of(self._found, self._trace, case)
        elif self._reducer.is_silent:
            yield from silent.proofs_of(self._found, self._trace, case)
        elif self._found._in_hooks:
            proof = loud.proof_of(self._found, self._trace, case)
            yield hooks.running(proof, self._reducer.job_for(case), self._trace.loader.batched)
        else:
            yield loud.proof_of(self._found, self._trace, case)

    def _script(self, draft: Draft, case: Case, proof: Proof) -> ReproScript:
        repeats = 1
        if self._reducer.flaky:
            failures, runs = self._reducer.flaky
            repeats = _EXPECTED_FAILURES * runs // failures
        return ReproScript(
            draft,
            case,
            proof,
            seed=self._trace.plan.settings.seed,
            batched=self._trace.loader.batched,
            repeats=repeats,
            needs_group=self._trace.plan.settings.group_of_one,
            builds_only=not self._trace.loaders,
        )

    def _header(self, case: Case, contents: str, folders: tuple[str, ...] = ()) -> list[str]:
        """The paragraphs of the script's docstring."""
        found = self._reducer.as_met_in(case)
        lines = []
        if found._error and found.code == "traceback-lost":
            lines.append(f"Expected: {found.surfaced_as}")
        elif found._error and loud.is_worded_by_pytest(found._error):
            lines.append(f"Expected: {found._error.type}")
        elif found._error:
            lines.append(f"Expected: {text.headline(found._error)}")
        if self._reducer.flaky:
            failures, runs = self._reducer.flaky
            lines.append(f"It is flaky: it occurred in {failures} of {runs} runs.")
        if folders:
            path = os.pathsep.join(from_here(folder) for folder in folders)
            lines.append(f"Run it with PYTHONPATH={shlex.quote(path)}")
        if case.world_size > 1:
            lines.append(f"It starts itself under torchrun, as {case.world_size} ranks on the CPU.")
        lines.append(contents)
        paragraphs = (_summary(found), "\n".join(lines))
        return [privacy.clean_text(printable(each)) for each in paragraphs]


def _always(source: str) -> Callable[[Needs | None, str, Withheld], str]:
    return lambda needs, reads, withheld: source


def _frame_of(script: ReproScript) -> str:
    """The script without the user's code and values."""
    draft = replace(
        script.draft,
        definitions="",
        statements=(),
        options={},
        callbacks=dict.fromkeys(script.draft.callbacks, "callback"),
    )
    return replace(script, draft=draft, case=replace(script.case, order=None)).text([])


def _distinct(candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    """Two styles often give the same code."""
    seen = set()
    for candidate in candidates:
        if candidate.code not in seen:
            seen.add(candidate.code)
            yield candidate


def _best_first(drafts: list[Draft]) -> list[Draft]:
    can_make_its_data = any(draft.has_new_folder for draft in drafts)

    def is_awkward(draft: Draft) -> bool:
        if draft.paths:
            # A test's temporary files will soon be gone, and the source may make them again.
            is_temporary = any(path.startswith(tempfile.gettempdir()) for path in draft.paths)
            return is_temporary and can_make_its_data
        return not draft.style.calls and len("".join(draft.statements)) > _LONG_STATE

    return sorted(drafts, key=is_awkward)


def _summary(found: Finding) -> str:
    """The finding's first line, without what is true only of the cell that met it."""
    sentence = printable(redact(f"{found.code}: {found.headline}"))
    if found.without_workers:
        sentence = sentence.split(" in worker ")[0].removesuffix(" in the training process")
    return sentence


def _contents(draft: Draft) -> str:
    """Tells someone who is about to post the script what of theirs is in it."""
    copied = [f"{', '.join(names)} from {file}" for file, names in draft.copied.items()]
    if not draft.style.calls:
        copied.append("reduced state")
    return f"Includes {'; '.join(copied) or 'none of the project'}."
