"""Compares a script's ranks after a run that ended well.

Healthy code often evaluates all the data on every rank, in a fixed order, and the ranks that share
one model must read the same data. So a pattern is a finding only in a loader that is seen to train,
and sameness between ranks only where each has a replica. Elsewhere it is a caveat.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator

from pytest_dataloader.checks import evidence, ledger, text
from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.ledger import BY_EVERY_FIELD, BY_INDEX, Ledger, compare
from pytest_dataloader.checks.ranks import blame, draws, fixes, shares, shuffle, splits
from pytest_dataloader.checks.registry import Check, ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.progress import Phase, Trained

_BY_HAND = "If the script itself takes each rank's part out of every batch, ignore this finding."
#: What a collective raises when the ranks are not in the same one.
_OUT_OF_STEP = r"gloo.*(Timed out|op\.preamble)|op\.preamble|collective operation timeout"
#: The batches of one rank's pass, and whether there were no more.
Count = tuple[int, bool]


def pytest_dataloader_checks() -> list[Check | ComparingCheck]:
    return [
        ComparingCheck(
            ("duplicate-samples", "frozen-shuffle", "duplicate-randomness"),
            compare_ranks_of_script,
            order=15,
            applies=_has_ranks,
        ),
        Check("uneven-ranks", ran_out, is_cause=True, order=55),
    ]


def _has_ranks(real: Trace) -> bool:
    return bool(real.member and real.others and real.plan.record and not real.plan.unsought)


def compare_ranks_of_script(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    training = training_of(real)
    if not all(rank.current in rank.loaders for rank in real.group):
        if training:
            caveats.append(f"{name_of(real)} is not in every rank, so ranks were not compared")
        return
    caveats += _uneven_caveats(real)
    doubt = None if training else "no optimizer was seen to step on it"
    yield _unless_in_doubt(_frozen_shuffle(real, caveats), doubt, real, caveats)
    if training and not training[0].is_data_parallel:
        doubt = "no DDP or FSDP model was seen to span all ranks"
    yield _unless_in_doubt(_same_samples(real, extra_runs, caveats), doubt, real, caveats)
    if not doubt:
        yield draws.check(real, extra_runs, caveats)


def _unless_in_doubt(
    found: Finding | None, doubt: str | None, real: Trace, caveats: list[str]
) -> Finding | None:
    if found and doubt:
        caveats.append(f"in {name_of(real)}, {found.headline}; that may be meant, since {doubt}")
        return None
    return found


def name_of(trace: Trace) -> str:
    built_at = text.built_at(trace, trace.loader)
    return f"the loader built at {built_at}" if built_at else f"loader {trace.current}"


def training_of(trace: Trace) -> list[Trained]:
    """Its passes in which an optimizer took a step."""
    return [each for each in trace.all(Trained) if each.loader == trace.current]


# Whether a script's ranks read the same samples in their first pass.
#
# Each rank has a seed of its own, so what is alike in them is the script's doing. A split is taken
# for sound only where the indices show it. Where they do not, a caveat says what would be missed.


def _same_samples(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Finding | None:
    got = Ledger.of_group(real)
    if _indices_are_divided(real, got):
        return None
    if found := _equal_sequences(real, got) or _all_read_all(real, got, extra_runs):
        found.notes.append(_BY_HAND)
        found._may_be_meant = False
        return found
    if shared := _shared(real, got):
        caveats.append(f"the ranks read {count(shared, 'equal sample')} from {name_of(real)}")
    elif training_of(real):
        caveats.append(
            f"the ranks' shares of {name_of(real)} were not counted, so repeats and gaps would be "
            "missed; `check` with world_size counts them"
        )
    return None


def _indices_are_divided(real: Trace, got: Ledger) -> bool:
    """Whether the ranks took different indices of datasets of one length, and left none out."""
    lengths = {rank.dataset_lengths.get(rank.current) for rank in real.group}
    if real.loader.stream or len(lengths) > 1:
        return False
    counts = compare(got.rows, None, BY_INDEX)
    read, repeated = len(counts.have), counts.extra.total()
    if not read or repeated >= min(read, len(real.group) * (real.loader.batch_size or 1)):
        return False
    is_whole = got.whole and all(rank.first_pass.is_whole for rank in real.group)
    if not (is_whole and (length := lengths.pop())):
        return True
    return read >= length or splits.is_trimming(real, length - read, length)


def _equal_sequences(real: Trace, got: Ledger) -> Finding | None:
    for one, other, rows in ledger.twins(got, BY_EVERY_FIELD):
        if one[0] != other[0]:
            return shares.read_alike(real, BY_EVERY_FIELD, (one[0], -1), (other[0], -1), rows)
    return None


def _all_read_all(real: Trace, got: Ledger, extra_runs: evidence.ExtraRuns) -> Finding | None:
    if not all(rank.loader.sampling.reads_all for rank in real.group):
        return None
    # The next question costs a run, which is not worth it for a caveat that is known already.
    if not training_of(real) and _shared(real, got):
        return None
    return shares.all_read_all(real) if splits.hold_one_dataset(real, extra_runs) else None


def _shared(real: Trace, got: Ledger) -> int:
    """How many samples several ranks read, where that is more than padding or chance explains."""
    if any(compare(Ledger.of(rank).rows, None, BY_EVERY_FIELD).extra for rank in real.group):
        return 0
    shared = len(compare(got.rows, None, BY_EVERY_FIELD).extra)
    return shared if shared >= max(evidence.ENOUGH, len(real.group)) else 0


# A script's sampler that shuffles alike in every epoch.
#
# Only passes that train are compared, where there are any. One that takes the data's mean rightly
# has the order of the first epoch.


def _frozen_shuffle(real: Trace, caveats: list[str]) -> Finding | None:
    sampling, training = real.loader.sampling, training_of(real)
    if real.loader.stream and sampling.takes_epoch and training:
        caveats.append(f"a frozen shuffle in the stream of {name_of(real)} would be missed")
    if real.loader.stream or not sampling.shuffler:
        return None
    epochs = [each.epoch for each in training] or [each.epoch for each in real.own_passes]
    epochs = [epoch for epoch in epochs if evidence.requests_of(real, epoch)]
    if len(epochs) < 2:
        if training and sampling.takes_epoch:
            caveats.append(
                f"{name_of(real)} trained for one epoch, so a frozen shuffle would be missed"
            )
        return None
    if found := shuffle.of_sampler(real, epochs):
        found.fixes = [_fix(sampling.takes_epoch)]
    return found


def _fix(takes_epoch: str | None) -> str:
    if not takes_epoch:
        return "Seed the shuffle with the epoch's number, and with the same on every rank."
    return text.fix(
        "Call this before each epoch, on every rank:",
        text.code(f"{takes_epoch}.set_epoch(epoch)"),
        "If the script does, then the seed of the shuffle does not depend on the epoch.",
    )


# A script's ranks that get different numbers of batches.
#
# A script has its own collectives, so this is a finding only when the run has failed of it: a rank
# that still has a batch waits for ever, or finds that its peer has gone. A script that ends well
# may have allowed for it, as with `model.join()`.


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
        fixes=[
            fixes.for_uneven(part),
            "Or run the loop inside `with model.join():`, which allows uneven ranks.",
        ],
        rank=first,
        without_workers=True,
    )


def _uneven_caveats(real: Trace) -> Iterator[str]:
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
