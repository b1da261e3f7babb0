"""Makes a scan's result from its journals, which it may follow while they grow."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timezone

from pytest_dataloader.features.scan import wording
from pytest_dataloader.features.scan.journal import Header, Journal, JournalBlock
from pytest_dataloader.features.scan.odd import Norms
from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.features.scan.tally import FileSet, Found, Tally, entries_in, extension_of
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count

#: The text shows the largest groups. The lists and the JSON have every sample.
_MOST_GROUPS = 20


class ScanSummary:
    def __init__(self, journals: Sequence[Journal]) -> None:
        self._journals = journals
        self.header: Header | None = None
        self._first_name = ""
        self._compared: set[str] = set()
        self.tallies: list[Tally] = []
        #: When the first and the last sample were read. An undated journal adds nothing to it.
        self._span: list[int] = []

    def catch_up(self) -> None:
        for journal in self._journals:
            for block in journal.new_blocks():
                self._learn_header(journal)
                self.add(block)
            self._learn_header(journal)

    def _learn_header(self, journal: Journal) -> None:
        if journal.header is None or journal.header is self.header:
            return
        if self.header is None:
            self.header, self._first_name = journal.header, journal.name
            self.tallies = [Tally(part) for part in journal.header.parts]
        elif journal.name not in self._compared:
            self._compared.add(journal.name)
            self._refuse(journal, journal.header.difference(self.header))

    def _refuse(self, journal: Journal, difference: str | None) -> None:
        if difference:
            raise UsageError(
                f"{journal.name} is not of the same scan as {self._first_name}: {difference}"
            )

    def add(self, block: JournalBlock) -> None:
        before = self.read
        self.tallies[block.part].add(block)
        if block.at and self.read > before:
            self._span = [min([block.at, *self._span]), max([block.at, *self._span])]

    def require_same_files(self) -> None:
        rewritten = {name for journal in self._journals for name in journal.rewritten}
        for journal in self._journals:
            if self.header and journal.header:
                self._refuse(journal, journal.header.difference_in_files(self.header, rewritten))

    @property
    def when(self) -> str:
        """When the samples were read, as the end of a sentence."""
        undated = [each for each in self._journals if each.header and each.header.began is None]
        if undated:
            changed = min(os.stat(each.name).st_mtime for each in undated)
            return f"on or before {_moment(changed):%Y-%m-%d}; the journal does not say when"
        times = dict.fromkeys(f"{_moment(each):%Y-%m-%d %H:%M} UTC" for each in self._span)
        return ("on " if len(times) == 1 else "between ") + " and ".join(times)

    def files_read(self) -> Iterator[str]:
        for journal in self._journals:
            if header := journal.header:
                yield from header.inputs
                for block in journal.from_the_start().new_blocks():
                    for file in {file for entry in block.entries for file in entry.files or ()}:
                        yield from {os.path.abspath(file), os.path.join(header.folder, file)}

    @property
    def read(self) -> int:
        return sum(tally.coverage.read for tally in self.tallies)

    @property
    def failed(self) -> int:
        return sum(tally.coverage.failed for tally in self.tallies)

    def result(
        self, ignore: Collection[str], caveats: Iterable[str] = (), earlier: int = 0
    ) -> Scan:
        """`earlier` is the number of samples that a resumed scan did not read itself."""
        found: list[Found] = []
        findings: list[Finding] = []
        notes = list(caveats)
        for number, tally in enumerate(self.tallies):
            notes += [*_why_partly_read(tally), *Norms(tally.traits).caveats()]
            own = tally.bad(entries_in(self._journals, number))
            kept = [each for each in own if each.sample.code not in ignore]
            if len(kept) < len(own):
                notes.append(f"{count(len(own) - len(kept), 'bad sample')} ignored")
            found += kept
            findings += wording.findings_of(kept, tally.part, gave_no_sample=tally.gave_no_sample)
        totals = [tally.total for tally in self.tallies if tally.total is not None]
        total = sum(totals) if totals and len(totals) == len(self.tallies) else None
        bad = [each.sample for each in found]
        said = _text(findings, _closing_line(self.read, total, len(bad), earlier), notes)
        files = self._files_of_only(found)
        span = [_moment(each).isoformat() for each in self._span]
        return Scan(total, self.read, self.read == total, bad, findings, files, notes, said, *span)

    def _files_of_only(self, found: list[Found]) -> list[str]:
        """Users delete these, so a file that any good sample may need must not be among them."""
        files = FileSet(file for each in found for file in each.sample.files)
        doubted: set[str] = set()
        for number, tally in enumerate(self.tallies if files else ()):
            files.discard(tally.needed_files)
            own = [each for each in found if each.sample.loader == tally.part.label]
            named = {file for each in own for file in each.sample.files}
            # A trainer has tried the samples that were read, and knows nothing of the others.
            if tally.coverage.read == tally.total:
                named -= tally.own_files
            bad = {each.position for each in own}
            good = (
                entry.files or []
                for _, position, entry in entries_in(self._journals, number)
                if position not in bad
            )
            private = _discard_and_find_private(files, good, set(map(extension_of, named)))
            if tally.gave_no_sample and tally.coverage.read != tally.total:
                private = set()
            doubted.update(file for file in named if extension_of(file) not in private)
        return [file for file in files if file not in doubted]


def _discard_and_find_private(
    files: FileSet, good: Iterable[list[str]], extensions: set[str]
) -> set[str]:
    """Takes out good samples' files. Returns the extensions of which each sample has its own."""
    before: list[str] = []
    for opened in good:
        files.discard(opened)
        if extensions:
            extensions = extensions & {extension_of(file) for file in opened if file not in before}
        before = opened
    return extensions


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _why_partly_read(tally: Tally) -> Iterator[str]:
    name, coverage = tally.part.label or "the dataset", tally.coverage
    if tally.gave_no_sample and coverage.read != tally.total:
        tried = count(coverage.read, "sample")
        yield f"stopped early: every read of {name} failed, in {tried} tried"
    elif coverage.end == "stopped":
        yield f"{name} is a stream that cannot go on after item {coverage.read - 1:,}"


def _closing_line(read: int, total: int | None, bad: int, earlier: int) -> str:
    share = count(read, "sample")
    if total is not None:
        share = f"all {share}" if read == total else f"{read:,} of {count(total, 'sample')}"
    verdict = {0: "none is bad", 1: "1 is bad"}.get(bad, f"{bad:,} are bad")
    if earlier and not bad:
        verdict += f" of the {read - earlier:,} read now, and none was of those read earlier"
    return f"Read {share}; {verdict}."


def _text(findings: list[Finding], closing: str, caveats: list[str]) -> str:
    parts = [found.text for found in findings[:_MOST_GROUPS]]
    if len(findings) > _MOST_GROUPS:
        parts.append(
            f"There are {count(len(findings) - _MOST_GROUPS, 'more cause')}; --csv lists all."
        )
    lines = [closing, *(f"  - caveat: {caveat}" for caveat in caveats)]
    return "\n\n".join([*parts, "\n".join(lines)])
