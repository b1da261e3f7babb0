"""Proofs of the faults that lie between ranks. Every rank runs the body. In the controller."""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks.ranks import splits
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro.messages import Case
from pytest_dataloader.features.repro.proofs.proof import Proof
from pytest_dataloader.features.repro.proofs.silent import reading_of, states_of
from pytest_dataloader.model.result import Finding

#: This many indices tell two orders apart.
_COMPARED_INDICES = 64
_GATHER = """\
def gather(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values"""
_GO_ALONE = """\
def go_alone():
    torch.distributed.destroy_process_group()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)"""
_TOGETHER_AND_ALONE = [
    "together = sum(gather(sum(load(args.workers)[0], [])), [])",
    "go_alone()",
    "alone = sum(load(0)[0], [])",
]


def proof_of(found: Finding, trace: Trace, case: Case) -> Proof:
    if found.code == "frozen-shuffle":
        return _frozen_shuffle(found, trace)
    if found.code == "uneven-ranks":
        proof = _uneven(trace, case)
    elif found.code == "duplicate-randomness":
        proof = _same_draws(found)
    elif case.batches and found.code == "duplicate-samples" and trace.loader.sampling.reads_all:
        proof = _all_read_all()
    elif found._is_divided_twice:
        proof = _divided_twice(found, trace)
    else:
        proof = _wrong_shares(found, trace)
    return replace(proof, helpers=[*proof.helpers, _GATHER])


def _uneven(trace: Trace, case: Case) -> Proof:
    is_cut_short = case.batches and trace.loader.length and not trace.loader.stream
    measure = "len(loader)" if is_cut_short else "sum(1 for _ in {batches})"
    body = ["counts = gather(load(args.workers))", 'print("batches by rank and epoch:", counts)']
    message = "the ranks have different numbers of batches"
    return Proof(body, measure=measure).asserting("min(counts) == max(counts)", message)


def _frozen_shuffle(found: Finding, trace: Trace) -> Proof:
    if found._field:
        proof = reading_of(found._field, trace.loader.batched)
    else:
        order = f"list(islice({found.culprits[0]}, {_COMPARED_INDICES}))"
        proof = Proof(measure=order, imports={"from itertools import islice"})
    two_epochs = "first, second = load(args.workers)[:2]"
    return proof.asserting("first != second", "both epochs have one order", after=two_epochs)


def _same_draws(found: Finding) -> Proof:
    proof = replace(states_of(found._generators[0]), seeds_apart=True)
    load = "first, *others = gather(load(args.workers)[0][0])"
    return proof.asserting("first not in others", "the ranks draw the same numbers", after=load)


def _all_read_all() -> Proof:
    proof = Proof(measure="len({inner}.sampler) / len({inner}.dataset)")
    load = "shares = gather(load(args.workers)[0])"
    return proof.asserting("min(shares) < 1", "every rank reads the whole dataset", after=load)


def _divided_twice(found: Finding, trace: Trace) -> Proof:
    assert found._field
    reading = reading_of(found._field, trace.loader.batched)
    read = "sum(map(len, {inner}.batch_sampler))" if trace.loader.batched else "len({inner})"
    record = f"[plain({found._field}) for sample in [{{inner}}.dataset[0]]]"
    measure = f"({read} / len({{inner}}.dataset), {record})"
    body = ["share, record = load(args.workers)[0]", "holders = gather(record).count(record)"]
    proof = Proof(body, measure=measure, helpers=reading.helpers)
    # A divided dataset is at least halved, and drop_last takes far less from a whole one.
    return proof.asserting("holders > 1 or share > 0.75", "the ranks divide the data twice")


def _wrong_shares(found: Finding, trace: Trace) -> Proof:
    if found._field:
        proof = reading_of(found._field, trace.loader.batched)
    elif trace.loader.batched:
        proof = Proof(measure="[list(indices) for indices in {inner}.batch_sampler]")
    else:
        proof = Proof(measure="[[index] for index in {inner}.sampler]")
    proof = replace(proof, body=_TOGETHER_AND_ALONE, helpers=[*proof.helpers, _GO_ALONE])
    if found.code == "missing-samples":
        # To even out the ranks, a split may drop a sample for each, and then a batch's remainder.
        dropped = len(trace.group) * (splits.tail(trace) + 1)
        lost = "lost = max(len(alone) - len(together), len(set(alone)) - len(set(together)))"
        return proof.asserting(f"lost < {dropped}", "the ranks lose samples", after=lost)
    repeats = "repeats = [len(each) - len(set(each)) for each in (together, alone)]"
    # Padding evens out the ranks with fewer samples than there are ranks.
    no_more = f"repeats[0] < repeats[1] + {len(trace.group)}"
    proof = replace(proof, seeds_apart=True)
    return proof.asserting(no_more, "the ranks repeat samples", after=repeats)
