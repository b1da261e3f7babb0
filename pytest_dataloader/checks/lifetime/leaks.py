"""Processes or threads that each epoch starts and none ends, until the machine has no more.

Pools that fill up, and helpers that take a moment to finish, also grow for a time. So an extra run
of more epochs must show something left by every one of them, also after a pause.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import NO_SAMPLES, ExtraRuns, Inconclusive
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.programs import Experiment, Pass
from pytest_dataloader.protocol.progress import Alive, Living, Started

#: The epochs of the extra run. What keeps this many alive on purpose is taken for a leak.
_EPOCHS = 8

_THREADS_AFTER = """\
def alive_after(batches):
    for _ in batches:
        pass
    return sum(thread.name != "QueueFeederThread" for thread in threading.enumerate())"""
#: A worker's children have no parent by then, so they are known by their process group.
_PROCESSES_AFTER = """\
def alive_after(batches):
    for _ in batches:
        pass
    rows = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError), open(path) as file:
            rows.append(file.read().rpartition(")")[2].split()[:3])
    ours = str(os.getpid()), str(os.getpgrp())
    return sum(state != "Z" and (up in ours or group in ours) for state, up, group in rows)"""
_FIX = (
    "Start it once and use it in every epoch, or end it when its epoch ends: with a `with` "
    "block, or in a `finally` around the loop that yields."
)
_FIX_IN_WORKER = text.fix(
    "Workers are new in each epoch, and what one starts outlives it. Have the worker end it "
    "as it leaves. A forked worker runs no atexit handlers, but it does run this:",
    text.code("multiprocessing.util.Finalize(None, process.kill, exitpriority=0)"),
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [ComparingCheck("process-leak", left_alive, order=60, applies=_may_leak)]


@dataclass(frozen=True)
class _Leak:
    #: What the last epoch left.
    left: Sequence[Living]
    #: How many were alive after each epoch.
    totals: Sequence[int]
    started: Started | None

    @property
    def what(self) -> str:
        if self.left[0].is_thread:
            return count(len(self.left), "more thread")
        return count(len(self.left), "more process", "more processes")

    @property
    def line(self) -> Frame | None:
        """The last on the way to the start that is the user's, or else a library's."""
        frames = text.own_frames(self.started.frames) if self.started else []
        for origin in ("user", "library"):
            for frame in reversed(frames):
                if origin_of(frame.file) == origin:
                    return frame
        return None

    def __str__(self) -> str:
        where = f", started at {text.place(self.line)}" if self.line else ""
        return f"each epoch leaves {self.what} alive{where}"


def _of_kind(alive: Alive, is_thread: bool) -> dict[int, Living]:
    return {each.number: each for each in alive.living if each.is_thread == is_thread}


def _own_lists(run: Trace) -> list[Alive]:
    return [alive for alive in run.all(Alive) if alive.place.loader == run.current]


def _counts(alive: Alive) -> Counter[bool | str]:
    """Processes also count by name, so that a helper which is about to end hides no other kind."""
    names = (each.name for each in alive.living if not each.is_thread)
    return Counter([*names, *(each.is_thread for each in alive.living)])


def _may_leak(real: Trace) -> bool:
    counts = map(_counts, _own_lists(real))
    rises = [set(new - old) & {*old, False, True} for old, new in itertools.pairwise(counts)]
    return bool(rises and set.intersection(*rises))


def left_alive(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    try:
        run = extra_runs.run(
            map(Pass, range(_EPOCHS)),
            NO_SAMPLES,
            Experiment(trace_starts=True),
            start=real.way_of_loading,
            batches=real.plan.settings.batches,
        )
    except Inconclusive as reason:
        caveats.append(f"each epoch left more processes or threads alive, but {reason}")
        return
    leak = _leak_in(run, is_thread=False) or _leak_in(run, is_thread=True)
    if leak and run.cut_short:
        caveats.append(f"{leak}; cutting the epochs short may be the cause")
    elif leak:
        yield _finding(real, leak)


def _leak_in(run: Trace, is_thread: bool) -> _Leak | None:
    # The last list was made after a pause.
    *lists, at_rest = _own_lists(run)
    staying = _of_kind(at_rest, is_thread)
    epochs = [
        {number: each for number, each in _of_kind(alive, is_thread).items() if number in staying}
        for alive in lists
    ]
    left = [
        [each for number, each in after.items() if number not in before]
        for before, after in itertools.pairwise(epochs)
    ]
    if not (left and all(left)):
        return None
    # A process is told of by each of the calls that its start went through, the outermost last.
    starts = {each.number: each for each in run.all(Started)}
    known = [starts[each.number] for each in left[-1] if each.number in starts]
    first = min(known, key=run.all(Started).index, default=None)
    names = {each.number: each.name for each in known if each.name}
    last = [each._replace(name=names.get(each.number, each.name)) for each in left[-1]]
    totals = [len(alive) - len(epochs[0]) + len(left[0]) for alive in epochs]
    return _Leak(last, totals, first)


def _claim(is_thread: bool) -> Claim:
    imports = ("import contextlib", "import glob", "import os")
    return Claim(
        lines=("alive = load(args.workers)",),
        condition="alive[-1] <= alive[0]",
        message="each epoch leaves more alive",
        measure="alive_after({batches})",
        helpers=(_THREADS_AFTER if is_thread else _PROCESSES_AFTER,),
        imports=("import threading",) if is_thread else imports,
    )


def _finding(real: Trace, leak: _Leak) -> Finding:
    names = text.first_few(list(dict.fromkeys(each.name for each in leak.left)))
    in_worker = leak.started is not None and leak.started.worker >= 0
    is_thread = leak.left[0].is_thread
    if leak.started:
        evidence = text.block(*text.stack(leak.started.frames))
    else:
        evidence = "A shell or native code started it, so the line is not known."
    return text.finding(
        "process-leak",
        real,
        str(leak),
        evidence,
        f"The last epoch left {names}. Over {len(leak.totals)} epochs their number went "
        f"{', '.join(map(str, leak.totals))}.",
        fixes=[_FIX_IN_WORKER if in_worker and not is_thread else _FIX],
        worker=leak.started.worker if leak.started and in_worker else None,
        without_workers=not real.loader.workers or (leak.started is not None and not in_worker),
        _claim=_claim(is_thread),
        _no_script="check it with no workers, in the main cell"
        if in_worker and is_thread
        else None,
    )
