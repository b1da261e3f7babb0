"""The finding for samples whose content differs from what the dataset gives with no workers.

`indexed.comparison` and `streams.shares` detect the fault, each in its own way.
"""

from __future__ import annotations

from typing import Any

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import mismatch as fixes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def finding(trace: Trace, sentence: str, examples: str, field: str, **facts: Any) -> Finding:
    return text.finding(
        "data-mismatch",
        trace,
        sentence,
        examples,
        *fixes.cause_and_fix(trace),
        culprits=list(trace.shared_offsets),
        _field=field,
        **facts,
    )
