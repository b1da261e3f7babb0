"""The pieces that findings are written from."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import signal
import textwrap
from collections.abc import Sequence
from typing import Any

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.model.result import Finding

_MESSAGE = 2000
_FRAMES = 16
_WIDTH = 100
#: Our hooks that sit between a user's frames, not below all of them.
_IN_BETWEEN = (
    "cuda.py",
    "sharing.py",
    "torch_internals.py",
    "script.py",
    "loader_hooks.py",
    "builders.py",
    "simulated_gpu.py",
)
_PLUMBING = re.compile(r"multiprocessing|threading\.py|contextlib\.py|runpy|importlib|<string>")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def cell_of(trace: Trace) -> Cell:
    """The cell, with the loader's own values filled in."""
    cell, info = trace.plan.cell, trace.loader
    if not trace.loaders:
        return cell
    if not info.workers:
        # A script's last loader may have no workers, though an earlier one has.
        info = next((each for each in trace.loaders.values() if each.workers), info)
    start = info.start or cell.start
    return Cell(cell.id, start, info.workers, info.prefetch, info.persistent)


def finding(code: str, trace: Trace, sentence: str, *parts: str | None, **facts: Any) -> Finding:
    """Parts that begin with a space are evidence or code. The others are prose."""
    info = trace.loader
    cell = cell_of(trace) if info.workers or not trace.loaders else "no workers"
    made = Finding(code, printable(f"{code}: {sentence} ({cell})"), **facts)
    built = f"The loader is built at {place(info.built_at)}." if info.built_at else None
    named = f"The loader is the source's {info.label}." if info.label else None
    own_choice = None
    if trace.start != trace.plan.cell.start:
        own_choice = f"The code chose {trace.start}, where the default is {trace.plan.cell.start}."
    add(made, *parts, named, built, own_choice)
    return made


def add(found: Finding, *parts: str | None) -> None:
    for part in filter(None, parts):
        found.text += "\n\n" + printable(part if part.startswith(" ") else wrap(part))


def wrap(prose: str) -> str:
    return "\n".join(
        textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False)
        for line in prose.splitlines()
    )


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def block(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def code(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} more characters] {text[-limit // 2 :]}"


def listed(items: Sequence[Any], most: int = 16) -> str:
    shown = ", ".join(clip(repr(item), 80) for item in items[:most])
    return f"[{shown}{f', and {len(items) - most:,} more' if len(items) > most else ''}]"


def process(worker: int) -> str:
    return f"worker {worker}" if worker >= 0 else "the training process"


def worker_of(worker: int) -> int | None:
    return worker if worker >= 0 else None


def subject(trace: Trace, indices: Sequence[Any]) -> str:
    """The samples at these indices, as a reader would name them."""
    if trace.loader.stream:
        return f"item {indices[-1]} of the stream" if indices else "iter(dataset)"
    if len(indices) == 1:
        return f"dataset[{clip(repr(indices[0]), 80)}]"
    return f"the batch {listed(indices)}" if indices else "the dataset"


def exit_status(code: int | None) -> str:
    if code is None or code >= 0:
        return "an unknown status" if code is None else f"exit code {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"{names.get(-code, 'signal')}({code})"


def place(frame: Frame) -> str:
    file = frame.file
    if origin_of(file) in ("library", "torch"):
        file = re.split(r"(?:site|dist)-packages/", file)[-1]
    elif origin_of(file) == "python":
        file = re.split(r"/python\d\.\d+t?/", file)[-1]
    else:
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{frame.line}"


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The frames above the plugin's, from the first that is not plumbing."""
    kept = list(frames)
    while kept and origin_of(kept[-1].file) == "plugin":
        kept.pop()
    ours = [
        position
        for position, frame in enumerate(kept)
        if origin_of(frame.file) == "plugin" and not frame.file.endswith(_IN_BETWEEN)
    ]
    kept = [each for each in kept[ours[-1] if ours else 0 :] if origin_of(each.file) != "plugin"]
    return list(itertools.dropwhile(_is_folded, kept)) or kept[-1:]


def _is_folded(frame: Frame) -> bool:
    origin = origin_of(frame.file)
    return origin == "torch" or (origin == "python" and bool(_PLUMBING.search(frame.file)))


def stack(frames: Sequence[Frame]) -> list[str]:
    entries = []
    for folded, group in itertools.groupby(own_frames(frames), _is_folded):
        run = list(group)
        if folded:
            more = f" ({len(run) - 1} more folded)" if run[1:] else ""
            entries.append(f"{place(run[-1])} in {run[-1].function}{more}")
            continue
        for frame, repeats in itertools.groupby(run):
            source = clip(linecache.getline(frame.file, frame.line).strip(), 200)
            again = " (repeated)" if list(repeats)[1:] else ""
            entries.append(f"{place(frame)} in {frame.function}{again}\n    {source}".rstrip())
    if len(entries) > _FRAMES:
        entries[_FRAMES // 2 : -_FRAMES // 2] = [f"({len(entries) - _FRAMES} more frames)"]
    return entries


def traceback(error: ErrorInfo) -> str:
    """The error with its chain, first cause first."""
    lines = [traceback(error.cause)] if error.cause else []
    if error.cause:
        lines.append("  which caused:" if error.explicit else "  and while that was handled:")
    lines.append(block(*stack(error.frames), clip(str(error), _MESSAGE)))
    return "\n".join([*lines, *(block(traceback(member)) for member in error.members)])


def headline(error: ErrorInfo) -> str:
    return clip(str(error).partition("\n")[0], 300)


def surfaced(trace: Trace) -> str:
    """What the training loop saw."""
    if trace.surfaced:
        return headline(trace.surfaced.error)
    for state in trace.crashed:
        return f"a dead {'worker' if state.worker >= 0 else 'process'}, {exit_status(state.code)}"
    return "no error" if trace.finished else "a hang"


def says(error: ErrorInfo, pattern: str) -> bool:
    return any(re.search(pattern, each.message) for each in error.chain())
