"""The proof of a worker that dies as it shuts down. In the controller.

torch sees such a death only by chance, so the script looks at the exit codes itself.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.repro.proofs.proof import Proof

_EXIT_CODES = """\
def exit_codes(batches):
    workers = set()
    for _ in batches:
        workers.update(multiprocessing.active_children())
    del batches
    return [worker.exitcode for worker in workers]"""


def crash_proof() -> Proof:
    proof = Proof(
        measure="exit_codes({batches})",
        helpers=[_EXIT_CODES],
        imports={"import faulthandler"},
        setup=["faulthandler.enable()"],
    )
    proof = proof.asserting("not any(sum(load(args.workers), []))", "a worker died as it left")
    (asserted,) = proof.signs
    return replace(proof, signs=[f"{asserted}|killed by signal|exited unexpectedly"])
