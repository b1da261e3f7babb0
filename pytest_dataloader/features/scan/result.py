"""What a user gets back from a scan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pytest_dataloader.model.result import Finding


@dataclass(frozen=True)
class BadSample:
    #: In a stream, its position.
    index: Any
    code: str
    cause: str
    #: The files that were opened to read it.
    files: list[str] = field(default_factory=list)
    #: What `sample_id` calls it, if it was read.
    id: str | None = None
    #: Where its index leads through `Subset` and `ConcatDataset`, as an expression.
    record: str | None = None
    #: Its loader's name, where the source gives several.
    loader: str | None = None


@dataclass(frozen=True)
class Scan:
    #: None while the end of a stream has not been seen.
    total: int | None
    read: int
    complete: bool
    #: In the dataset's order.
    bad: list[BadSample] = field(repr=False)
    #: The bad samples again, grouped by cause.
    findings: list[Finding] = field(repr=False)
    #: The files that were opened for bad samples, and that no good one needs.
    files: list[str] = field(repr=False)
    caveats: list[str]
    #: What the command prints.
    text: str = field(repr=False)
    #: When the first and the last sample were read, in ISO 8601. None if no journal says so.
    read_from: str | None = field(default=None, repr=False, compare=False)
    read_until: str | None = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.bad
