"""What a script does to show a fault. `script.py` writes it out, in the controller."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pytest_dataloader.features.repro import layout
from pytest_dataloader.protocol.job import Job

#: A function that returns its verdict counts as one that asserts it, as it does in a run.
_CHECK = [
    "verdict = each_sample(sample)",
    'assert verdict is None or verdict, f"each_sample returned {verdict!r}"',
]


@dataclass(frozen=True)
class Proof:
    #: The lines of `main`. They may call `load(workers)`, which returns a list for each epoch.
    body: list[str] = field(default_factory=list)
    #: Each of these patterns must be found in the output of a run that shows the fault.
    signs: list[str] = field(default_factory=list)
    #: `load` keeps this expression of each `batch`. With None it returns nothing.
    keeps: str | None = None
    #: Or `load` keeps this expression of each epoch, in which `{batches}` is what to iterate
    #: and `{inner}` is the `DataLoader` in that.
    measure: str | None = None
    #: Or `load` takes a `checkpoint` too, and ends with the lines that this returns. It is given
    #: the lines that seed the generators anew, and those that call `before_epoch`.
    resuming: Callable[[list[str], list[str]], list[str]] | None = None
    #: The body of a function of `dataset` and `samples` that takes the place of collate_fn.
    peek: str | None = None
    helpers: list[str] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    setup: list[str] = field(default_factory=list)
    #: The fault may leave the script waiting, so the script must give up by itself.
    timeout: bool = False
    #: Reads each batch twice in a row, and the whole order this many times.
    doubled: int = 0
    #: Each rank gets a seed of its own, so that only the user's code can make them alike.
    seeds_apart: bool = False

    def asserting(self, condition: str, message: str, *, after: str | None = None) -> Proof:
        """Ends the body with an assertion whose failure is the sign of the fault."""
        body = list(self.body)
        if after:
            body.append(after)
        body.append(f'assert {condition}, "{message}"')
        return replace(self, body=body, signs=[f"AssertionError: {re.escape(message)}"])


# A fault in `sample_id` or `each_sample` shows only if the script runs them.


def running(proof: Proof, job: Job, batched: bool) -> Proof:
    lines = []
    if job.sample_id:
        lines.append("sample_id(sample)")
    if job.each_sample:
        lines += _CHECK
    samples = "samples" if batched else "[samples]"
    return replace(proof, peek="\n".join([f"for sample in {samples}:", *layout.indented(lines)]))
