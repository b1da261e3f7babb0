"""The finding for samples whose content differs from what the dataset gives with no workers.

`indexed` and `streams` detect the fault, each in its own way.
"""

from __future__ import annotations

from typing import Any

from pytest_dataloader.checks import advice, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def finding(trace: Trace, sentence: str, examples: str, field: str, **facts: Any) -> Finding:
    files, cause = list(trace.shared_offsets), None
    if files:
        cause = (
            f"{', '.join(files)} was open before the fork, so the workers share its position "
            "and one's seek moves another's read."
        )
    return text.finding(
        "data-mismatch",
        trace,
        sentence,
        examples,
        cause,
        fixes=advice.reopened(files) if files else (),
        culprits=files,
        _field=field,
        _needs_cause=not files,
        **facts,
    )
