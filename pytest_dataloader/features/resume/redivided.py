"""Compares the rest of an epoch that was resumed with another number of workers or ranks.

The samples may come in any order and on any rank, so all ranks are counted together. A difference
is a fault only if an unbroken run with the new numbers holds the same samples as the first run.
That leaves out noise, fields that name a worker, and data that follows the numbers themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_dataloader.checks import evidence, ledger
from pytest_dataloader.checks.ledger import Identity, compare
from pytest_dataloader.checks.ranks import splits
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.resume.comparison import (
    Doubt,
    Mismatch,
    SamplesRead,
    Verdict,
    keys,
    tell_apart,
)
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.ledger import ID, INDEX, Row


@dataclass(frozen=True)
class GroupEpoch:
    """One epoch of all the ranks of a run."""

    trace: Trace
    #: What the loops got up to the stop, and after it.
    before: list[Row]
    after: list[Row]
    whole: bool
    #: Every rank gave as many samples as every other.
    is_even: bool

    @classmethod
    def of(cls, trace: Trace, number: int, matched: bool, done: int = 0) -> GroupEpoch:
        ranks = [SamplesRead(rank).epoch(number, matched) for rank in trace.group]
        return cls(
            trace,
            before=[row for rank in ranks for row in rank.rows(0, done)],
            after=[row for rank in ranks for row in rank.rows(done)],
            whole=all(rank.whole for rank in ranks),
            is_even=len({len(rank.rows()) for rank in ranks}) == 1,
        )

    @property
    def rows(self) -> list[Row]:
        return self.before + self.after

    def may_pad(self, repeated: int, total: int) -> bool:
        is_evened = bool(self.trace.others) and self.is_even
        return not repeated or (is_evened and splits.is_padding(self.trace, repeated, total))

    def may_trim(self, lost: int, total: int) -> bool:
        is_evened = bool(self.trace.others) and self.is_even
        has_reason = is_evened or self.trace.loader.sampling.drop_last
        return not lost or (has_reason and splits.is_trimming(self.trace, lost, total))


class RedividedComparison:
    def __init__(
        self, unbroken: GroupEpoch, resumed: GroupEpoch, control: Callable[[], GroupEpoch]
    ) -> None:
        """`control` makes the unbroken run with the new numbers, and with another seed."""
        self._unbroken, self._resumed, self._control = unbroken, resumed, control
        # A stream's index is only a position in one worker's share.
        names = () if unbroken.trace.loader.stream else (INDEX,)
        self._fields = ledger.varying(unbroken.rows, *names)
        self._telling = [field for field in self._fields if tell_apart(unbroken.rows, [field])]

    def verdict(self) -> Verdict:
        unbroken, resumed = self._unbroken, self._resumed
        if not unbroken.whole:
            return self._by_repeats()
        identities = [[field] for field in self._telling] or [self._fields]
        if self._fields and resumed.whole and any(map(self._is_exact, identities)):
            return None
        if not unbroken.after and 2 * len(resumed.rows) > len(unbroken.rows):
            return Doubt(
                "a whole epoch came, which is right only if the loop counts it as the next"
            )
        if fields := self._identity():
            return self._by_fields(fields)
        numbers = f"{len(resumed.rows):,} samples came, and {len(unbroken.after):,} were left"
        remedy = "" if self._fields == [ID] else "; if that is noise, give a `sample_id`"
        return Doubt(
            f"{numbers}, but they were not compared, since unbroken runs with the two numbers "
            f"cannot be matched{remedy}"
        )

    def _mismatch(self, want: list[Row], fields: list[str]) -> Mismatch:
        before, resumed = self._unbroken.before, self._resumed
        return Mismatch(before, want, resumed.rows, fields, resumed.whole, in_any_order=True)

    def _is_exact(self, fields: Sequence[str]) -> bool:
        counts = compare(self._resumed.rows, self._unbroken.after, Identity(fields))
        return counts.have == counts.want

    def _identity(self) -> list[str]:
        """Fields that tell the samples apart, and are the same with the old and the new numbers."""
        control = self._control()
        for field in self._telling:
            if self._holds_the_same(control, [field]):
                return [field]
        together = [field for field in self._fields if self._holds_the_same(control, [field])]
        is_telling = tell_apart(self._unbroken.rows, together)
        return together if is_telling and self._holds_the_same(control, together) else []

    def _holds_the_same(self, control: GroupEpoch, fields: Sequence[str]) -> bool:
        """But for what either run repeats or drops to even out its ranks and batches."""
        counts = compare(control.rows, self._unbroken.rows, Identity(fields))
        total = len(counts.have | counts.want)
        missed = total - len(counts.have)
        return (
            control.whole
            and control.may_trim(missed, total)
            and control.may_pad(counts.extra.total(), total)
            and self._unbroken.may_trim(len(counts.strays), total)
        )

    def _by_fields(self, fields: list[str]) -> Verdict:
        unbroken, resumed = self._unbroken, self._resumed
        want = self._remaining(fields)
        counts = compare(resumed.rows, want, Identity(fields))
        # These may be what the unbroken run dropped at its end.
        new = len(compare(resumed.rows, unbroken.rows, Identity(fields)).strays)
        if not unbroken.may_trim(new, len(unbroken.rows) + new):
            return Doubt(f"{count(new, 'sample')} came that no unbroken run gave, as noise may")
        repeated = (counts.have - counts.want).total() - new
        lost, total = counts.lost.total(), len(want) + new
        is_rounded = resumed.may_pad(repeated, total) and resumed.may_trim(lost, total)
        if not (resumed.whole and is_rounded):
            return self._mismatch(want, fields)
        if repeated:
            return Doubt(f"padding repeats {count(repeated, 'sample')} to even out the ranks")
        if lost > new:
            return Doubt(f"its last round is not full, and drops {count(lost - new, 'sample')}")
        return None

    def _remaining(self, fields: list[str]) -> list[Row]:
        """Without the repeats that evened out the old number of ranks."""
        unbroken = self._unbroken
        counts = compare(unbroken.rows, None, Identity(fields))
        if not unbroken.may_pad(counts.extra.total(), len(counts.want)):
            return unbroken.after
        seen = set(keys(unbroken.before, fields))
        once = dict(zip(keys(unbroken.after, fields), unbroken.after, strict=True))
        return [row for key, row in once.items() if key not in seen]

    def _by_repeats(self) -> Verdict:
        """In an epoch that was cut short, a sample that has not come may yet come."""
        unbroken, got = self._unbroken, self._resumed.rows
        names = [field for field in self._telling if field in (ID, INDEX)]
        identity = Identity(names or [field for field in self._fields if field != INDEX])

        def repeats(rows: list[Row]) -> int:
            return compare(rows, None, identity).extra.total()

        if identity.fields and repeats(unbroken.before + got) >= evidence.FEWEST:
            if not (repeats(unbroken.rows) or repeats(self._control().rows)):
                fields, seen = list(identity.fields), set(identity.keys(unbroken.before))
                once = dict(zip(identity.keys(got), got, strict=True))
                want = [row for key, row in once.items() if key not in seen]
                return self._mismatch(want, fields)
        return Doubt("the epoch was not read to its end, so skipped samples would be missed")
