"""What a user gets back from a cell."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.places import ErrorInfo, Place
from pytest_dataloader.model.redaction import printable, redact
from pytest_dataloader.model.units import count

#: The JSON report has all of a script's dropped files.
_NAMED_FILES = 8
_PROSE = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)


@dataclass(frozen=True)
class Reproducer:
    path: str
    kind: str
    verified: bool
    #: Why it is not verified, or how often a flaky fault occurs.
    note: str | None = None


@dataclass(frozen=True)
class Claim:
    """How a reproducer shows a fault that raises nothing: what would hold without the fault.

    Its code may call `load(workers)`, which gives a list of batches for each epoch. Each batch is
    a list of the finding's `_field` in its samples. With `measure`, it gives that for each epoch.
    """

    lines: tuple[str, ...]
    condition: str
    message: str
    #: An expression that runs one epoch. It may use `loader`, and `{batches}` for what to iterate.
    measure: str | None = None
    #: The functions and the import lines that all this code needs.
    helpers: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    #: Lines for after the assertion.
    afterwards: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tried:
    """An experiment: the failed run again, with one thing changed."""

    change: str
    #: What came of it, in words.
    outcome: str
    #: Whether the fault stayed. None if the run failed in another way, or was not finished.
    stayed: bool | None
    #: The arguments of `DataLoader`, if the change is a setting that is offered as a fix.
    offered: dict[str, Any] | None = None


@dataclass
class Finding:
    """A fault. It is put into words only when `text` is read.

    In each paragraph, a line that begins with a space is shown as it is, and any other is wrapped.
    """

    code: str
    #: One sentence that says what is wrong.
    headline: str
    #: Paragraphs that show it.
    evidence: list[str] = field(default_factory=list)
    #: Each is one thing to do, with its code.
    fixes: list[str] = field(default_factory=list)
    #: Paragraphs that follow the fixes.
    notes: list[str] = field(default_factory=list)
    #: The cell and the rank in which it occurred, as in "fork, 2 workers, prefetch 2".
    conditions: str | None = None
    #: Where its code is explained.
    link: str | None = None
    indices: list[Any] = field(default_factory=list)
    worker: int | None = None
    #: What the training loop saw.
    surfaced_as: str | None = None
    #: Whether it also occurs with no workers. None where that is not known.
    without_workers: bool | None = None
    #: The objects at fault, as expressions such as `dataset.rng`.
    culprits: list[str] = field(default_factory=list)
    reproducer: Reproducer | None = None
    #: "observed": plain torch fails too. "compared": runs differ. "predicted": it was simulated
    #: or estimated.
    basis: str = "observed"
    #: The files that were opened for the sample at fault.
    files: list[str] = field(default_factory=list)
    #: What `sample_id` calls the samples at fault.
    ids: list[str] = field(default_factory=list)
    #: Under `world_size`: the rank at fault. None where the fault lies between the ranks.
    rank: int | None = None
    tried: list[Tried] = field(default_factory=list)
    #: The conclusion that follows from `tried`.
    cause: str | None = None
    #: It was raised by `sample_id` or `each_sample`, so the plain loop does not meet it.
    _in_hooks: bool = field(default=False, repr=False)
    #: It shows only when the ranks are compared with each other.
    _between_ranks: bool = field(default=False, repr=False)
    #: It rests on the ranks' samplers and datasets, and not on a count of what they read.
    _is_divided_twice: bool = field(default=False, repr=False)
    _error: ErrorInfo | None = field(default=None, repr=False)
    #: Whether the original traceback of `_error` reached the training loop.
    _reached: bool = field(default=False, repr=False)
    #: The sampler's request for the batch at fault.
    _request: Any = field(default=None, repr=False)
    _place: Place | None = field(default=None, repr=False)
    #: For a fault that a comparison found: the number of its loader, which may not be the last.
    _loader: int | None = field(default=None, repr=False)
    #: A dead process's exit code.
    _status: int | None = field(default=None, repr=False)
    #: The sample's field that shows a silent fault.
    _field: str | None = field(default=None, repr=False)
    #: Where a run was stopped and resumed: the epoch, and the batches of it that had come.
    _stop: tuple[int, int] | None = field(default=None, repr=False)
    _claim: Claim | None = field(default=None, repr=False)
    _generators: list[str] = field(default_factory=list, repr=False)
    #: Healthy code shows this pattern too, so a look that nobody asked for makes it a caveat.
    _may_be_meant: bool = field(default=False, repr=False)
    #: Why no script could show it.
    _no_script: str | None = field(default=None, repr=False)
    #: The run itself does not show why it failed, so experiments look for the cause.
    _needs_cause: bool = field(default=False, repr=False)
    #: The fixes that are settings, with their arguments. Each stays only if it holds when run.
    _proposals: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    #: Its fixes are short, and any one of them is enough.
    _offers_choices: bool = field(default=False, repr=False)
    #: What wrote its fixes, if they seed generators.
    _seeding: Any = field(default=None, repr=False)

    @property
    def first_line(self) -> str:
        conditions = f" ({self.conditions})" if self.conditions else ""
        return printable(redact(f"{self.code}: {self.headline}{conditions}"))

    @property
    def text(self) -> str:
        """All that the user sees."""
        fixes = [f"Fix: {fix}" for fix in self.fixes]
        if self._offers_choices:
            choices = (f"- {fix}".replace("\n", "\n  ") for fix in self.fixes)
            fixes = ["Fix, any one of:", textwrap.indent("\n".join(choices), "  ")]
        link = [f"Manual: {self.link}"] if self.link else []
        experiments = filter(None, [_table(self.tried), self.cause])
        paragraphs = map(_worded, [*self.evidence, *experiments, *fixes, *self.notes, *link])
        return "\n\n".join([self.first_line, *paragraphs])


def _table(tried: list[Tried]) -> str | None:
    if not tried:
        return None
    width = max(len(each.change) for each in tried)
    rows = (f"  {each.change:{width}}  {each.outcome}" for each in tried)
    return "\n".join(["Tried:", *rows])


def _worded(paragraph: str) -> str:
    lines = printable(redact(paragraph)).split("\n")
    return "\n".join(line if line.startswith(" ") else _PROSE.fill(line) for line in lines)


@dataclass(frozen=True)
class SharedMemory:
    backend: str
    limit: int | None
    peak: int
    #: Pairs of seconds into the run and bytes in use.
    timeline: list[tuple[float, int]] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class ProcessMemory:
    #: None for the trainer.
    worker: int | None
    uss: int
    pss: int
    gained: int | None


@dataclass(frozen=True)
class Memory:
    limit: int | None
    #: The container's total. It is measured only under a `memory` limit.
    peak: int | None
    processes: list[ProcessMemory]


@dataclass(frozen=True)
class LoaderRun:
    """One of the loaders that a run iterated."""

    #: Its name in the source, or else its class.
    name: str
    built_at: str | None
    batches: int
    workers: int
    start: str

    def __str__(self) -> str:
        where = f" at {self.built_at}" if self.built_at else ""
        return f"{self.name}{where} gave {count(self.batches, 'batch', 'batches')}"


@dataclass
class Result:
    """One cell's run."""

    cell: Cell
    batches: int
    seconds: float
    shm: SharedMemory
    memory: Memory
    findings: list[Finding] = field(default_factory=list)
    #: Findings whose code is in the `ignore` setting.
    ignored: list[Finding] = field(default_factory=list)
    #: What weakens a pass.
    caveats: list[str] = field(default_factory=list)
    #: In a spawn cell: "warm" if the verdict is that of warm workers, and else "cold".
    spawn: str | None = None
    nodeid: str | None = None
    steps: list[Any] = field(default_factory=list, repr=False)
    kept: list[Any] = field(default_factory=list, repr=False)
    loaders: list[LoaderRun] = field(default_factory=list)
    #: "fork" or "fresh".
    trainer: str = "fork"
    #: Under `confirm`: "agrees", "disagrees", or "unable" where it could not run the cell.
    referee: str | None = None
    #: The trainers that ran. `batches`, `steps` and `kept` are rank 0's, or the faulty rank's.
    world_size: int = 1
    #: For a script that was ended before its own end: where, and what it never reached.
    stopped: str | None = None
    #: The files that a script wrote or removed, and that are as they were.
    dropped: list[str] = field(default_factory=list)
    #: What was tried after the cell had passed, though no setting asked for it.
    looks: list[str] = field(default_factory=list)
    #: Why a cell that was to be warm is cold, unless it only confirmed a failure.
    why_cold: str | None = None
    #: Why this cell means nothing for the loader. It has run all the same, and found nothing.
    skipped: str | None = None
    _strict: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        return not self.findings and not (self._strict and self.caveats)


def script_notes(stopped: str | None, dropped: list[str]) -> list[str]:
    """Lines that tell how far a script came, and which of its files were dropped."""
    notes = [stopped] if stopped else []
    if dropped:
        names = ", ".join(dropped[:_NAMED_FILES])
        if rest := dropped[_NAMED_FILES:]:
            names += f" and {len(rest):,} more"
        notes.append(f"changes to these files were dropped: {names} (writes=keep keeps them)")
    return notes


class LoaderFailure(AssertionError):
    """A cell has a finding, or a caveat under `strict`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        if self.result.findings:
            return "\n\n".join(finding.text for finding in self.result.findings)
        caveats = "".join(f"\n  - {caveat}" for caveat in self.result.caveats)
        return f"strict: the run ({self.result.cell}) passed only with caveats\n{caveats}"
