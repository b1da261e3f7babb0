"""Makes a scan's result from its journals, which it may follow while they grow."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.scan import Scan
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.coverage import Coverage
from pytest_dataloader.protocol.journal import Entry, Header, Journal, Stretch
from pytest_dataloader.scanning import groups
from pytest_dataloader.scanning.odd import Norms
from pytest_dataloader.scanning.tally import Found, Tally, new_entries

#: The text shows the largest groups. The lists and the JSON have every sample.
_MOST_GROUPS = 20


class Summary:
    def __init__(self, journals: Sequence[Journal]) -> None:
        self._journals = journals
        self.header: Header | None = None
        self._first_name = ""
        self.tallies: list[Tally] = []

    def catch_up(self) -> None:
        for journal in self._journals:
            for stretch in journal.new_stretches():
                self._learn_header(journal)
                self.add(stretch)
            self._learn_header(journal)

    def _learn_header(self, journal: Journal) -> None:
        if journal.header is None or journal.header is self.header:
            return
        if self.header is None:
            self.header, self._first_name = journal.header, journal.name
            self.tallies = [Tally(part) for part in journal.header.parts]
        elif difference := journal.header.difference(self.header):
            raise UsageError(
                f"{journal.name} is not of the same scan as {self._first_name}: {difference}"
            )

    def add(self, stretch: Stretch) -> None:
        self.tallies[stretch.part].add(stretch)

    @property
    def read(self) -> int:
        return sum(tally.coverage.read for tally in self.tallies)

    @property
    def failed(self) -> int:
        return sum(tally.coverage.failed for tally in self.tallies)

    def result(self, ignore: Collection[str], caveats: Iterable[str] = ()) -> Scan:
        found: list[Found] = []
        findings: list[Finding] = []
        notes = list(caveats)
        for number, tally in enumerate(self.tallies):
            norms = Norms(tally.traits)
            notes += [*_why_partly_read(tally), *norms.caveats()]
            own = [*tally.failed, *self._odd_samples(number, norms)]
            own.sort(key=lambda each: each.position)
            kept = [each for each in own if each.sample.code not in ignore]
            if len(kept) < len(own):
                notes.append(f"{count(len(own) - len(kept), 'bad sample')} ignored")
            found += kept
            findings += groups.findings_of(kept, tally.part, gave_no_sample=tally.gave_no_sample)
        totals = [tally.total for tally in self.tallies if tally.total is not None]
        total = sum(totals) if totals and len(totals) == len(self.tallies) else None
        bad = [each.sample for each in found]
        said = _text(findings, _closing_line(self.read, total, len(bad)), notes)
        files = self._files_of_only(found)
        return Scan(total, self.read, self.read == total, bad, findings, files, notes, said)

    def _entries(self, part: int) -> Iterator[tuple[Stretch, int, Entry]]:
        """The journals are read again, since the good samples are not kept."""
        seen = Coverage()
        for journal in self._journals:
            for stretch in journal.from_the_start().new_stretches():
                if stretch.part == part:
                    for position, entry in new_entries(stretch, seen):
                        yield stretch, position, entry

    def _odd_samples(self, part: int, norms: Norms) -> Iterator[Found]:
        if not norms.are_ever_broken:
            return
        breach = functools.lru_cache(maxsize=256)(norms.breach)
        for stretch, position, entry in self._entries(part):
            if entry.outline is not None and (cause := breach(stretch.traits_in(entry.outline))):
                sample = self.tallies[part].bad_sample(position, entry, "odd-sample", cause)
                yield Found(position, sample)

    def _files_of_only(self, found: list[Found]) -> list[str]:
        """Users delete these, so a file of labels that every read opens must not be among them."""
        files = dict.fromkeys(file for each in found for file in each.sample.files)
        bad = {(each.sample.loader, each.position) for each in found}
        for number, tally in enumerate(self.tallies if files else ()):
            for _, position, entry in self._entries(number):
                if (tally.part.label, position) not in bad:
                    for file in entry.files or ():
                        files.pop(file, None)
        return list(files)


def _why_partly_read(tally: Tally) -> Iterator[str]:
    name, coverage = tally.part.label or "the dataset", tally.coverage
    if tally.gave_no_sample and coverage.read != tally.total:
        tried = count(coverage.read, "sample")
        yield f"stopped early: every read of {name} failed, in {tried} tried"
    elif coverage.end == "stopped":
        yield f"{name} is a stream that cannot go on after item {coverage.read - 1:,}"


def _closing_line(read: int, total: int | None, bad: int) -> str:
    share = count(read, "sample")
    if total is not None:
        share = f"all {share}" if read == total else f"{read:,} of {count(total, 'sample')}"
    verdict = {0: "none is bad", 1: "1 is bad"}.get(bad, f"{bad:,} are bad")
    return f"Read {share}; {verdict}."


def _text(findings: list[Finding], closing: str, caveats: list[str]) -> str:
    parts = [found.text for found in findings[:_MOST_GROUPS]]
    if len(findings) > _MOST_GROUPS:
        parts.append(
            f"There are {count(len(findings) - _MOST_GROUPS, 'more cause')}; --csv lists all."
        )
    lines = [closing, *(f"  - caveat: {caveat}" for caveat in caveats)]
    return "\n\n".join([*parts, "\n".join(lines)])
