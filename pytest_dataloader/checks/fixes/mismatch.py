"""Why workers give other samples than the training process does, and what to do about it."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import handles
from pytest_dataloader.checks.trace import Trace


def cause_and_fix(trace: Trace) -> list[str]:
    if files := trace.shared_offsets:
        return [
            f"{', '.join(files)} was open before the fork, so the workers share its position "
            "and one's seek moves another's read.",
            *handles.reopened(files),
        ]
    if trace.start == "fork":
        return [
            "Forked workers share the parent's connections and native handles.",
            "Fix: Open them in each worker, before the read:",
            handles.opened_in_each_process(),
        ]
    return [
        "These workers are new interpreters, which differ from the training process in two ways.",
        "They lack the globals and class attributes that were set at run time.\n"
        "Fix: Copy such a value to the instance in __init__, and read it from there:",
        text.code("self.table = table  # not Dataset.table, and not a global"),
        "Their hash() of a string differs, and so does the order of a set, even a pickled one.\n"
        "Fix: Use an order and a hash that are the same in every process:",
        text.code(
            "names = sorted(names)  # not list(names), or a loop over the set",
            "number = zlib.crc32(name.encode())  # not hash(name)",
        ),
    ]
