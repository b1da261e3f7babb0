"""Makes a script run `sample_id` and `each_sample`, for a fault in one. In the controller."""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.protocol.job import Job
from pytest_dataloader.repro import layout
from pytest_dataloader.repro.proofs.proof import Proof

#: A function that returns its verdict counts as one that asserts it, as it does in a run.
_CHECK = [
    "verdict = each_sample(sample)",
    'assert verdict is None or verdict, f"each_sample returned {verdict!r}"',
]


def running(proof: Proof, job: Job, batched: bool) -> Proof:
    lines = []
    if job.sample_id:
        lines.append("sample_id(sample)")
    if job.each_sample:
        lines += _CHECK
    samples = "samples" if batched else "[samples]"
    return replace(proof, peek="\n".join([f"for sample in {samples}:", *layout.indented(lines)]))
