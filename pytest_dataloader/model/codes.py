"""The finding codes. They are public: none is ever renamed or removed.

These lists hold the codes that must be known without loading the checks. A check that is not in
them declares its own code, and `known_code` asks for those.
"""

from __future__ import annotations

from pytest_dataloader import hookspecs
from pytest_dataloader.model.errors import suggest

LOUD = (
    "dataset-error",
    "collate-error",
    "worker-init-error",
    "sampler-error",
    "source-error",
    "traceback-lost",
    "unpicklable-state",
    "unpicklable-callable",
    "unpicklable-batch",
    "cuda-in-worker",
    "shm-exhausted",
    "worker-crash",
    "hang",
    "open-files-exhausted",
    "page-file-exhausted",
    "missing-main-guard",
)
#: Found by comparing the cell's samples with those of extra runs.
COMPARED = (
    "duplicate-samples",
    "missing-samples",
    "duplicate-randomness",
    "frozen-randomness",
    "data-mismatch",
    "stale-worker-state",
    "dataset-mutated",
    "aliased-samples",
    "length-mismatch",
    "process-leak",
    "uneven-ranks",
    "frozen-shuffle",
)
#: Raise nothing, and show in the cell's own run.
TIMED = ("slow-shutdown",)
#: Looked for only under the `resume` setting.
RESUMED = ("resume-mismatch",)
MEMORY = ("worker-memory", "memory-limit")
#: Found only by a scan, which sees every sample.
SCANNED = ("odd-sample",)
CODES = LOUD + COMPARED + TIMED + RESUMED + MEMORY + SCANNED


def all_codes() -> list[str]:
    declared = (code for check in hookspecs.checks() for code in check.codes)
    return list(dict.fromkeys([*CODES, *declared]))


def known_code(value: object) -> str:
    """Raises ValueError, with the end of a sentence, for a code that no check has."""
    code = str(value).strip().lower()
    if code not in CODES and code not in all_codes():
        raise ValueError(f"is not a finding code; {suggest(code, all_codes())}")
    return code


def link_to(code: str) -> str:
    return f"docs/findings.md#{code}"
