"""The scripts that could show a fault, best first."""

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
from pytest_dataloader.repro import privacy, reads, script, synthetic
from pytest_dataloader.repro.checks import checks_for
from pytest_dataloader.repro.reduce import Reducer

_STATE, _RAW_STATE = Style(True, False), Style(True, False, constructors=False)
_PORTABLE_CALL, _CALL = Style(True, True, new_folders=True), Style(True, True)
_PROJECT = (Style(False, True, new_folders=True), Style(False, True), Style(False, False))
#: State that takes more lines than this reads worse than the call that builds it.
_LONG_STATE = 1500
_LISTED = 5


@dataclass(frozen=True)
class Candidate:
    kind: str
    source: str
    signs: list[str]
    case: Case
    folders: tuple[str, ...] = ()
    secrets: frozenset[str] = frozenset()


class Writer:
    def __init__(self, found: Finding, trace: Trace, reducer: Reducer) -> None:
        self._found, self._trace, self._reducer = found, trace, reducer
        #: Why some kinds could not be written.
        self.obstacles: list[str] = []

    def candidates(self) -> Iterator[Candidate]:
        found, reducer = self._found, self._reducer
        if found.code == "missing-main-guard":
            self.obstacles.append("the script itself is the reproducer")
        elif found.code == "shm-exhausted":
            for case in dict.fromkeys(
                [synthetic.smallest_case(self._trace, reducer.case), reducer.case]
            ):
                header = self._header(
                    ["It holds none of the user's code or data, and reads no file."]
                )
                yield Candidate(
                    "synthetic",
                    synthetic.assemble(header, self._trace, case),
                    synthetic.SIGNS,
                    case,
                )
        else:
            reducer.reduce()
            # What was taken away may matter in a new interpreter, though it did not here.
            whole = replace(
                reducer.original, order=reducer.case.order, without=reducer.case.without & {"class"}
            )
            seen = set()
            for styles in ((_STATE, _PORTABLE_CALL, _RAW_STATE, _CALL), _PROJECT):
                for case in [reducer.case, whole] if whole != reducer.case else [whole]:
                    for candidate in self._written(case, styles):
                        if (code := candidate.source.split('"""', 2)[2]) not in seen:
                            seen.add(code)
                            yield candidate

    def _drafts(self, case: Case, styles: tuple[Style, ...]) -> list[Draft]:
        job = self._reducer.job
        is_function = sources.is_function(job.source) or isinstance(job.source, Target)
        styles = tuple(s for s in styles if (is_function if s.calls else self._trace.loaders))
        # If the source raised, there is no loader to look at.
        answers = self._reducer.ask(Extract(case, styles, builds=bool(self._trace.loaders)))
        self.obstacles += [
            each
            for each in answers or ["the loader could not be built again"]
            if isinstance(each, str)
        ]
        drafts = [each for each in answers or () if isinstance(each, Draft)]

        def is_awkward(draft: Draft) -> bool:
            temporary = any(path.startswith(tempfile.gettempdir()) for path in draft.paths)
            return temporary or (
                not draft.style.calls and len("".join(draft.statements)) > _LONG_STATE
            )

        return sorted(drafts, key=is_awkward)

    def _written(self, case: Case, styles: tuple[Style, ...]) -> Iterator[Candidate]:
        reducer, trace = self._reducer, self._trace
        if case.order is not None or (trace.loader.length or 2**62) <= (case.batches or 0):
            case = replace(case, batches=None)
        drafts = self._drafts(case, styles)
        files = self._files(case) if drafts else []
        failures, runs = reducer.flaky or (1, 1)
        for check in checks_for(self._found, trace, case, reducer.is_silent):
            for draft in drafts:
                source = script.assemble(
                    self._header(self._contents(draft, files), draft.folders),
                    draft,
                    case,
                    check,
                    seed=trace.plan.settings.seed,
                    batched=trace.loader.batched,
                    repeats=1 if failures == runs else 5 * runs // failures,
                    builds_only=not trace.loaders,
                )
                kind = "project" if draft.folders else "standalone"
                try:
                    secrets = privacy.secrets_in(source)
                    if secrets:  # the docstring may quote them
                        source = (
                            privacy.clean_text(source[: source.index('\n"""')], secrets)
                            + source[source.index('\n"""') :]
                        )
                    yield Candidate(
                        kind,
                        privacy.clean_source(source, secrets),
                        check.signs,
                        case,
                        draft.folders,
                        secrets,
                    )
                except SyntaxError as error:
                    self.obstacles.append(f"the copied code does not compile: {error.msg}")

    def _files(self, case: Case) -> list[str]:
        reducer = self._reducer
        alone = replace(case, workers=0, batches=min(case.batches or 16, 16))
        return reads.files_read(reducer.run(alone, ListFiles()))

    @staticmethod
    def _contents(draft: Draft, files: list[str]) -> list[str]:
        copied = [f"{', '.join(names)} from {file}" for file, names in draft.copied.items()]
        if not draft.style.calls:
            copied.append("reduced state")
        if draft.style.new_folders:
            files = [path for path in files if not path.startswith(tempfile.gettempdir())]
        paths = [
            path.removeprefix(os.getcwd() + os.sep)
            for path in dict.fromkeys([*draft.paths, *files])
        ]
        more = f", and {len(paths) - _LISTED} more" if paths[_LISTED:] else ""
        files_read = ", ".join(paths[:_LISTED]) + more or "no data file"
        return [f"Includes {'; '.join(copied) or 'none of the project'}. Reads {files_read}."]

    def _header(self, contents: list[str], folders: tuple[str, ...] = ()) -> list[str]:
        found, error = self._found, self._found._error
        sentence = found.text.partition("\n")[0].rpartition(" (")[0]
        if found.without_workers:
            sentence = sentence.split(" in worker ")[0].removesuffix(" in the training process")
        path = os.pathsep.join(os.path.relpath(folder) for folder in folders)
        expected = (
            found.surfaced_as if found.code == "traceback-lost" else error and text.headline(error)
        )
        lines = [f"Expected: {expected}"] if error else []
        if flaky := self._reducer.flaky:
            lines.append("It is flaky: it occurred in {} of {} runs.".format(*flaky))
        lines += [f"Run it with PYTHONPATH={shlex.quote(path)}"] * bool(path) + contents
        return [privacy.clean_text(text.printable(each)) for each in (sentence, "\n".join(lines))]
