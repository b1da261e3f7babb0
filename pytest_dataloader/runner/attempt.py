"""A cell's real run, in the right kind of trainer, and the runs that tell whose fault a fault is.

A second run never erases a first, since the first may have warmed a cache. A finding is dropped
only on evidence that the plugin caused it, and the result then says so.
"""

from __future__ import annotations

import sys
import threading
import types
from dataclasses import replace
from typing import Any

import psutil

from pytest_dataloader.checks import registry, text
from pytest_dataloader.checks.errors import crashes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.cell import MAIN
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.model.result import Finding
from pytest_dataloader.objects.graph import attributes, is_a, walk
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.protocol.faults import Failure, Hidden
from pytest_dataloader.protocol.job import Job, ScriptLimits
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import NotBegun, Phase, host_of
from pytest_dataloader.protocol.scripts import LengthShortened
from pytest_dataloader.runner import gpu
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.launchers.fresh import CannotStart
from pytest_dataloader.runner.launchers.kinds import FORK, FRESH, LAUNCHERS
from pytest_dataloader.runner.supervisor import supervise

#: Time that a new interpreter needs to import torch on a busy machine.
FRESH_START = 10.0
#: A repeat is not kept waiting for the whole `stall`, but never less than this.
_SHORT_STALL = 5.0
_SPOILT_BY_FORK = (
    "Cannot re-initialize CUDA in forked|autograd's threading|CUDA error: initialization error"
)
_NO_GROUP = "Default process group has not been initialized"
Outcome = tuple[Trace, Finding | None]
_FUNCTIONS = ("collate_fn", "worker_init_fn")


def attempt(job: Job, plan: Plan, caller: Caller) -> Outcome:
    trace = first_run(job, plan, caller)
    found = _diagnose(trace)
    if found and _needs_group(job, trace):
        plan = replace(plan, settings=replace(plan.settings, group_of_one=True))
        trace = first_run(job, plan, caller)
        found = _diagnose(trace)
    if (owns := _dataset_owns_workers(job, trace, found)) is not None:
        plan = replace(plan, settings=replace(plan.settings, datasets_own_workers=owns))
        trace = first_run(job, plan, caller)
        found = _diagnose(trace)
    caller = caller.quietly()
    if found and found.code == "source-error" and trace.has(LengthShortened):
        # The script may compute with `len(loader)`, so it gets another run with the true one.
        job = limited_as(job, trace.having(LengthShortened, []))
        trace = supervise(job, plan, LAUNCHERS[trace.trainer], caller)
        trace.caveats.append(
            f"the script raised {found.surfaced_as} when len(loader) was cut to `batches`, so "
            "this is a second run, with the true length"
        )
        found = _diagnose(trace)
    if found and found.code == "worker-crash" and _room_cures_bus_error(job, trace, caller):
        trace.cured_by_room = True
        found = _diagnose(trace)
    if not found:
        is_empty_script = job.script and not trace.loaders
        return trace, crashes.no_loader(trace) if is_empty_script else None
    if found.code == "shm-exhausted":
        trace.with_room = _with_room(job, trace, caller)
        return trace, _diagnose(trace)
    if found.code == "source-error" and job.script and trace.cut_short:
        trace.caveats.append(
            f"the script raised {found.surfaced_as} after an epoch was cut short, which may be "
            "the cause; batches=all settles that"
        )
        return trace, None
    if trace.trainer == FORK.kind:
        return _clear_the_fork(job, trace, found, caller)
    return trace, found


def _needs_group(job: Job, trace: Trace) -> bool:
    """A script makes its own, and an object that the test built has done without one."""
    plan = trace.plan
    if job.script or sources.is_built(job.source) or plan.in_group:
        return False
    failures = [*trace.failures, *filter(None, [trace.surfaced])]
    lacks_one = any(text.says(each.error, _NO_GROUP) for each in failures)
    return lacks_one and "world_size" in plan.settings.unset


def _dataset_owns_workers(job: Job, trace: Trace, found: Finding | None) -> bool | None:
    """What the run has shown, where that is not what the dataset's attributes led us to think."""
    if (
        job.script
        or trace.plan.cell == MAIN
        or trace.plan.settings.datasets_own_workers is not None
    ):
        return None
    if found:
        error = found._error
        is_nested = error and text.says(error, "daemonic processes are not allowed")
        in_loader = error and any(frame.function == "_get_iterator" for frame in error.frames)
        return True if is_nested and in_loader and not trace.loader.own_workers else None
    owners = {number for number, info in trace.loaders.items() if info.owns_workers}
    have_read = {host_of(number) for number in trace.batches_from}
    return False if owners and owners.isdisjoint(have_read) else None


def limited_as(job: Job, trace: Trace) -> Job:
    """Pins a script's limits to this run's, so that a rerun follows the same code path."""
    if not job.script or job.source.limits:
        return job
    settings = trace.plan.settings
    limits = ScriptLimits(settings.batches, settings.epochs, trace.has(LengthShortened))
    return replace(job, source=replace(job.source, limits=limits))


def short_stall(trace: Trace) -> float:
    """The `stall` for a repeat of this run."""
    return min(trace.plan.settings.stall, max(_SHORT_STALL, 2 * trace.working_seconds))


def run_fresh(job: Job, plan: Plan, caller: Caller) -> Trace:
    """Raises `CannotStart` if the job never reached the new interpreter."""
    trace = supervise(job, plan, FRESH, caller)
    halted = [state for state in [*trace.crashed, *trace.stuck] if state.worker < 0]
    if not_begun := trace.last(NotBegun):
        raise CannotStart(not_begun.reason)
    if any(state.phase == Phase.BOOT for state in halted):
        raise CannotStart("a new interpreter died or hung while loading it")
    return trace


def first_run(job: Job, plan: Plan, caller: Caller) -> Trace:
    """One run, in the kind of trainer that the settings and this process call for."""
    asked = plan.settings.trainer
    if not CAN_FORK:
        return _without_fork(job, plan, caller)
    kind = caller.usual_trainer if asked == "auto" else asked
    if plan.memory_limit and job.script and plan.settings.writes == "discard":
        # A confined fork may not read the share of the test's memory that it must leave out.
        kind = "fresh"
    spoilt = gpu.why_a_fork_fails() if kind == "fork" else None
    if spoilt and asked == "fork":
        raise UsageError(f"trainer=fork cannot work here, since {spoilt}: use trainer=auto")
    if kind == "fork" and not spoilt:
        return supervise(job, plan, FORK, caller)
    try:
        return run_fresh(job, plan, caller)
    except CannotStart as error:
        obstacle = f"{error}; pass a function that builds the loader"
    if not spoilt:
        raise UsageError(f"trainer=fresh cannot take this source: {obstacle}")
    trace = supervise(job, plan, FORK, caller)
    why = f"{spoilt}, and a fresh trainer cannot take this source: {obstacle}"
    failures = trace.failures or ([trace.surfaced] if trace.surfaced else [])
    if any(each.place.worker < 0 and text.says(each.error, _SPOILT_BY_FORK) for each in failures):
        raise UsageError(f"the trainer cannot use the GPU, since {why}")
    trace.caveats.append(f"CUDA was simulated, since {why}")
    return trace


def _without_fork(job: Job, plan: Plan, caller: Caller) -> Trace:
    if plan.settings.trainer == "fork":
        raise UsageError("trainer=fork cannot work here, since Windows has no fork")
    try:
        return run_fresh(job, plan, caller)
    except CannotStart as error:
        if trace := _trace_of_unpicklable(job, plan):
            return trace
        raise UsageError(
            f"on Windows the source goes to a new interpreter, but {error}; pass a function that "
            "builds the loader"
        ) from None


def _diagnose(trace: Trace) -> Finding | None:
    if trace.refusal:
        raise UsageError(trace.refusal)
    return registry.cause(trace)


def _is_same(found: Finding, other: Finding | None) -> bool:
    return other is not None and other.code == found.code


def _clear_the_fork(job: Job, trace: Trace, found: Finding, caller: Caller) -> Outcome:
    """A fork has none of the test process's threads, and so may fail where training would not."""
    if found.worker is not None:
        if found.code == "hang" and trace.start == "fork" and not trace.has(Hidden):
            found.notes.append(
                "The worker also inherited what earlier tests left in the test process. The "
                "`confirm` setting tells whether it hangs in a new interpreter too.",
            )
        return trace, found
    lost = _threads_serving(job.source)
    # macOS's own libraries abort in a fork, whatever the source is.
    may_be_spoilt = sources.is_built(job.source) or sys.platform == "darwin"
    crashed = found.code == "worker-crash" and may_be_spoilt
    if not (found.code == "hang" or crashed or (lost and found._error)):
        return trace, found
    plan = replace(trace.plan, settings=replace(trace.plan.settings, stall=short_stall(trace)))
    if plan.settings.trainer == "auto" and caller.has_time(FRESH_START):
        try:
            return _compare_with_fresh(job, (trace, found), plan, caller)
        except CannotStart:
            pass
    if lost and found.code == "hang":
        trace.caveats.append(
            f"not checked: loading waited for the thread {lost[0]!r}, which a fork of the test "
            "process does not have; pass a function that builds the loader"
        )
        return trace, None
    if lost or sources.is_built(job.source):
        found.notes.append(
            "This run was forked from the test process, and a fork loses its threads, so that "
            "may be the cause. Pass a function that builds the loader to settle it.",
        )
    return trace, found


@changes.experiment(
    "Forking is blamed for a hang only if a fresh interpreter passes and a second fork fails.",
    test="test_a_second_run_does_not_erase_the_first",
    blind_spot="A caveat says that the runs disagreed.",
)
def _compare_with_fresh(job: Job, first: Outcome, short: Plan, caller: Caller) -> Outcome:
    trace, found = first
    assert found
    # The whole stall, since a run that gets further may meet slower samples.
    fresh = run_fresh(job, trace.plan, caller)
    other = _diagnose(fresh)
    if _is_same(found, other):
        return first
    if _is_same(found, _diagnose(supervise(job, short, FORK, caller))):
        fresh.caveats.append(
            f"a fork of the test process gave {found.code} twice and a fresh trainer did not, so "
            "this is the fresh trainer's result"
        )
        return fresh, other
    trace.caveats.append(f"the {found.code} occurred in the first run, and not in two later ones")
    found.notes.append(
        "It did not occur again in two later runs. Look for what only a first run does, such as "
        "filling a cache.",
    )
    return first


def _room_cures_bus_error(job: Job, trace: Trace, caller: Caller) -> bool:
    """Without the allocation hooks, a worker's death frees its pages before they can be counted."""
    plan = trace.plan
    if torch_internals.can_watch_sharing() or not plan.shm_limit or not trace.bus_errors:
        return False
    unlimited = replace(plan, settings=replace(plan.settings, shm=None))
    again = supervise(job, unlimited, LAUNCHERS[trace.trainer], caller)
    # A run that ended earlier, for another reason, never came to the bus error.
    return not again.bus_errors and (again.finished or again.delivered > trace.delivered)


@changes.experiment(
    "After an overflow, a run with room shows all that the loader needs.",
    test="test_the_first_advice_is_enough",
)
def _with_room(job: Job, trace: Trace, caller: Caller) -> Trace | None:
    """An overflow ends a run before its largest batch, or its validation, has been seen."""
    plan = trace.plan
    room = psutil.virtual_memory().available // 2
    # Only a limit that can be lifted is worth the run, and only if the machine can spare it.
    is_known = trace.finished and not trace.loader.foreign
    if is_known or not plan.shm_limit or 2 * plan.shm_limit > room:
        return None
    if not (caller.sizes_overflows and caller.has_time(FRESH_START)):
        return None
    settings = replace(plan.settings, shm=room, ranks=1, memory=None, worker_memory=None)
    roomier = replace(plan, settings=settings, program=Train())
    roomy = supervise(job, roomier, LAUNCHERS[trace.trainer], caller)
    return roomy if roomy.delivered and roomy.delivered >= trace.delivered else None


# Finds the test process's threads that work for a source. A forked trainer has none of them.


def _threads_serving(source: Any) -> list[str]:
    """The names of those that the source holds, or that work on something which it holds."""
    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    if not others:
        return []
    # A running iterator has threads too, but the trainer starts one of its own.
    objects = walk({"source": source}, code=True, stop=torch_internals.is_iterator)
    held = {id(value) for _, value in objects}
    return [thread.name for thread in others if held & set(map(id, _works_on(thread)))]


def _works_on(thread: threading.Thread) -> list[Any]:
    own = attributes(thread)
    target = own.get("_target")
    objects = [thread, *own.get("_args", ())]
    if is_a(target, types.MethodType):
        objects.append(target.__self__)  # type: ignore[union-attr]
    return objects


# The trace of a built source that cannot be pickled, on a system that cannot fork.
#
# No trainer can get such a source. If the obstacle is in what torch sends to its workers, then no
# worker could get it either, and that is the verdict of a cell with workers.


def _trace_of_unpicklable(job: Job, plan: Plan) -> Trace | None:
    """None if the obstacle lies elsewhere."""
    culprits = find_culprits(_sent_to_workers(job)) if sources.is_built(job.source) else ()
    if not culprits:
        return None
    trace = Trace(plan, trainer="fresh")
    if plan.cell == MAIN:
        trace.caveats.append(
            f"not checked: {culprits[0].path} cannot be sent to a new interpreter; pass a function "
            "that builds the loader"
        )
        return trace
    kind, _, message = culprits[0].message.partition(": ")
    trace.surfaced = Failure(Phase.START, ErrorInfo(kind, message), culprits=culprits)
    trace.failures.append(trace.surfaced)
    return trace


def _sent_to_workers(job: Job) -> dict[str, Any]:
    loaders = list(sources.inner_loaders(job.source).values())
    if loaders:
        return {name: getattr(loaders[0], name) for name in ("dataset", *_FUNCTIONS)}
    return {"dataset": job.source, **{name: job.loader_args.get(name) for name in _FUNCTIONS}}
