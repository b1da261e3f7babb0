"""A script that starts workers when it is imported, as each spawned worker imports it.

Such a worker fails as it boots, so this check comes before the one for a failed unpickling.
From Python 3.14 the fork server imports the script first, and dies of it with no tap to tell.
"""

from __future__ import annotations

import ast
import linecache

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Unguarded
from pytest_dataloader.protocol.progress import Phase

#: multiprocessing refuses in these words to start a process from one that is still importing.
_STILL_IMPORTING = "bootstrapping phase"
#: What starting a process raises when the fork server has died.
_LOST_SERVER = {"builtins.ConnectionError", "builtins.EOFError"}


def pytest_dataloader_checks() -> list[Check]:
    return [Check("missing-main-guard", unguarded, is_cause=True, order=50)]


def unguarded(trace: Trace) -> Finding | None:
    if event := trace.last(Unguarded):
        return _finding(trace, event.at)
    if line := _line_that_ended_the_fork_server(trace):
        return _finding(trace, line)
    failure = faults.in_phase(trace, Phase.BOOT)
    if not (failure and text.says(failure.error, _STILL_IMPORTING)):
        return None
    frames = text.own_frames(failure.error.frames)
    return _finding(trace, next(iter(frames), None))


def _line_that_ended_the_fork_server(trace: Trace) -> Frame | None:
    for failure in faults.with_surfaced(trace):
        frames = failure.error.frames
        is_starting = any(frame.file.endswith("forkserver.py") for frame in frames)
        if is_starting and _LOST_SERVER.intersection(failure.error.bases):
            outermost = text.own_frames(frames)[0]
            if outermost.function == "<module>" and _runs_on_import(outermost):
                return outermost
    return None


def _runs_on_import(line: Frame) -> bool:
    """Whether the file can be read, and no `if` around this line asks for `__name__`."""
    try:
        module = ast.parse("".join(linecache.getlines(line.file)))
    except SyntaxError:
        return False
    guards = (
        node
        for node in ast.walk(module)
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    )
    is_guarded = any(guard.lineno <= line.line <= (guard.end_lineno or 0) for guard in guards)
    return bool(module.body) and not is_guarded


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
