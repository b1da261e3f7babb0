"""The pieces that findings are written from.

What comes from the user's code is clipped here, so that no message can flood a terminal.
"""

from __future__ import annotations

import itertools
import linecache
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.codes import link_to
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.model.redaction import redact
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.statuses import exit_status
from pytest_dataloader.protocol.faults import Culprit, ProcessState
from pytest_dataloader.protocol.progress import LoaderInfo, Phase

#: An error's message may hold a whole tensor or file, so it is clipped to this many characters.
_LONGEST_MESSAGE = 2000
#: These are clipped harder, since each should stay within a few lines.
_LONGEST_HEADLINE = 300
_LONGEST_SOURCE_LINE = 200
_LONGEST_INDEX = 80
#: A deeper stack loses its middle, since its two ends tell who called and what failed.
_MOST_FRAMES = 16
#: A longer chain of errors loses its middle too.
_MOST_LINKS = 4
#: A frame of a traceback that is quoted in a message, with the lines of source below it.
_QUOTED_FRAME = re.compile(r'^ *File "([^"\n]+)", line \d+.*\n(?: {4}.*\n)*', re.MULTILINE)
#: A finding's first line names no more objects than this.
_MOST_NAMED = 4
#: Our hooks that sit between a user's frames, not below all of them, by path in the package.
_IN_BETWEEN = (
    "child/taps/cuda.py",
    "child/taps/queues.py",
    "child/taps/sharing.py",
    "child/follow/iterations.py",
    "child/follow/hooks.py",
    "child/trainer/children/worker_processes.py",
    "child/trainer/following.py",
    "objects/loaders/held.py",
    "compat/child_processes.py",
    "compat/loader_hooks.py",
    "compat/patches.py",
    "compat/torch_internals.py",
    "objects/loaders/builders.py",
)
#: Python's own frames that only start a process or a script. They are folded, as torch's are.
_PLUMBING = re.compile(r"multiprocessing|threading\.py|contextlib\.py|runpy|importlib|<string>")
_DOING = {
    Phase.BOOT: "starting up",
    Phase.SOURCE: "building the loader",
    Phase.START: "starting a worker",
    Phase.INIT: "running worker_init_fn",
    Phase.SAMPLER: "running the sampler",
    Phase.CALLBACK: "running the training step",
    Phase.LOOP: "waiting for a batch",
}


def cell_of(trace: Trace) -> Cell:
    """The cell, with the loader's own values filled in."""
    cell, info = trace.plan.cell, trace.loader
    if not trace.loaders:
        return cell
    if not info.any_workers:
        # A script's last loader may have no workers, though an earlier one has.
        info = next((each for each in trace.loaders.values() if each.workers), info)
    start = info.start or cell.start
    return Cell(cell.id, start, info.any_workers, info.prefetch, info.persistent)


def finding(
    code: str,
    trace: Trace,
    headline: str,
    *evidence: str | None,
    fixes: Iterable[str | None] = (),
    notes: Iterable[str | None] = (),
    **facts: Any,
) -> Finding:
    """Leaves out the paragraphs that are None."""
    shown, advice, rest = (list(filter(None, each)) for each in (evidence, fixes, notes))
    if trace.plan.settings.world_size > 1:
        facts.setdefault("rank", trace.rank)
    made = Finding(code, headline, shown, advice, rest, link=link_to(code), **facts)
    locate(made, trace)
    return made


def locate(found: Finding, trace: Trace) -> None:
    """Says in which cell, rank and loader a fault occurred."""
    found.conditions = str(cell_of(trace))
    if trace.loaders and not (trace.loader.workers or trace.loader.foreign or trace.is_host):
        found.conditions = "no workers"
    if (size := trace.plan.settings.world_size) > 1:
        ranks = f"{size} ranks" if found.rank is None else f"rank {found.rank} of {size}"
        found.conditions += f"; {ranks}"
    found.notes += _about_the_loader(trace)


def _about_the_loader(trace: Trace) -> list[str]:
    info, default_start = trace.loader, trace.plan.cell.start
    notes = []
    if trace.member and trace.member.name and trace.member.size == 1:
        notes.append(f"This is in {trace.member.name}, which the script started.")
    if info.label:
        notes.append(f"The loader is the source's {info.label}.")
    if info.built_at:
        notes.append(f"The loader is built at {built_at(trace, info)}.")
    if default_start not in (trace.start, "main"):
        notes.append(f"The code chose {trace.start}, where the default is {default_start}.")
    return notes


def unasked(look: str, setting: str) -> str:
    """A note on a finding that came from a look."""
    return f"{look} showed this, after the cell itself had passed. {setting} leaves that look out."


def built_at(trace: Trace, info: LoaderInfo) -> str | None:
    """Where one function builds several loaders, the line that called it tells them apart."""
    if not info.built_at:
        return None
    alike = [each for each in trace.loaders.values() if each.built_at == info.built_at]
    for depth in range(1, len(info.built_from) + 1):
        if len({each.built_from[-depth:] for each in alike}) > 1:
            return f"{place(info.built_at)} (from {place(info.built_from[-depth])})"
    return place(info.built_at)


def fix(*paragraphs: str) -> str:
    """One fix that has code, or several steps."""
    return "\n\n".join(paragraphs)


def block(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def code(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    # A secret that was cut in two could no longer be recognised.
    text = redact(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} more characters] {text[-limit // 2 :]}"


def listed(items: Sequence[Any], most: int = 16) -> str:
    shown = [clip(repr(item), _LONGEST_INDEX) for item in items[:most]]
    if len(items) > most:
        shown.append(f"and {len(items) - most:,} more")
    return f"[{', '.join(shown)}]"


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED])


def process(worker: int) -> str:
    return f"worker {worker}" if worker >= 0 else "the training process"


def worker_of(worker: int) -> int | None:
    return worker if worker >= 0 else None


def subject(trace: Trace, indices: Sequence[Any]) -> str:
    """The samples at these indices, as a reader would name them."""
    if trace.loader.foreign:
        return f"batch {indices[-1]} of {trace.loader.name}" if indices else trace.loader.name
    if trace.loader.stream:
        return f"item {indices[-1]} of the stream" if indices else "iter(dataset)"
    if not indices:
        return "the dataset"
    if len(indices) == 1:
        return f"dataset[{clip(repr(indices[0]), _LONGEST_INDEX)}]"
    return f"the batch {listed(indices)}"


def doing(trace: Trace, state: ProcessState) -> str:
    """What a process was doing when it died or was found stuck."""
    if state.phase == Phase.FETCH:
        return f"reading {subject(trace, state.indices)}"
    if state.phase == Phase.COLLATE:
        return f"collating {listed(state.indices)}"
    return _DOING.get(state.phase, "between batches")


def place(frame: Frame) -> str:
    file = frame.file
    if origin_of(file) in ("library", "torch"):
        file = re.split(r"(?:site|dist)-packages[/\\]", file)[-1]
    elif origin_of(file) == "python":
        file = re.split(r"/python\d\.\d+t?/|\\Lib\\", file)[-1]
    else:
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{frame.line}"


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The frames above the plugin's, from the first that is not plumbing."""
    kept = list(frames)
    while kept and origin_of(kept[-1].file) == "plugin":
        kept.pop()
    # The frames up to our last call into the user's code only show how the plugin got there.
    begin = max((position for position, frame in enumerate(kept) if _calls_in(frame)), default=0)
    kept = [frame for frame in kept[begin:] if origin_of(frame.file) != "plugin"]
    return list(itertools.dropwhile(_is_folded, kept)) or kept[-1:]


def _calls_in(frame: Frame) -> bool:
    """Whether the frame is ours, and is not a hook that the user's own code called."""
    if origin_of(frame.file) != "plugin":
        return False
    _, _, path_in_package = frame.file.replace(os.sep, "/").rpartition("/pytest_dataloader/")
    return path_in_package not in _IN_BETWEEN


def _is_folded(frame: Frame) -> bool:
    origin = origin_of(frame.file)
    return origin == "torch" or (origin == "python" and bool(_PLUMBING.search(frame.file)))


def stack(frames: Sequence[Frame]) -> list[str]:
    """From the user's first frame, with each stretch of other code folded."""
    shown = own_frames(frames)
    shown = list(itertools.dropwhile(lambda frame: not _is_users(frame), shown)) or shown
    entries = []
    for is_users, group in itertools.groupby(shown, _is_users):
        if is_users:
            entries += [_entry(list(repeats)) for _, repeats in itertools.groupby(group)]
        else:
            entries += _folded_entries(list(group))
    if len(entries) > _MOST_FRAMES:
        end = _MOST_FRAMES // 2
        entries[end:-end] = [f"({len(entries) - _MOST_FRAMES} more frames)"]
    return entries


def _is_users(frame: Frame) -> bool:
    return origin_of(frame.file) == "user"


def _folded_entries(frames: list[Frame]) -> list[str]:
    """A library's first frame stays too, since it names the function that was called."""
    called = [frames.pop(0)] if len(frames) > 1 and not _is_folded(frames[0]) else []
    *hidden, last = frames
    entry = f"{place(last)} in {last.function}"
    if hidden:
        entry += f" ({len(hidden)} more folded)"
    if not _is_folded(last):
        entry += _source_of(last)
    return [*(f"{place(frame)} in {frame.function}" for frame in called), entry]


def _source_of(frame: Frame) -> str:
    source = linecache.getline(frame.file, frame.line).strip()
    return f"\n    {clip(source, _LONGEST_SOURCE_LINE)}".rstrip()


def _entry(repeats: list[Frame]) -> str:
    """For one frame, which a recursion may have repeated."""
    frame = repeats[0]
    heading = f"{place(frame)} in {frame.function}"
    if len(repeats) > 1:
        heading += " (repeated)"
    return heading + _source_of(frame)


def last_stack(state: ProcessState) -> str:
    """Where a dead process was."""
    return block(*stack(state.frames)) or "It left no Python stack."


def _are_alike(one: ErrorInfo, other: ErrorInfo) -> bool:
    return bool(one.frames) and (one.type, one.frames) == (other.type, other.frames)


def traceback(error: ErrorInfo) -> str:
    """The error with its chain, first cause first. An error in between gets only one line."""
    first, *later = reversed(list(error.chain()))
    # A read that calls itself from its handler chains one error again and again.
    pairs = itertools.pairwise([first, *later])
    steps = [
        (before, each) for before, each in pairs if each is error or not _are_alike(before, each)
    ]
    lines = [_with_frames(first)]
    if len(steps) > _MOST_LINKS:
        lines.append(f"  (and {len(steps) - _MOST_LINKS} more errors in the chain)")
    for before, each in steps[-_MOST_LINKS:]:
        link = "  which caused:" if each.explicit else "  and while that was handled:"
        if _are_alike(before, each) or (before is not first and _are_alike(first, before)):
            link = "  and after more of the same:"
        lines += [link, _with_frames(each) if each is error else _in_one_line(each)]
    return "\n".join(lines)


def _with_frames(error: ErrorInfo) -> str:
    message = _QUOTED_FRAME.sub(_kept_if_users, str(error))
    lines = [block(*stack(error.frames), clip(message, _LONGEST_MESSAGE))]
    return "\n".join([*lines, *(block(traceback(member)) for member in error.members)])


def _kept_if_users(quoted: re.Match[str]) -> str:
    return quoted[0] if origin_of(quoted[1]) == "user" else ""


def _in_one_line(error: ErrorInfo) -> str:
    own = [frame for frame in error.frames if _is_users(frame)]
    return block(f"{headline(error)}, at {place(own[-1])}" if own else headline(error))


def unpicklable(culprits: Sequence[Culprit]) -> str:
    """Each object with what pickle said about it. Empty if there are none."""
    lines = []
    for each in culprits:
        heading = f"{each.path}: {each.type}"
        if each.defined_at:
            heading += f", defined at {place(each.defined_at)}"
        lines += [heading, f"    {clip(each.message, _LONGEST_HEADLINE)}"]
    return block(*lines)


def headline(error: ErrorInfo) -> str:
    return clip(str(error).partition("\n")[0], _LONGEST_HEADLINE)


def reason(found: Finding) -> str:
    """A finding in one line, with its error's own words, for a caveat."""
    return f"{found.first_line}: {headline(found._error)}" if found._error else found.first_line


def surfaced(trace: Trace) -> str:
    """What the training loop saw."""
    if trace.surfaced:
        return headline(trace.surfaced.error)
    if trace.crashed:
        state = trace.crashed[0]
        who = "worker" if state.worker >= 0 else "process"
        return f"a dead {who}, {exit_status(state.code)}"
    return "no error" if trace.finished else "a hang"


def says(error: ErrorInfo, pattern: str) -> bool:
    return any(re.search(pattern, each.message) for each in error.chain())
