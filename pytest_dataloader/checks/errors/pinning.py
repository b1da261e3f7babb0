"""A batch that torch cannot pin. With workers it pins in a thread, and with none in the loop."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from pytest_dataloader.checks import text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.origins import PLUGIN
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import CudaSimulated

#: torch raises the thread's error again in the loop, in these words.
_FROM_THE_THREAD = r"Caught \w+ in pin memory thread"
#: The thread's traceback comes as text, in which the simulation has frames of its own.
_OWN_FRAME = re.compile(rf'^  File "{re.escape(PLUGIN)}.*\n(    .*\n)*', re.MULTILINE)
_PINNING_FILE = os.path.join("_utils", "pin_memory.py")
_OVERLAPS = "more than one element of the written-to tensor refers to a single memory location"
_FOR_OVERLAP = (
    "Pinning keeps a tensor's strides, so it refuses a view from expand() or meshgrid(). Call "
    ".contiguous() on that tensor before it goes into the batch."
)


def pytest_dataloader_checks() -> list[Check]:
    return [Check("collate-error", not_pinned, is_cause=True, order=59)]


def not_pinned(trace: Trace) -> Finding | None:
    if not (trace.surfaced and (where := _where_pinned(trace.surfaced.error))):
        return None
    error = trace.surfaced.error
    error = replace(error, message=_OWN_FRAME.sub("", error.message).rstrip())
    found = text.finding(
        "collate-error",
        trace,
        f"pinning a batch raised {error.type} in {where}",
        text.traceback(error),
        "The batch was read and collated. pin_memory=True then copies each of its tensors, and "
        "calls the pin_memory() of any object that has one.",
        fixes=[_FOR_OVERLAP if text.says(error, _OVERLAPS) else None],
        _error=error,
        _reached=True,
    )
    if trace.has(CudaSimulated):
        found.basis, found._no_script = "predicted", "torch pins only where there is a GPU"
    return found


def _where_pinned(error: ErrorInfo) -> str | None:
    if text.says(error, _FROM_THE_THREAD):
        return "torch's pin thread"
    if any(frame.file.endswith(_PINNING_FILE) for frame in error.frames):
        return "the training process"
    return None
