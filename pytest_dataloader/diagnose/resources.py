"""A process that ran out of descriptors."""

from __future__ import annotations

from ..model.events import Failure
from ..model.result import Finding
from ..model.trace import Trace
from ..model.units import count
from . import text

_OUT_OF_FILES = "Too many open files|received 0 items of ancdata"


def out_of_files(trace: Trace, failures: list[Failure]) -> Finding | None:
    def is_out(failure: Failure) -> bool:
        held = failure.descriptors
        full = held is not None and held.limit - sum(held.kinds.values()) <= 1
        return full or text.says(failure.error, _OUT_OF_FILES)

    if not (failure := next(filter(is_out, failures), None)):
        return None
    held, who = failure.descriptors, text.process(failure.place.worker)
    census = None
    cure = "Close each file after reading it (`with open(...)`), or keep a bounded cache of them."
    if held:
        kinds = ", ".join(f"{many} {kind}" for kind, many in held.kinds.items())
        census = f"It holds {kinds}."
        census += f" One of the files is {held.example}." if held.example else ""
        census += f" {held.holder} keeps them open." if held.holder else ""
        if next(iter(held.kinds)) == "shared-memory tensors":
            cure = (
                "Each tensor from a worker keeps a descriptor for as long as it lives. Keep "
                "copies (tensor.clone()), put fewer tensors in a batch, or call "
                'torch.multiprocessing.set_sharing_strategy("file_system").'
            )
    limit = held.limit if held else trace.plan.settings.open_files
    return text.finding(
        "open-files-exhausted",
        trace,
        f"{who} reached its limit of {count(limit, 'open file') if limit else 'open files'}",
        text.traceback(failure.error),
        census,
        f"Fix: {cure}",
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        culprits=[held.holder] if held and held.holder else [],
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )
