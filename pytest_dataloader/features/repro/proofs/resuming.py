"""Proofs that a loader does not go on from its saved state. In the controller.

`load` builds the loader anew each time. With no checkpoint it runs unbroken, and returns the
pickled state and all that came after it. With one it loads that, and returns what comes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro import layout
from pytest_dataloader.features.repro.messages import Case
from pytest_dataloader.features.repro.proofs import silent
from pytest_dataloader.features.repro.proofs.proof import Proof
from pytest_dataloader.model.result import Finding

_BOTH_RUNS = [
    "checkpoint, unbroken = load(args.workers)",
    "_, resumed = load(args.workers, checkpoint)",
]


def proofs_of(found: Finding, trace: Trace, case: Case) -> Iterator[Proof]:
    """The best comes first."""
    assert found._stop
    stop, batched = found._stop, trace.loader.batched
    running = functools.partial(_running, trace.loader.state_holder, stop, case)
    if found._error:
        name = re.escape(found._error.type.rpartition(".")[2])
        yield replace(running(Proof(keeps="None"), stop[0]), signs=[rf"{name}\b"])
    elif found.basis == "observed":
        ends = [r"DataLoader timed out|Timeout \(|DataLoader worker .* (killed|exited)"]
        yield replace(running(Proof(keeps="None", timeout=True), stop[0]), signs=ends)
    elif found._field:
        # A resumed epoch that is cut short has read further than the unbroken one.
        same = "resumed[: len(unbroken)] == unbroken" if case.batches else "resumed == unbroken"
        for reading in _readings(found._field, trace):
            proof = running(reading, stop[0])
            yield proof.asserting(same, "the resumed run gives other data")
    else:
        counting = Proof(keeps="batch", peek=f"return {'len(samples)' if batched else 1}")
        proof = running(counting, min(stop[0] + 1, case.epochs - 1))
        same = f"sum(resumed) {'>=' if case.batches else '=='} sum(unbroken)"
        yield proof.asserting(same, "the resumed run has another length")


def _readings(field: str, trace: Trace) -> Iterator[Proof]:
    """The batch's own field leaves the loader as it is, and a wrapper may need that."""
    root = re.match(r"\w+", field)
    assert root
    is_of_samples = root[0] in ("sample", "sample_id")
    is_in_batch = root[0] == "sample" and not trace.loader.custom_collate
    if is_in_batch or not is_of_samples:
        yield silent.reading_of("batch" + field[root.end() :], trace.loader.batched)
    if is_of_samples:
        yield silent.reading_of(field, trace.loader.batched)


def _running(
    holder: str, stop: tuple[int, int], case: Case, reading: Proof, last_epoch: int
) -> Proof:
    loop = functools.partial(_loop, holder, reading.keeps, stop, case, last_epoch)
    return replace(
        reading, body=list(_BOTH_RUNS), imports={"import pickle", "import time"}, resuming=loop
    )


def _loop(
    holder: str,
    keeps: str | None,
    stop: tuple[int, int],
    case: Case,
    last_epoch: int,
    seeding: list[str],
    before_epoch: list[str],
) -> list[str]:
    epoch, number = stop
    batches = f"islice(loader, {case.batches})" if case.batches else "loader"
    has_epochs = bool(last_epoch or before_epoch)
    at_the_stop = f"(epoch, number) == {(epoch, number)}" if epoch else f"number == {number}"
    loop = [
        f"for number, batch in enumerate({batches}, 1):",
        "    if checkpoint:",
        f"        rest.append({keeps})",
        f"    elif {at_the_stop}:",
        "        time.sleep(0.5)  # a training step, in which the workers go on",
        f"        checkpoint = pickle.dumps({holder}.state_dict())",
    ]
    if has_epochs:
        first = f"{epoch} if checkpoint else 0, " if epoch else ""
        loop = [
            f"for epoch in range({first}{last_epoch + 1}):",
            *layout.indented(before_epoch + loop),
        ]
    return [
        "if checkpoint:",
        "    # A resumed run has not drawn the random numbers that the first one had.",
        *layout.indented(seeding),
        f"    {holder}.load_state_dict(pickle.loads(checkpoint))",
        "rest = []",
        *loop,
        "return checkpoint, rest",
    ]
