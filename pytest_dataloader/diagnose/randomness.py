"""The findings about random draws that repeat, between workers or between epochs."""

from __future__ import annotations

from ..model.result import Finding
from ..model.trace import Trace
from . import text
from .evidence import is_global


def _blame(trace: Trace, generators: list[str]) -> tuple[list[str], str, str]:
    """The culprits, the cure in words, and the cure in code."""
    stored = [path for path in generators if not is_global(path)]
    if stored and stored[0].startswith("dataset"):
        return (
            stored,
            "Give each worker's copy its own seed, which torch changes in every epoch:",
            text.code(
                "def seed_worker(worker_id):  # pass it as worker_init_fn",
                "    info = torch.utils.data.get_worker_info()",
                f"    info.{stored[0]} = np.random.default_rng(info.seed)  # or its own kind",
            ),
        )
    if stored:
        return (
            stored,
            "Draw from a global generator, which torch seeds for each worker and epoch:",
            text.code("rng = np.random.default_rng(torch.randint(2**62, ()).item())"),
        )
    names = [path.strip("<>") for path in generators]
    return (
        ["worker_init_fn"] if trace.loader.has_init else [f"the seed of {name}" for name in names],
        "Derive seeds from the one that torch gives each worker in each epoch:",
        text.code(
            "seed = torch.initial_seed() % 2**32", "random.seed(seed)", "np.random.seed(seed)"
        ),
    )


def duplicated(trace: Trace, generators: list[str], field: str, evidence: str) -> Finding:
    culprits, cure, code = _blame(trace, generators)
    source = "after" if culprits == ["worker_init_fn"] else "from"
    return text.finding(
        "duplicate-randomness",
        trace,
        f"the workers draw the same random numbers {source} {', '.join(culprits[:4])}",
        evidence,
        f"Fix: {cure}",
        code,
        culprits=culprits,
        _field=field,
        _generators=generators,
    )


def frozen(trace: Trace, generators: list[str], field: str, places: int) -> Finding:
    if generators:
        culprits, cure, code = _blame(trace, generators)
    else:
        culprits = []
        cure = (
            "What the dataset changes while it is read stays in the workers' copies, which are "
            "thrown away. Seed from the loader's seed, which is new in every epoch:"
        )
        code = text.code(
            "info = torch.utils.data.get_worker_info()",
            "seed = info.seed - info.id if info else random.getrandbits(32)",
        )
    return text.finding(
        "frozen-randomness",
        trace,
        f"every epoch repeats the same draws{' of ' if culprits else ''}{', '.join(culprits[:4])}",
        f"With no workers, {field} changes between epochs at {places} places. With workers it "
        "changes at none.",
        f"Fix: {cure}",
        code,
        culprits=culprits,
        _field=field,
        _generators=generators,
    )
