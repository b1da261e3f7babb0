"""A script's ranks that get different numbers of batches.

A script has its own collectives, so this is a finding only when the run has failed of it: a rank
that still has a batch waits for ever, or finds that its peer has gone. A script that ends well may
have allowed for it, as with `model.join()`.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import ranks as fixes
from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.ranks.scripts.loaders import name_of, training_of
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.progress import Phase

#: What a collective raises when the ranks are not in the same one.
_OUT_OF_STEP = r"gloo.*(Timed out|op\.preamble)|op\.preamble|collective operation timeout"
#: The batches of one rank's pass, and whether there were no more.
Count = tuple[int, bool]


@on_trace(55, "uneven-ranks")
def ran_out(trace: Trace) -> Finding | None:
    if not (trace.member and trace.others and _failed_in_a_collective(trace)):
        return None
    for rank in trace.group:
        # A rank that waits has a batch in its hand, so its pass has not ended well.
        if not (_open_batches(rank) or any(done.dropped for done in rank.own_passes[-1:])):
            continue
        part = trace.part_of(trace.number_of(rank, rank.current), epochs=0)
        if uneven := next(_uneven_passes(part), None):
            return _finding(part, *uneven)
    return None


def _failed_in_a_collective(trace: Trace) -> bool:
    if any(rank.failures or blame.is_stuck_loading(rank) for rank in trace.group):
        return False
    if trace.surfaced:
        return blame.lost_a_peer(trace) or text.says(trace.surfaced.error, _OUT_OF_STEP)
    if trace.crashed:
        # gloo and NCCL both abort the process from a thread of their own.
        deaths = {(state.worker, state.phase, state.code) for state in trace.crashed}
        return (-1, Phase.CALLBACK, -signal.SIGABRT) in deaths
    return bool(trace.stalled_for)


def _open_batches(rank: Trace) -> int:
    return rank.batches_from[rank.current] - sum(done.batches for done in rank.own_passes)


def _counts(rank: Trace) -> dict[int, Count]:
    counts = {done.epoch: (done.batches, done.is_whole) for done in rank.own_passes}
    if batches := _open_batches(rank):
        counts[max(counts, default=-1) + 1] = batches, False
    return counts


def _uneven_passes(part: Trace) -> Iterator[tuple[int, dict[int, Count]]]:
    """Each epoch in which a rank got more batches than another had, with the counts by rank."""
    by_rank = {rank.rank: _counts(rank) for rank in part.group}
    for epoch in sorted({epoch for counts in by_rank.values() for epoch in counts}):
        counts = {rank: known[epoch] for rank, known in by_rank.items() if epoch in known}
        ended = [batches for batches, is_all in counts.values() if is_all]
        if ended and max(batches for batches, _ in counts.values()) > min(ended):
            yield epoch, counts


def _shown(count: Count) -> str:
    batches, is_all = count
    return f"{batches:,}" if is_all else f"at least {batches:,}"


def _finding(part: Trace, epoch: int, counts: dict[int, Count]) -> Finding:
    first = min(counts, key=lambda rank: (not counts[rank][1], counts[rank][0]))
    outcome = "hangs" if part.stalled_for else "fails"
    return text.finding(
        "uneven-ranks",
        part,
        f"rank {first} runs out of batches before the others, so training {outcome}",
        text.block(*(f"rank {rank}: {_shown(count)} batches" for rank, count in counts.items())),
        f"That is in epoch {epoch}. A rank that still has a batch waits in its all-reduce for the "
        "one that has none, and hangs until that one exits.",
        *fixes.for_uneven(part)[:-1],
        "Or run the loop inside `with model.join():`, which allows uneven ranks.",
        rank=first,
        without_workers=True,
    )


def caveats(real: Trace) -> Iterator[str]:
    """For a run that ended well, perhaps only because it was cut short."""
    if not training_of(real):
        return
    lengths = [rank.loader.length for rank in real.group]
    if uneven := next(_uneven_passes(real), None):
        shown = [_shown(count) for count in uneven[1].values()]
    elif real.cut_short and all(lengths) and len(set(lengths)) > 1:
        shown = [f"{length:,}" for length in lengths]
    else:
        return
    yield (
        f"the ranks get {' and '.join(dict.fromkeys(shown))} batches from {name_of(real)}, which "
        "hangs a loop that does not allow for it"
    )
