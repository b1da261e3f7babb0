"""The findings about random draws that repeat, between workers or between epochs.

`indexed_draws` and `stream_draws` detect these faults, and name the generators at fault.
"""

from __future__ import annotations

from collections.abc import Collection

from pytest_dataloader.checks import advice, evidence, text
from pytest_dataloader.checks.evidence import is_global
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import LOCAL, Generators

#: The lines that seed a generator of each kind. `{0}` stands for the generator.
_SEEDING = {
    "Random": ["{0}.seed(seed)"],
    "RandomState": ["{0}.seed(seed)"],
    "torch.Generator": ["{0}.manual_seed(seed)"],
    "numpy.Generator": ["bits = {0}.bit_generator", "bits.state = type(bits)(seed).state"],
}
_GLOBALS = {"<random>": "random", "<numpy.random>": "np.random", "<torch>": "torch"}
_INFO = "info = torch.utils.data.get_worker_info()"
#: Persistent workers keep one seed for life, and other workers forget the count. Together the
#: two differ in every epoch.
_COUNT_PASSES = (
    'self.passes_begun = getattr(self, "passes_begun", 0) + 1  # persistent workers keep one seed'
)
_SAME_ON_RANKS = (
    "The order must be the same in all workers, or their shares overlap. If ranks split it too, "
    "give each rank's loader generator=torch.Generator().manual_seed(0)."
)


def _culprits(trace: Trace, generators: list[str]) -> list[str]:
    """torch seeds the global generators well, so they repeat only if the user seeds them."""
    if stored := [path for path in generators if not is_global(path)]:
        return stored
    if generators and trace.loader.has_init:
        return ["worker_init_fn"]
    return [f"the seed of {path.strip('<>')}" for path in generators]


def duplicated(trace: Trace, generators: list[str], field: str, proof: str) -> Finding:
    culprits = _culprits(trace, generators)
    source = "after" if culprits == ["worker_init_fn"] else "from"
    generators = [path for path in generators if not path.startswith(LOCAL)]
    seeding = _Seeding(trace, generators)
    return text.finding(
        "duplicate-randomness",
        trace,
        f"the workers draw the same random numbers {source} {text.first_few(culprits)}",
        proof,
        fixes=seeding.fixes(),
        notes=seeding.notes(),
        _seeding=seeding,
        culprits=culprits,
        _field=field,
        _generators=generators,
    )


def frozen(
    trace: Trace, generators: list[str], field: str, places: int, alike: Collection[str] = ()
) -> Finding:
    """The generators in `alike` must go on drawing the same in all workers."""
    culprits = _culprits(trace, generators)
    sentence = "every epoch repeats the same draws"
    seeding = _Seeding(trace, generators, alike)
    cause = None
    if generators:
        sentence += f" of {text.first_few(culprits)}"
    else:
        cause = (
            "What the dataset changes while it is read stays in the workers' copies, which are "
            "thrown away."
        )
    return text.finding(
        "frozen-randomness",
        trace,
        sentence,
        f"With no workers, {field} changes between epochs at {places} places. With workers it "
        "changes at none.",
        cause,
        fixes=seeding.fixes(),
        notes=seeding.notes(),
        _seeding=seeding,
        culprits=culprits,
        _field=field,
        _generators=generators,
    )


# The code that gives random generators new seeds in each worker and each epoch.
#
# Generators are seeded in place, because other objects may hold the same one.


def seed_with(found: Finding, kind: str, line: str) -> None:
    """For a library's advice: writes the fixes again, with its own line for its generators."""
    if seeding := found._seeding:
        ours = seeding.fixes()
        seeding.lines[kind] = [line]
        rewritten = dict(zip(ours, seeding.fixes(), strict=True))
        found.fixes = [rewritten.get(fix, fix) for fix in found.fixes]


class _Seeding:
    """Seeds `generators`. Those in `alike` decide a stream's order, so all workers share a seed."""

    def __init__(self, trace: Trace, generators: list[str], alike: Collection[str] = ()) -> None:
        self._trace, self._generators, self._alike = trace, generators, alike
        self.lines = dict(_SEEDING)
        self._histories = evidence.histories(trace, 0)
        self._homes = {
            path: home for event in trace.all(Generators) for path, home in event.homes.items()
        }

    def fixes(self) -> list[str]:
        if not self._generators:
            return _for_unseen_generator(self._trace)
        by_stream: dict[str, list[str]] = {}
        at_start, at_draw = [], []
        for path in self._generators:
            home = self._homes[path]
            if advice.in_closure(home.owner) or advice.root_of(home.owner) == "worker_init_fn":
                at_draw.append(path)
            elif home.stream_class:
                by_stream.setdefault(home.stream_class, []).append(path)
            elif self._exists_at_start(path):
                at_start.append(path)
            else:
                at_draw.append(path)
        parts = self._in_worker_init(at_start) if at_start else []
        for stream_class, group in by_stream.items():
            parts += self._in_iter(stream_class, group)
        for path in {self._homes[path].owner: path for path in at_draw}.values():
            parts += self._before_draw(path)
        return parts

    def notes(self) -> list[str]:
        if not self._trace.loader.stream:
            return []
        if self._alike or not self._generators:
            return [_SAME_ON_RANKS]
        return [
            "If such a generator also shuffles the stream before it is split, give that shuffle "
            "one of its own, with the same seed in all workers."
        ]

    def _exists_at_start(self, path: str) -> bool:
        return evidence.is_global(path) or all(0 in each for each in self._histories[path].values())

    def _in_worker_init(self, group: list[str]) -> list[str]:
        names = {path: self._name_in_worker_init(path) for path in group}
        body = [*self._imports(group), _INFO]
        body += self._seed_all(names, own="info.seed", common="info.seed - info.id")
        parameters, function = "worker_id", "seed_worker"
        if any(self._is_held_by("collate_fn", path) for path in group):
            # A worker cannot ask for its collate_fn, but objects sent to it together stay linked.
            parameters += ", collate_fn"
            function = "functools.partial(seed_worker, collate_fn=collate_fn)"
        how = "Pass this as worker_init_fn"
        if self._trace.loader.has_init:
            how = "Call this last in your worker_init_fn, or pass it instead"
        return [
            text.fix(
                f"Seed from the seed that torch gives each worker. {how}, and remove any later "
                "seeding:",
                text.code(
                    f"def seed_worker({parameters}):",
                    *(f"    {line}" for line in body),
                    "",
                    f"worker_init_fn = {function}",
                ),
            ),
        ]

    def _is_held_by(self, root: str, path: str) -> bool:
        home = self._homes[path]
        return advice.root_of(home.owner) == root and not home.module

    def _name_in_worker_init(self, path: str) -> str:
        owner = self._homes[path].owner
        if self._is_held_by("dataset", path):
            return f"info.{owner}"
        return owner

    def _name_in_iter(self, path: str) -> str:
        home = self._homes[path]
        if home.stream:
            return f"self{home.owner.removeprefix(home.stream)}"
        return home.owner

    def _in_iter(self, stream_class: str, group: list[str]) -> list[str]:
        names = {path: self._name_in_iter(path) for path in group}
        return [
            text.fix(
                f"Seed in {stream_class}.__iter__, after any other seeding and before the first "
                "draw:",
                text.code(
                    *self._imports(group),
                    _INFO,
                    _COUNT_PASSES,
                    *self._seed_all(
                        names,
                        own='f"{info.seed if info else torch.initial_seed()} {self.passes_begun}"',
                        common='f"{info.seed - info.id if info else torch.initial_seed()} '
                        '{self.passes_begun} all"',
                    ),
                ),
            ),
        ]

    def _before_draw(self, path: str) -> list[str]:
        owner = self._homes[path].owner
        if path in self._alike:
            return _for_unseen_generator(self._trace)
        return [
            text.fix(
                f"worker_init_fn cannot reach {owner}. Seed it just before it draws, from "
                "torch's generator, which differs in each worker and epoch:",
                text.code(
                    "seed = int(torch.randint(2**32, ()))",
                    *self._seed(path, advice.local_name(owner)),
                ),
            ),
        ]

    def _imports(self, group: list[str]) -> list[str]:
        modules = {self._homes[path].module for path in group}
        return [f"import {module}" for module in sorted(filter(None, modules))]

    def _seed_all(self, names: dict[str, str], own: str, common: str) -> list[str]:
        lines = []
        for source, alike in ((own, False), (common, True)):
            group = [path for path in names if (path in self._alike) == alike]
            if group:
                lines.append(f"seeds = random.Random({source})")
            for in_step in self._by_state(group):
                lines.append("seed = seeds.getrandbits(32)")
                for path in in_step:
                    lines += self._seed(path, names[path])
        return lines

    def _by_state(self, group: list[str]) -> list[list[str]]:
        """One path for each owner, grouped by state.

        Generators that ran in step stay so, since they may keep an image and its mask aligned.
        """
        by_owner: dict[str, str] = {}
        for path in group:
            by_owner.setdefault(self._homes[path].owner, path)
        by_state: dict[int, list[str]] = {}
        for path in by_owner.values():
            copies = self._histories[path]
            history = copies[min(copies)]
            by_state.setdefault(history[min(history)], []).append(path)
        return list(by_state.values())

    def _seed(self, path: str, name: str) -> list[str]:
        home = self._homes[path]
        lines = self.lines.get(home.kind, ["...  # seed {0}"])
        return [line.format(_GLOBALS.get(path, name)) for line in lines]


def _for_unseen_generator(trace: Trace) -> list[str]:
    """For a generator that lives in a local variable."""
    if not trace.loader.stream:
        return [
            text.fix(
                "Take the seed for each draw from torch's generator, which differs in each "
                "worker and epoch:",
                text.code("seed = int(torch.randint(2**32, ()))"),
            ),
        ]
    return [
        text.fix(
            "In __iter__, seed a shuffle with order_seed, and other draws with noise_seed:",
            text.code(
                _INFO,
                _COUNT_PASSES,
                "base = info.seed - info.id if info else torch.initial_seed()",
                'order_seed = random.Random(f"{base} {self.passes_begun}").getrandbits(31)',
                "noise_seed = order_seed + 1 + (info.id if info else 0)",
            ),
        ),
    ]
