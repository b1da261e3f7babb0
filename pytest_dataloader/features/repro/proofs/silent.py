"""Proofs of the faults that raise nothing, and show only in a comparison. In the controller."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro.messages import Case
from pytest_dataloader.features.repro.proofs.proof import Proof
from pytest_dataloader.model.result import Claim, Finding

_LOAD_BOTH_WAYS = "got, alone = (sum(load(n)[-1], []) for n in (args.workers, 0))"
#: Two workers may draw alike by chance, so about this many pairs of batches are compared.
_COMPARED_PAIRS = 8
#: The expression for the state of each global generator, and the imports that it needs.
_GLOBAL_STATES = {
    "<torch>": ("torch.get_rng_state().tolist()", {"import torch"}),
    "<random>": ("random.getstate()", {"import random"}),
    "<numpy.random>": (
        "pickle.dumps(np.random.get_state())",
        {"import numpy as np", "import pickle"},
    ),
}

_PLAIN = """\
def plain(value):
    return repr(value.tolist() if hasattr(value, "tolist") else value)"""
_STATE = """\
def state(rng):
    is_torch = isinstance(rng, torch.Generator)
    return rng.get_state().tolist() if is_torch else pickle.dumps(rng)"""


def proofs_of(found: Finding, trace: Trace, case: Case) -> Iterator[Proof]:
    """The best comes first."""
    reading = reading_of(found._field or "sample", trace.loader.batched)
    if claim := found._claim:
        yield _claimed(claim, reading)
    elif found.code == "duplicate-samples":
        no_more_repeats = "len(got) - len(set(got)) <= len(alone) - len(set(alone))"
        yield reading.asserting(no_more_repeats, "workers repeat samples", after=_LOAD_BOTH_WAYS)
    elif found.code == "missing-samples":
        no_fewer = "len(got) >= len(alone)"
        yield reading.asserting(no_fewer, "workers lose samples", after=_LOAD_BOTH_WAYS)
    elif found.code == "data-mismatch":
        # Workers may deliver a stream in another order.
        same = "sorted(got) == sorted(alone)" if trace.loader.stream else "got == alone"
        yield reading.asserting(same, "workers give other data", after=_LOAD_BOTH_WAYS)
    elif found.code == "frozen-randomness":
        two_epochs = "first, second = load(args.workers)[:2]"
        yield reading.asserting("first != second", "both epochs are the same", after=two_epochs)
    elif found.code == "stale-worker-state":
        yield _stale_state(found.culprits[0])
    else:
        yield from _shared_randomness(found, case, reading)


def _claimed(claim: Claim, reading: Proof) -> Proof:
    proof = Proof(measure=claim.measure) if claim.measure else reading
    helpers = [*proof.helpers, *claim.helpers]
    proof = replace(proof, body=list(claim.lines), helpers=helpers, imports=set(claim.imports))
    proof = proof.asserting(claim.condition, claim.message)
    return replace(proof, body=[*proof.body, *claim.afterwards])


def reading_of(field: str, batched: bool) -> Proof:
    """A proof with no body yet, whose `load` returns the text of the field at fault."""
    if field.startswith("batch"):
        return Proof(keeps=f"plain({field})", helpers=[_PLAIN])
    # A sample's repr may be long, but it keeps tensors out of the queue.
    samples = "samples" if batched else "[samples]"
    if field.startswith("row"):
        column = "sample" + field.removeprefix("row")
        peek = f"return [plain(row) for sample in {samples} for row in {column}]"
    else:
        peek = f"return [plain({field}) for sample in {samples}]"
    return Proof(keeps="batch", peek=peek, helpers=[_PLAIN])


def _stale_state(attribute: str) -> Proof:
    body = ["got, alone = load(args.workers), load(0)"]
    proof = Proof(body, keeps="batch", peek=f"return plain({attribute})", helpers=[_PLAIN])
    return proof.asserting("got[-1][0] == alone[-1][0]", "workers kept the old value")


def _shared_randomness(found: Finding, case: Case, reading: Proof) -> Iterator[Proof]:
    """Gives two workers the same batch, and compares their samples, or else their generators."""
    load = "got = load(args.workers)[0]"
    message = "two workers drew the same random numbers"
    if case.order:
        of_samples = replace(reading, doubled=max(1, _COMPARED_PAIRS // len(case.order)))
        yield of_samples.asserting("got[0::2] != got[1::2]", message, after=load)
    of_state = replace(states_of(found._generators[0]), doubled=1)
    yield of_state.asserting("got[0] != got[1]", message, after=load)


def states_of(generator: str) -> Proof:
    """A proof with no body yet, whose `load` returns the generator's state after each fetch."""
    if generator in _GLOBAL_STATES:
        state, imports = _GLOBAL_STATES[generator]
        return Proof(keeps="batch", peek=f"return {state}", imports=imports)
    imports = {"import torch", "import pickle"}
    return Proof(
        keeps="batch", peek=f"return state({generator})", helpers=[_STATE], imports=imports
    )
