"""A script that starts workers when it is imported, as each spawned worker imports it.

Such a worker fails as it boots, so this check comes before the one for a failed unpickling.
"""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Unguarded
from pytest_dataloader.protocol.progress import Phase

#: multiprocessing refuses in these words to start a process from one that is still importing.
_STILL_IMPORTING = "bootstrapping phase"


def pytest_dataloader_checks() -> list[Check]:
    return [Check("missing-main-guard", unguarded, is_cause=True, order=50)]


def unguarded(trace: Trace) -> Finding | None:
    if event := trace.last(Unguarded):
        return _finding(trace, event.at)
    failure = faults.in_phase(trace, Phase.BOOT)
    if not (failure and text.says(failure.error, _STILL_IMPORTING)):
        return None
    frames = text.own_frames(failure.error.frames)
    return _finding(trace, next(iter(frames), None))


def _finding(trace: Trace, line: Frame | None) -> Finding:
    where, source = "the script", None
    if line:
        where, source = text.place(line), text.block(*text.stack([line]))
    return text.finding(
        "missing-main-guard",
        trace,
        f"{where} starts workers when the script is imported",
        source,
        "Each of these workers imports the script, so each would run it again from the top.",
        fixes=[
            text.fix(
                "Put the script's work under a guard:",
                text.code('if __name__ == "__main__":', "    main()"),
            )
        ],
        without_workers=False,
    )
