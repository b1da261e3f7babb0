"""Silent faults of iterable datasets, where each worker must find its own share."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..model.events import Prints, Samples
from ..model.plan import Experiment, Pass, Record
from ..model.result import Finding
from ..model.trace import Trace
from ..model.units import count
from . import evidence as ev
from . import mismatch, randomness, stale, text
from .identity import Identity, Key, mostly_distinct, overlap, stays_near, values

#: A reference run reads twice what the workers gave, within these bounds.
_LEAST, _MOST = 256, 4096
#: Fewer equal samples than this may be chance.
_FEWEST = 4
_SHARDING = (
    "info = torch.utils.data.get_worker_info()",
    "start, step = (info.id, info.num_workers) if info else (0, 1)",
    "yield from itertools.islice(records, start, None, step)",
)


def _has_ended(events: Sequence[Samples], processes: int = 1) -> bool:
    return len({event.place.worker for event in events if event.ended}) == processes


def _rows(events: Sequence[Samples]) -> list[Prints]:
    return [row for event in events for row in event.rows]


def check(real: Trace, lab: ev.Lab, caveats: list[str]) -> Iterator[Finding | None]:
    stream = _Stream(real, lab)
    yield stale.check(real, stream.reference, lab)
    yield stream.repeats_and_gaps()
    yield stream.shared_draws()
    yield stream.identical_workers()
    yield stream.frozen()
    caveats += stream.caveats


class _Stream:
    def __init__(self, real: Trace, lab: ev.Lab) -> None:
        self._real, self._lab = real, lab
        self._workers = range(real.loader.workers)
        self._events = ev.fetches(real, 0)
        self._got = ev.samples(self._events)
        self._shares = [ev.samples(ev.fetches(real, 0, worker)) for worker in self._workers]
        self._ended = _has_ended(self._events, len(self._workers))
        self._bound = min(max(_LEAST, 2 * len(self._got)), _MOST) if self._ended else _LEAST
        self._same = Experiment(real.loader.generators)
        self.reference = self._run([Pass(epoch) for epoch in ev.epochs_of(real) or [0]], self._same)
        self._first = ev.fetches(self.reference, 0)
        self._expected = ev.samples(self._first)
        self.caveats: list[str] = []

    def _run(self, passes: list[Pass], experiment: Experiment, start: str = "main") -> Trace:
        loader = self._real.loader
        record = Record(0, self._bound, batches=loader.custom_collate)
        batches = self._bound // (loader.batch_size or 1) + 2
        return self._lab.run(passes, record, experiment, start=start, batches=batches)

    @functools.cached_property
    def _second(self) -> list[Samples]:
        """A run with no workers in which all that is random comes out differently."""
        seed = self._real.plan.settings.seed + ev.OTHER_SEED
        return ev.fetches(self._run([Pass(0, seed=seed)], replace(self._same, perturb=True)), 0)

    def repeats_and_gaps(self) -> Finding | None:
        whole = _has_ended(self._first)
        if self._ended and whole and _multiset(self._got) == _multiset(self._expected):
            return None
        if not self._ended:
            self.caveats.append("the stream was not compared to its end, so gaps would be missed")
        whole = whole and _has_ended(self._second)
        identity = Identity.of(self._expected, ev.samples(self._second), whole=whole)
        if not identity.trusted:
            self.caveats.append(
                "no field identifies a sample of the stream, so repeats and gaps would be missed"
            )
            return None
        if not whole:
            return self._from_the_start(identity)
        if set(identity.keys(self._got)) <= set(identity.keys(self._expected)):
            return self._by_counts(identity, self._got, self._expected, slack=0)
        return self._regrouped() or self._other_content(identity)

    def _regrouped(self) -> Finding | None:
        """For a stream that packs its own batches, and may drop each worker's last one."""
        got, expected = _rows(self._events), _rows(self._first)
        identity = Identity.of(expected, _rows(self._second), whole=True)
        complete = all(event.rows for event in [*self._events, *self._first] if event.samples)
        if not (complete and identity.trusted and mostly_distinct(identity.keys(expected))):
            return None
        size = max(len(event.rows) for event in self._first)
        known = set(identity.keys(expected))
        if sum(key not in known for key in identity.keys(got)) >= size:
            return None
        return self._by_counts(identity, got, expected, slack=(size - 1) * len(self._workers))

    def _by_counts(
        self, identity: Identity, got: list[Prints], expected: list[Prints], slack: int
    ) -> Finding | None:
        have, want = Counter(identity.keys(got)), Counter(identity.keys(expected))
        extra = Counter({key: n for key, n in (have - want).items() if key in want})
        lost = want - have if self._ended else Counter()
        if not mostly_distinct(identity.keys(expected)):
            # Where main has repeats too, workers may rightly draw other ones.
            copies = have == Counter({key: n * len(self._workers) for key, n in want.items()})
            extra, lost = extra if copies else Counter(), Counter() if extra else lost
        examples = dict(zip(identity.keys(expected), expected, strict=True))
        counts = f"{count(len(got), 'sample')} arrived, and {len(expected):,} with no workers."

        def shown(keys: Counter[Key]) -> str:
            rows = [
                f"{ev.show(examples[key], identity.fields)}: "
                f"{count(have[key], 'time')}, not {want[key]}"
                for key in itertools.islice(keys, 3)
            ]
            return text.block(*rows)

        if extra:
            dropped = f" {lost.total():,} never arrived." if lost.total() > slack else ""
            sentence = f"the workers repeat {count(len(extra), 'sample')} of the stream"
            return self._finding(
                "duplicate-samples", sentence, identity, counts + dropped, shown(extra)
            )
        if lost.total() > slack:
            sentence = f"{count(lost.total(), 'sample')} of the stream never arrived"
            return self._finding("missing-samples", sentence, identity, counts, shown(lost))
        return None

    def _finding(self, code: str, sentence: str, identity: Identity, *evidence: str) -> Finding:
        handles = list(self._real.shared_offsets)
        shared = (
            f"{', '.join(handles)} was open before the fork, so the workers share its position. "
            "Open it in __iter__."
        )
        return text.finding(
            code,
            self._real,
            sentence,
            *evidence,
            shared if handles else None,
            "Fix: Every worker runs __iter__. Split the records between them once, with no "
            "overlap and no remainder:",
            text.code(*_SHARDING),
            culprits=handles or ["dataset.__iter__"],
            _field=identity.fields[0],
        )

    def _other_content(self, identity: Identity) -> Finding | None:
        """Samples that main never gave. Workers may rightly pack or number them differently."""
        known = set(identity.keys(self._expected))
        sure = bool(self._real.shared_offsets)
        if not sure and self._real.plan.cell.start != "fork":
            forked = ev.samples(ev.fetches(self._run([Pass(0)], self._same, "fork"), 0))
            sure = set(identity.keys(forked)) <= known
        if not sure:
            rows = _rows(self._first)
            if not rows or _multiset(rows) != _multiset(_rows(self._events)):
                self.caveats.append("workers give other samples than main, so gaps would be missed")
            return None
        strays = [
            s
            for s, key in zip(self._got, identity.keys(self._got), strict=True)
            if key not in known
        ]
        field = min(
            identity.fields,
            key=lambda f: Counter(values(self._got, f)) == Counter(values(self._expected, f)),
        )
        fields = list(dict.fromkeys([field, *identity.fields]))
        return mismatch.finding(
            self._real,
            f"{len(strays)} of {count(len(self._got), 'sample')} do not occur with no workers",
            text.block(*(ev.show(sample, fields) for sample in strays[:3])),
            field,
        )

    def _from_the_start(self, identity: Identity) -> Finding | None:
        """What can be told when the stream is longer than a reference run reads."""
        if (
            self._ended
            and min(len(self._expected), len(ev.samples(self._second)))
            >= 1.5 * len(self._got) + _FEWEST
        ):
            counts = f"{count(len(self._got), 'sample')} arrived, and at least "
            counts += f"{len(self._expected):,} with no workers."
            return self._finding("missing-samples", "the stream ends early", identity, counts)
        heads = [identity.keys(share[:_LEAST]) for share in self._shares]
        unique = len(set(identity.keys(self._expected))) == len(self._expected)
        for one, other in itertools.combinations(heads, 2):
            size = min(len(one), len(other))
            alike = one[:size] == other[:size] or (
                unique and size >= ev.ENOUGH and overlap(one, other) >= 0.5
            )
            if alike and len(set(one) & set(other)) >= _FEWEST:
                return self._repeated(
                    identity, self._shares[heads.index(one)], set(one) & set(other)
                )
        return None

    def _repeated(self, identity: Identity, share: list[Prints], common: set[Key]) -> Finding:
        both = [s for s, key in zip(share, identity.keys(share), strict=True) if key in common]
        return self._finding(
            "duplicate-samples",
            "the workers yield the same samples",
            identity,
            f"Two workers share {len(common):,} of their first samples, which main yields once:",
            text.block(*(ev.show(sample, identity.fields) for sample in both[:3])),
        )

    def _twins(self) -> tuple[list[Prints], list[str]] | None:
        """A worker's samples and their varying fields, if another worker gave just the same."""
        for one, other in itertools.combinations(self._shares, 2):
            size = min(len(one), len(other))
            fields = [f for f in (one[0] if size else ()) if len(set(values(one[:size], f))) > 1]
            differing = ev.differences(one, other)
            if any(len(set(values(one[:size], f))) >= _FEWEST for f in fields) and not any(
                f in differing for f in fields
            ):
                return one, fields
        return None

    def identical_workers(self) -> Finding | None:
        """Catches a stream that is shuffled alike in each worker, where no field looks stable."""
        if not (twins := self._twins()) or _multiset(self._got) == _multiset(self._expected):
            return None
        share, fields = twins
        identity = Identity(fields, [], trusted=True)
        keys = identity.keys(share)
        # Shards may hold equal data, and then main repeats it too.
        if (
            _has_ended(self._first)
            and len(self._got) <= len(self._expected)
            and not mostly_distinct(identity.keys(self._expected))
        ):
            return None
        return self._repeated(identity, share, set(keys))

    def shared_draws(self) -> Finding | None:
        generators = [
            path
            for path, copies in ev.histories(self._real, 0).items()
            if any(
                one.get(1) == other.get(1) != one.get(2) == other.get(2) and 2 in one
                for one, other in itertools.combinations(copies.values(), 2)
            )
        ]
        if not generators:
            return None
        field = self._drawn_field(generators)
        if not field:
            return None
        evidence = (
            f"It is in the same state in each worker after every batch, and it decides {field}."
        )
        return randomness.duplicated(self._real, generators, field, evidence)

    def _drawn_field(self, generators: list[str]) -> str | None:
        """A field whose content, and not just whose order, these generators decide."""
        stored = not all(map(ev.is_global, generators))
        events = (
            ev.fetches(self._run([Pass(0)], replace(self._same, perturb=True)), 0)
            if stored
            else self._second
        )
        control = ev.fetches(self._run([Pass(0)], self._same), 0)
        noise = ev.differences(ev.with_batches(self._first), ev.with_batches(control))
        shaken = ev.samples(events)
        changed = {
            f: n for f, n in ev.differences(self._expected, shaken).items() if f not in noise
        }
        if not changed:
            in_batches = ev.differences(ev.with_batches(self._first), ev.with_batches(events))
            return next(
                (f for f, n in in_batches.items() if f not in noise and len(n) >= _FEWEST), None
            )
        pairs = list(zip(self._expected, shaken, strict=False))
        varying = [f for f in self._expected[0] if len(set(values(self._expected, f))) > 1]
        same_order = any(f not in changed and f not in noise for f in varying)
        heads = [sample for share in self._shares for sample in share[:_FEWEST]]
        for field in ev.often(changed):
            ours = values(self._expected, field)
            # Workers that take turns at one shared stream give main's own samples.
            by_turns = overlap(values(heads, field), ours) > 0.9 and not self._twins()
            is_content = (
                _has_ended(self._first) or same_order or stays_near(pairs, field) or self._twins()
            )
            if overlap(ours, values(shaken, field)) < 0.25 and is_content and not by_turns:
                return field
        return None

    def frozen(self) -> Finding | None:
        later = ev.samples(ev.fetches(self._real, 1))
        if min(len(later), len(self._got)) < ev.ENOUGH:
            if later:
                self.caveats.append("the stream has too few samples to compare epochs")
            return None
        with_workers = ev.differences(self._got, later)
        again = ev.samples(ev.fetches(self.reference, 1))
        varying = ev.differences(self._expected, again)
        generators = ev.replayed_each_epoch(self._real)
        for field in ev.often(varying):
            reordered = Counter(values(self._expected, field)) == Counter(values(again, field))
            is_data = reordered or any(s[field].kind == "array" for s in again if field in s)
            # A stream that we cut short may rightly resume where it stopped.
            if field not in with_workers and (generators or (is_data and _has_ended(self._first))):
                return randomness.frozen(self._real, generators, field, len(varying[field]))
        return None


def _multiset(samples: Sequence[Prints]) -> Counter[frozenset[tuple[str, int]]]:
    return Counter(frozenset((f, each.digest) for f, each in sample.items()) for sample in samples)
