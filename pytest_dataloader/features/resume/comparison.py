"""Compares the samples that reached the loop in a resumed run with those of an unbroken one.

A loader that resumes reads samples that it never hands over, so its fetches are no guide. Each
batch that the loop got is matched with the fetch that made it, which knows its samples, indices
and ids. Where a wrapper changes the batches, their own rows stand in for the samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_dataloader.checks import ledger, text
from pytest_dataloader.checks.evidence import ENOUGH, FEWEST, Inconclusive
from pytest_dataloader.checks.ledger import Identity, compare
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.resume.messages import Delivered
from pytest_dataloader.protocol.ledger import ID, INDEX, Row
from pytest_dataloader.protocol.samples import Fingerprints, Samples

Key = tuple[object, ...]


def keys(rows: Sequence[Row], fields: Sequence[str]) -> list[int]:
    return Identity(fields).keys(rows) if fields else [0] * len(rows)


def tell_apart(rows: Sequence[Row], fields: Sequence[str]) -> bool:
    return Identity(fields).tells_apart(rows)


@dataclass(frozen=True)
class Epoch:
    batches: list[list[Row]]
    #: The loader ended it, and not the `batches` setting.
    whole: bool

    def rows(self, start: int = 0, end: int | None = None) -> list[Row]:
        """Of these batches."""
        return [row for batch in self.batches[start:end] for row in batch]


class SamplesRead:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        #: The samples of each batch by its content, or None where several fetches fit it.
        self._made: dict[Key, list[Row] | None] = {}
        for fetch in trace.samples:
            if fetch.batch:
                rows, content = _rows_in(fetch), _content(fetch.batch)
                if _named(self._made.setdefault(content, rows) or []) != _named(rows):
                    self._made[content] = None
        #: Whether the samples of every batch are known.
        self.is_matched = all(self._made.get(_content(each.batch)) for each in trace.all(Delivered))
        # What was read of a foreign loader is whole batches, and their rows tell more.
        self.is_matched &= not trace.loader.foreign

    def epoch(self, number: int, matched: bool) -> Epoch:
        """Runs that are compared must agree on `matched`, since it decides the fields' names."""
        if matched and not self.is_matched:
            raise Inconclusive("the batches of a reference run could not be told apart")
        batches = []
        for each in self._trace.all(Delivered):
            if each.epoch == number and matched:
                batches.append(self._made[_content(each.batch)] or [])
            elif each.epoch == number:
                batches.append([Row(fields) for fields in each.rows or [each.batch]])
        cut = any(each.cut_short for each in self._trace.passes if each.epoch == number)
        return Epoch(batches, whole=not cut)


def _named(rows: Sequence[Row]) -> list[object]:
    return [(row.fields, row.index, row.id) for row in rows]


def _content(batch: Fingerprints) -> Key:
    return tuple(fingerprint.digest for fingerprint in batch.values())


def _rows_in(fetch: Samples) -> list[Row]:
    unknown = [None] * len(fetch.samples)
    indices, ids = (
        each if len(each) == len(unknown) else unknown for each in (fetch.indices, fetch.ids)
    )
    return list(map(Row, fetch.samples, indices, ids))


# Decides whether one rank's resumed run went on as its unbroken run did.
#
# Noise may come out differently after a resume, so only what identifies a sample is compared. Which
# fields do that is learnt from other unbroken runs, and those are made only once something differs.
# A difference that a healthy loader could show is a `Doubt`, which becomes a caveat.


#: Gives the same epoch of another unbroken run, by its number and whether it is perturbed.
Others = Callable[[int, bool], Epoch]
#: A length that is random may repeat by chance, but hardly in this many other runs.
_RUNS_FOR_A_LENGTH = 3


@dataclass(frozen=True)
class Mismatch:
    #: The samples of the epoch before the stop, those that should follow, and those that did.
    before: list[Row]
    want: list[Row]
    got: list[Row]
    #: What tells them apart. With none, only their number is known to be wrong.
    fields: list[str]
    #: Both runs reached the epoch's end.
    whole: bool
    #: The epoch is the one after that of the stop.
    is_later: bool = False
    #: The samples may come in any order, as with another number of workers or ranks.
    in_any_order: bool = False


@dataclass(frozen=True)
class Doubt:
    #: It completes "after resuming, ...".
    words: str


Verdict = Mismatch | Doubt | None


def _in_one_order(one: Epoch, other: Epoch, fields: Sequence[str]) -> bool:
    left, right = keys(one.rows(), fields), keys(other.rows(), fields)
    if one.whole or other.whole:
        return left == right
    return left[: len(right)] == right[: len(left)]


def _stable(one: Epoch, other: Epoch) -> list[str]:
    """The fields that two unbroken runs agree on: in another order, or else in the same."""
    rows, other_rows = one.rows(), other.rows()
    fields = ledger.varying(rows, INDEX)
    ordered = [field for field in fields if _in_one_order(one, other, [field])]
    shuffled = []
    for field in fields:
        # A field with few values, such as a coin's toss, has the same counts by chance.
        is_rich = len(set(keys(rows, [field]))) >= min(ENOUGH, max(FEWEST, len(rows)))
        if (
            field not in ordered
            and is_rich
            and ledger.is_stable(rows, other_rows, field, whole=True)
        ):
            shuffled.append(field)
    return shuffled or ordered


class ResumeComparison:
    """The rest of the epoch in which the run stopped."""

    def __init__(
        self, unbroken: Epoch, resumed: Epoch, done: int, others: Others, in_order: bool
    ) -> None:
        self._unbroken, self._resumed = unbroken, resumed
        self._others, self._in_order = others, in_order
        self._rows = unbroken.rows()
        self._before, self._want, self._got = (
            unbroken.rows(0, done),
            unbroken.rows(done),
            resumed.rows(),
        )
        self._whole = unbroken.whole and resumed.whole
        if not unbroken.whole:
            self._got = self._got[: len(self._want)]
            if not resumed.whole:
                self._want = self._want[: len(self._got)]
        self._same_number = len(self._want) == len(self._got)
        self._fields = ledger.varying(self._rows, INDEX)
        self._content = [field for field in self._fields if field not in (ID, INDEX)]
        self._agreeing = [field for field in self._fields if self._agrees([field])]

    def _agrees(self, fields: Sequence[str]) -> bool:
        return keys(self._want, fields) == keys(self._got, fields)

    def _mismatch(self, fields: list[str]) -> Mismatch:
        return Mismatch(self._before, self._want, self._got, fields, self._whole)

    def verdict(self) -> Verdict:
        if self._same_number and self._agreeing == self._fields:
            if self._fields or not self._want:
                return None
            return Doubt("only the samples' number was compared, since nothing tells them apart")
        if self._unbroken.whole and not self._want and self._is_a_new_epoch():
            return Doubt(
                "a whole epoch came, which is right only if the loop counts it as the next"
            )
        if not (self._in_order or self._whole):
            return Doubt("other samples came, as they may with in_order=False; set batches=all")
        stable = _stable(self._unbroken, self._others(1, True))
        differing = [field for field in stable if field not in self._agreeing]
        # The right indices may still lead to the wrong records.
        if tell_apart(self._rows, [field for field in self._agreeing if field != INDEX]):
            return self._changed(differing) if differing else None
        if differing:
            return self._by_fields(differing)
        if tell_apart(self._rows, self._agreeing):
            # An index names the same record in every run, unless the dataset is split at random.
            is_moved = self._count_repeats(self._content) >= FEWEST
            return self._changed(self._content) if is_moved else None
        return self._where_all_is_random()

    def _is_a_new_epoch(self) -> bool:
        """A state from an epoch's end may resume to the next epoch, as well as to an empty one."""
        if not self._resumed.whole or len(self._got) == len(self._rows):
            return True
        # Another shuffle may fill one batch more or less.
        batches = len(self._resumed.batches)
        return batches > 1 and abs(batches - len(self._unbroken.batches)) <= 1

    def _changed(self, fields: list[str]) -> Doubt:
        return Doubt(
            f"the right samples seem to come, but with other values in {text.first_few(fields)}; "
            "`sample_id` settles that"
        )

    def _by_fields(self, differing: list[str]) -> Verdict:
        names = [field for field in differing if field in (ID, INDEX)]
        fields = names or differing
        counts = compare(self._got, self._want, Identity(fields))
        if counts.have == counts.want:
            if self._in_order and _in_one_order(self._unbroken, self._others(1, False), fields):
                return self._mismatch(fields)
            return Doubt("the right samples came in another order, as they do in every run")
        if self._same_number and not names and self._may_be_noise(fields):
            return self._changed(fields)
        return self._mismatch(fields)

    def _may_be_noise(self, fields: list[str]) -> bool:
        """Noise that is rare, or from a generator in a local variable, passes for stable."""
        known = set(keys(self._rows, fields))
        pairs = zip(self._want, self._got, strict=True)
        wrong = [(want, got) for want, got in pairs if keys([want], fields) != keys([got], fields)]
        misplaced = sum(key in known for key in keys([got for _, got in wrong], fields))
        if 2 * misplaced >= len(wrong):
            return bool(self._agreeing) and not tell_apart(self._rows, fields)
        if self._agreeing or 2 * len(wrong) < len(self._want):
            return True
        return all(_looks_like_noise(wrong, field) for field in fields)

    def _where_all_is_random(self) -> Verdict:
        """What differs also does so between unbroken runs, so only the plainest signs count."""
        for name in (ID, INDEX):
            is_wrong = name in self._fields and name not in self._agreeing
            if is_wrong and (
                self._is_shifted(name) or self._repeats([name], self._others(1, True))
            ):
                return self._mismatch([name])
        content = self._content
        if self._count_repeats(content) >= FEWEST:
            # The dataset's own generator may decide the data, and have been seeded again.
            other = self._others(1, False)
            if _in_one_order(self._unbroken, other, content) and self._repeats(content, other):
                return self._mismatch(content)
        if not self._same_number and _has_fixed_length(self._unbroken, self._others):
            return self._mismatch([])
        remedy = "give a `sample_id`" if self._unbroken.whole else "set batches=all"
        if ID in self._fields or INDEX in self._fields:
            remedy = "seed their choice" if self._unbroken.whole else remedy
        return Doubt(f"other samples came, as they do in every run; to compare them, {remedy}")

    def _is_shifted(self, name: str) -> bool:
        """Whether the resumed run has the unbroken one's order, from another place in it."""
        head, order = keys(self._got[:ENOUGH], [name]), keys(self._rows, [name])
        if len(set(head)) < ENOUGH or head == keys(self._want[:ENOUGH], [name]):
            return False
        return any(order[at : at + ENOUGH] == head for at in range(len(order)))

    def _count_repeats(self, fields: list[str]) -> int:
        return len(set(keys(self._before, fields)) & set(keys(self._got, fields)))

    def _repeats(self, fields: list[str], other: Epoch) -> bool:
        """Whether samples from before the stop came again, though no unbroken run repeats any."""
        unbroken = (compare(rows, None, Identity(fields)) for rows in (self._rows, other.rows()))
        return not any(each.extra for each in unbroken) and self._count_repeats(fields) >= FEWEST


def _has_fixed_length(unbroken: Epoch, others: Others) -> bool:
    runs = (others(number + 1, True) for number in range(_RUNS_FOR_A_LENGTH))
    length = len(unbroken.rows())
    return all(run.whole == unbroken.whole and len(run.rows()) == length for run in runs)


def _looks_like_noise(pairs: Sequence[tuple[Row, Row]], field: str) -> bool:
    """Whether it holds fractions, or kept most of its first values. Shifted tokens do neither."""
    kept = total = 0
    for want, got in pairs:
        if field not in want.fields or field not in got.fields:
            continue
        one, other = want.fields[field], got.fields[field]
        heads = [each.shown.removesuffix(", ...]").split(", ") for each in (one, other)]
        if one.kind != "text" and any("." in value for value in heads[1]):
            return True
        kept += sum(left == right for left, right in zip(*heads, strict=False))
        total += len(heads[0])
    return 2 * kept >= total


def next_epoch(unbroken: Epoch, resumed: Epoch, others: Others) -> Verdict:
    """Its shuffle need not be the unbroken run's, so only samples lost or gained are a fault."""
    want, got = unbroken.rows(), resumed.rows()
    if not unbroken.whole or len(want) == len(got) or not _has_fixed_length(unbroken, others):
        return None
    stable = _stable(unbroken, others(1, True))
    fields = [field for field in stable if field in (ID, INDEX)] or stable
    counts = compare(got, want, Identity(fields))
    if fields and counts.lost and (counts.extra or counts.strays):
        return Doubt(f"the next epoch had {len(got):,} samples, and not {len(want):,}")
    return Mismatch([], want, got, fields, resumed.whole, is_later=True)
