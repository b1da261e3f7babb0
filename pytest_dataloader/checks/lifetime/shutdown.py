"""A worker that does not leave when its epoch ends. torch waits for it, ends it, and says nothing.

A busy machine, or a slow last sample, also keeps torch waiting. So the worker itself must have told
what it was waiting for, well after its loop had ended.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.protocol.progress import Lingering, WaitedForExit

#: A shorter wait at the end of an epoch is not worth a caveat.
_NOTABLE_SECONDS = 2.0
#: A pool's threads all wait in one place, so a few say as much as all.
_MOST_THREADS = 3

_CLAIM = Claim(
    lines=("seconds = load(args.workers)[0]",),
    condition="seconds < 4",
    message="the workers are slow to leave",
    measure="seconds_after_last({batches})",
    helpers=(
        "def seconds_after_last(batches):\n"
        "    arrived = [time.monotonic() for _ in batches]\n"
        "    del batches\n"
        "    return time.monotonic() - arrived[-1]",
    ),
    imports=("import os", "import time"),
    afterwards=("os._exit(0)  # with no workers, this process may be the one that cannot leave",),
)
_FOR_A_THREAD = text.fix(
    "Python waits for each thread that is not a daemon. Make it one before it starts, or "
    "stop it when its work is done:",
    text.code("thread.daemon = True"),
)
_FOR_A_POOL = text.fix(
    "Python finishes all that was given to a ThreadPoolExecutor before it leaves. Run work "
    "that is endless, or that may be lost, in a daemon thread:",
    text.code("threading.Thread(target=work, daemon=True).start()"),
)
_FOR_A_QUEUE = text.fix(
    "The worker put more on a multiprocessing queue than anyone has taken. Read the queue "
    "while the epoch runs. Or, if the rest may be lost, call this in the worker:",
    text.code("queue.cancel_join_thread()"),
)
_FOR_A_HOOK = (
    "Give that wait a timeout, or do the work before the worker leaves. With "
    "persistent_workers=True the time is lost only once."
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [ComparingCheck("slow-shutdown", slow_to_leave, order=5, applies=_has_lingered)]


@dataclass(frozen=True)
class _Obstacle:
    name: str
    stacks: Sequence[Sequence[Frame]]
    fix: str


def _first_own(frames: Sequence[Frame]) -> Frame | None:
    """The outermost frame that is the user's, or else a library's."""
    for origin in ("user", "library"):
        for frame in text.own_frames(frames):
            if origin_of(frame.file) == origin:
                return frame
    return None


def _waits_in(state: Lingering, file: str, function: str) -> bool:
    return any(each.file.endswith(file) and each.function == function for each in state.frames)


def _obstacle(state: Lingering) -> _Obstacle | None:
    if _waits_in(state, "queues.py", "_finalize_join"):
        return _Obstacle("the thread QueueFeederThread, of a queue that is full,", [], _FOR_A_QUEUE)
    if _waits_in(state, "threading.py", "_shutdown"):
        return _thread_in(state)
    # A fork's stack goes on below the worker's own start, into the code that forked it.
    starts = [at for at, each in enumerate(state.frames) if each.function == "_bootstrap"]
    frames = state.frames[max(starts, default=0) :]
    if hook := _first_own(frames):
        return _Obstacle(f"the exit hook {hook.function}", [frames], _FOR_A_HOOK)
    return None


def _thread_in(state: Lingering) -> _Obstacle | None:
    awaited = [thread for thread in state.threads if not thread.is_daemon]
    # A pool's idle threads have no frames but Python's.
    awaited = [thread for thread in awaited if _first_own(thread.frames)] or awaited
    if not awaited:
        return None
    first = awaited[0]
    name = f"the thread {first.name!r}"
    if (target := _first_own(first.frames)) and f"({target.function})" not in first.name:
        name += f", which runs {target.function},"
    elif first.timed:
        name += f", a Timer that waits to call {first.timed},"
    stacks = list(dict.fromkeys(thread.frames for thread in awaited))[:_MOST_THREADS]
    is_pool = _waits_in(state, "thread.py", "_python_exit")
    return _Obstacle(name, stacks, _FOR_A_POOL if is_pool else _FOR_A_THREAD)


def _waits_of(real: Trace, state: Lingering) -> list[WaitedForExit]:
    """For all the workers of that one's epoch."""
    own = (state.place.loader, state.place.epoch)
    return [
        wait for wait in real.all(WaitedForExit) if (wait.place.loader, wait.place.epoch) == own
    ]


def _has_lingered(real: Trace) -> bool:
    return any(state.place.loader == real.current for state in real.all(Lingering))


# It goes first, since each extra run with workers would lose that time again.
def slow_to_leave(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    remarks = []
    own = (state for state in real.all(Lingering) if state.place.loader == real.current)
    for state in sorted(own, key=lambda each: (each.place.epoch, each.place.worker)):
        obstacle, waits = _obstacle(state), _waits_of(real, state)
        lost = sum(wait.seconds for wait in waits)
        if not obstacle or lost < _NOTABLE_SECONDS:
            continue
        gave_up = any(wait.in_vain and wait.place == state.place for wait in waits)
        # Persistent workers leave once, when training is over.
        if gave_up and not real.loader.persistent:
            yield _finding(real, state, obstacle, lost)
            return
        remarks.append(f"{_sentence(state, obstacle)} for {lost:.0f} s")
    caveats += remarks[:1]


def _sentence(state: Lingering, obstacle: _Obstacle) -> str:
    return f"{obstacle.name} keeps worker {state.place.worker} from leaving"


def _finding(real: Trace, state: Lingering, obstacle: _Obstacle, lost: float) -> Finding:
    return text.finding(
        "slow-shutdown",
        real,
        f"{_sentence(state, obstacle)}, so each epoch loses {lost:.0f} s",
        *(text.block(*text.stack(frames)) for frames in obstacle.stacks),
        "At the end of an epoch torch waits up to 5 s for each worker in turn. Then it ends those "
        "that are still there, in the middle of whatever they do, and says nothing.",
        fixes=[obstacle.fix],
        worker=state.place.worker,
        without_workers=False,
        _claim=_CLAIM,
    )
