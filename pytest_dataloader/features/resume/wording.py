"""Words a `resume-mismatch`: the stopping point, and what was repeated, skipped or raised."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.ledger import MOST_LISTED, Identity, compare
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.resume.comparison import Mismatch, keys, tell_apart
from pytest_dataloader.features.resume.messages import AS_SAVED, Division, Saved, SavePoint
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.ledger import ID, INDEX, Row

#: A finding shows no more samples in a line.
_MOST_SHOWN = 8
FOR_UNPICKLABLE = (
    "A checkpoint is a pickle, so put only plain values in the state: a file's name and "
    "offset, and not the file; a position, and not a generator or an iterator."
)
FOR_FAILED_LOAD = (
    "The unbroken run ended well, so loading the state leads to this. load_state_dict() is "
    "called on a new loader that has not been iterated, and must set up all that reading needs."
)
FOR_NEXT_EPOCH = (
    "The loaded position outlives its epoch. Set it back to the start when the epoch ends."
)
FOR_REPEATS = (
    "The saved position lags behind. Save that of the next sample to give, and move it on "
    "before the yield, since the state is taken while the generator waits there. A worker that "
    "has given its whole share must not save the position 0."
)
FOR_SHUFFLE = (
    "The order is not in the state, or the state changed after it was taken. Save the epoch, "
    "and the seed or the generator's state, beside the position, and return copies of them. "
    "Save only tensors and plain values, since torch.load refuses a generator itself. "
    "For a plain shuffle, give StatefulDataLoader shuffle=True and no sampler."
)
FOR_OTHER_NUMBERS = (
    "The state holds only for the numbers of workers and ranks that saved it, so resume with "
    "those. To be free of them, give the epoch one order that depends on neither, and deal it out "
    "batch by batch. Save how many of its samples the loops of all ranks have got. After loading, "
    "drop that many from the order, and only then divide the rest."
)


class Wording:
    def __init__(self, real: Trace, after: int, stop: SavePoint, division: Division) -> None:
        self._real, self._stop, self._division = real, stop, division
        self._point = f"after {count(after, 'batch', 'batches')}"
        if stop.epoch:
            self._point += f" ({stop.batches:,} into epoch {stop.epoch})"
        if division != AS_SAVED:
            self._point += f" with {division}"

    def _finding(
        self, sentence: str, rank: int | None, *parts: str | None, **facts: Any
    ) -> Finding:
        if self._real.others:
            # The finding's conditions count the ranks that saved the state.
            facts["rank"] = None if self._division.world_size else rank
        found = text.finding(
            "resume-mismatch", self._real, sentence, *parts, _stop=self._stop, **facts
        )
        if (loader := self._real.loader).sampler_with_state:
            found.evidence.append(f"The loader has no state, so {loader.state_holder} was saved.")
        if self._division != AS_SAVED:
            found.fixes = [FOR_OTHER_NUMBERS]
            found._no_script = "a script resumes only with the workers and ranks that saved"
        if self._division.world_size:
            found.evidence.append("Every rank loaded the state of rank 0.")
        elif self._division != AS_SAVED:
            found.without_workers = False
        return found

    def not_saved(self, saved: Saved, rank: int) -> Finding:
        assert saved.error
        sentence = f"state_dict() raised {saved.error.type}"
        shown, fix = text.traceback(saved.error), None
        if saved.culprits:
            sentence = f"{text.first_few([each.path for each in saved.culprits])} cannot be pickled"
            shown, fix = text.unpicklable(saved.culprits), FOR_UNPICKLABLE
        return self._finding(
            f"{self._point}, {sentence}",
            rank,
            shown,
            fixes=[fix],
            culprits=[each.path for each in saved.culprits],
            surfaced_as=text.headline(saved.error),
            _error=saved.error,
        )

    def not_resumed(self, resumed: Trace, cause: Finding) -> Finding:
        error = cause._error or (resumed.surfaced.error if resumed.surfaced else None)
        stopped = [*resumed.crashed, *resumed.stuck]
        what, shown = f"ended with a {cause.code}", None
        if stopped:
            shown = text.last_stack(stopped[0])
        elif error:
            what, shown = f"raised {error.type}", text.traceback(error)
            if self._division != AS_SAVED and not resumed.delivered and _is_deliberate(error):
                what = f"refuses the state: {text.headline(error)}"
        return self._finding(
            f"resumed {self._point}, the loader {what}",
            resumed.rank,
            shown,
            fixes=[FOR_FAILED_LOAD],
            surfaced_as=text.surfaced(resumed),
            _error=None if stopped else error,
        )

    def mismatch(self, found: Mismatch, rank: int | None) -> Finding:
        tally = _Tally(found)
        who = "the next epoch" if found.is_later else "the loader"
        named = tally.repeated or tally.skipped or tally.new
        return self._finding(
            f"resumed {self._point}, {who} {tally.summary()}",
            rank,
            tally.evidence(),
            fixes=[self._fix(found, tally)],
            indices=_names(named, INDEX),
            ids=_names(named, ID),
            surfaced_as="no error",
            basis="compared",
            _field=_telling_field(found),
        )

    def _fix(self, found: Mismatch, tally: _Tally) -> str:
        is_stream = self._real.loader.stream
        if found.is_later:
            return FOR_NEXT_EPOCH
        if tally.starts_again() or (found.whole and tally.surplus == len(found.before)):
            return _fix_for_restart(is_stream)
        if tally.repeated and tally.skipped:
            return FOR_SHUFFLE
        if tally.repeated or (tally.surplus > 0 and not tally.new):
            return FOR_REPEATS
        if tally.skipped or tally.surplus < 0:
            return _fix_for_gaps(is_stream)
        return FOR_SHUFFLE


def _is_deliberate(error: ErrorInfo) -> bool:
    """Whether a `raise` or an `assert` made the error, and not an operation that failed."""
    lines = [linecache.getline(frame.file, frame.line) for frame in error.frames[-1:]]
    return error.type == "AssertionError" or any(line.split()[:1] == ["raise"] for line in lines)


def _telling_field(found: Mismatch) -> str | None:
    """A reproducer sees no index, so it needs a field or an id that shows the difference too."""
    if found.is_later or not found.fields:
        return None
    fields = found.fields
    if fields[0] in (ID, INDEX):
        name, unbroken = fields[0], found.before + found.want
        by_name = {evidence.digest(row, name): row for row in unbroken}
        twins = [
            (by_name[evidence.digest(row, name)], row)
            for row in found.got
            if evidence.digest(row, name) in by_name
        ]
        fields = [
            field
            for field in (twins[0][0].fields if twins else ())
            if all(
                evidence.digest(one, field) == evidence.digest(other, field) for one, other in twins
            )
        ]
    differing = (each for each in fields if keys(found.want, [each]) != keys(found.got, [each]))
    return next(differing, "sample_id(sample)" if found.fields[0] == ID else None)


def _names(rows: Sequence[Row], name: str) -> list[Any]:
    return [row.name(name) for row in rows[:MOST_LISTED] if name in row]


class _Tally:
    """What a resumed run repeated and skipped, and what it gave that no unbroken run did."""

    def __init__(self, found: Mismatch) -> None:
        self._found, self._fields = found, found.fields
        self.surplus = len(found.got) - len(found.want)
        self.repeated: list[Row] = []
        self.skipped: list[Row] = []
        self.new: list[Row] = []
        # Fields with few values, such as a label, show a difference but name no sample.
        self._is_exact = bool({ID, INDEX} & set(self._fields)) or tell_apart(
            found.before + found.want, self._fields
        )
        if not self._is_exact:
            return
        known = set(self._keys(found.before + found.want))
        counts = compare(found.got, found.want, Identity(self._fields))
        for row in self._last(found.got, counts.have - counts.want):
            (self.repeated if self._keys([row])[0] in known else self.new).append(row)
        self.skipped = self._last(found.want, counts.lost)
        if not found.whole and self.surplus >= 0:
            self._leave_out_the_edge()

    def _counted(self, many: int) -> str:
        """A batch that cannot be taken apart stands for its samples."""
        first = (self._found.want or self._found.got)[0]
        if any(field.startswith("batch") for field in first.fields):
            return count(many, "batch", "batches")
        return count(many, "sample")

    def _keys(self, rows: Sequence[Row]) -> list[int]:
        return keys(rows, self._fields)

    def _last(self, rows: Sequence[Row], wanted: Counter[int]) -> list[Row]:
        """In order, the last rows with each key, as many as are wanted."""
        left, chosen = wanted.copy(), []
        for row, key in zip(reversed(rows), reversed(self._keys(rows)), strict=True):
            left[key] -= 1
            if left[key] >= 0:
                chosen.append(row)
        return chosen[::-1]

    def _leave_out_the_edge(self) -> None:
        """Where both runs were cut short, one that lags has not yet come to the other's last."""
        found = self._found
        if self.repeated and not self.new:
            late = {id(row) for row in found.want[len(found.want) // 2 :]}
            if self.starts_again() or all(id(row) in late for row in self.skipped):
                self.skipped = []
        elif self.skipped and len(self.new) < len(found.got):
            self.new = []

    def starts_again(self) -> bool:
        """Whether the resumed run gave the epoch from its first sample on."""
        before, got = self._found.before, self._found.got
        head = before[: len(got)]
        same = Counter(self._keys(head)) == Counter(self._keys(got[: len(head)]))
        return self._is_exact and bool(head) and same

    def summary(self) -> str:
        parts = []
        if self.repeated:
            parts.append(f"repeats {self._counted(len(self.repeated))}")
        if self.skipped:
            parts.append(f"skips {self._counted(len(self.skipped))}")
        if self.new:
            parts.append(f"gives {self._counted(len(self.new))} that the unbroken run did not")
        if parts:
            return " and ".join(parts)
        if self.surplus:
            return (
                f"{'repeats' if self.surplus > 0 else 'skips'} {self._counted(abs(self.surplus))}"
            )
        return "gives the rest in another order" if self._is_exact else "gives other samples"

    def evidence(self) -> str:
        found = self._found
        numbers = (
            f"{self._counted(len(found.got))} came, and {len(found.want):,} in an unbroken run"
        )
        if not self._fields:
            return text.block(f"{numbers}.", "No field tells which; `sample_id` would name them.")
        pairs = enumerate(zip(self._keys(found.want), self._keys(found.got), strict=False))
        shorter = min(len(found.want), len(found.got))
        at = next((position for position, (one, other) in pairs if one != other), shorter)
        lines = {
            "unbroken": found.want[at:],
            "resumed": found.got[at:],
            "repeated": self.repeated,
            "skipped": self.skipped,
        }
        fields = self._fields[: evidence.EXAMPLES]
        # A number or a text says more in a line than an array does.
        rows = found.want or found.got
        short = [name for name in fields if _is_short(rows[0], name)]
        fields = short if tell_apart(rows, short) else fields
        beside = {"unbroken": lines["resumed"], "resumed": lines["unbroken"]}
        title = f"{', '.join(fields)}, from the first sample that differs:"
        if found.in_any_order:
            del lines["unbroken"], lines["resumed"]
            title = f"{', '.join(fields)}, over the rest of the epoch in any order:"
        return text.block(
            title,
            *(
                f"  {name:9} {_show(rows, fields, beside.get(name, []))}"
                for name, rows in lines.items()
                if rows or name in ("unbroken", "resumed")
            ),
        )


def _is_short(row: Row, field: str) -> bool:
    return field not in row.fields or row.fields[field].kind != "array"


def _show(rows: Sequence[Row], fields: Sequence[str], beside: Sequence[Row]) -> str:
    if not rows:
        return "(the epoch ends)"
    is_short = len(fields) == 1 and _is_short(rows[0], fields[0])
    most = _MOST_SHOWN if is_short else evidence.EXAMPLES
    pairs = zip(rows[:most], [*beside[:most], *rows[len(beside) : most]], strict=False)
    shown = [" ".join(_value(row, field, other) for field in fields) for row, other in pairs]
    if len(rows) > most:
        shown.append("...")
    return ", ".join(shown)


def _value(row: Row, field: str, beside: Row) -> str:
    if (name := row.name(field)) is not None:
        return text.clip(str(name), 60)
    if field not in row.fields:
        return "(none)"
    return row.fields[field].shown_beside(beside.fields.get(field))


def _fix_for_restart(is_stream: bool) -> str:
    holder = "dataset" if is_stream else "sampler"
    return text.fix(
        f"The epoch starts again, so the position is not saved, or is cleared after it is "
        f"loaded. The {holder}'s __iter__ runs after load_state_dict(), and so does set_epoch(). "
        "Start from the loaded position, and clear it only at the epoch's end:",
        text.code(
            "while self.position < len(rows):",
            "    self.position += 1",
            "    yield rows[self.position - 1]",
            "self.position = 0",
        ),
    )


def _fix_for_gaps(is_stream: bool) -> str:
    if is_stream:
        return (
            "The state counts samples that were read and not yet given. Save those that wait "
            "in a buffer too, or save the position of the oldest of them."
        )
    return (
        "The saved position runs ahead, as a sampler's does while batches are prefetched. "
        "Count the batches that the loop has got, or let StatefulDataLoader save the sampler, and "
        "return a copy of its state."
    )
