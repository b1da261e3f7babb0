"""Finds the cause of a failure by experiment, and offers the fix that follows from it.

    no workers fail too:  the record alone -> a bad record, chance, or earlier reads
    the cell has none:    as a worker -> set-up that only workers get
    only workers fail:    as that worker in one process -> the order of reads, or an idle worker
                          one worker -> readers that disturb each other
                          the other start method -> what a fork inherits, or what spawn loses

The search stops at the first experiment that explains the fault. A pass proves something only if
the fault can be brought back, since the first run may have left a cache behind.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from collections.abc import Sequence
from typing import Any

from pytest_dataloader.checks import advice, evidence, registry, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Assigned, Copied, Hidden
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Request
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.trials import (
    Arguments,
    Comparison,
    Outcome,
    OverBudget,
    Trials,
    spelled,
)

#: A record is read this many times to learn whether it fails by chance.
_DRAWS = 20
#: After more batches than this, a run with no workers may take the whole budget.
_LONG_RUN = 200
#: A record this close to the dataset's end, with one of these errors, may lie beyond the data.
_TAIL = 4
_ABSENT = {"builtins.FileNotFoundError", "builtins.KeyError"}
_ON_THE_INSTANCE = text.fix(
    "Copy it to the instance in __init__ and read it from there, or set it in worker_init_fn:",
    text.code("self.table = table  # not Dataset.table, and not a global"),
)
_STABLE_HASHES = text.fix(
    "Use an order and a hash that are the same in every process:",
    text.code(
        "names = sorted(names)  # not list(names), or a loop over the set",
        "number = zlib.crc32(name.encode())  # not hash(name)",
    ),
)
_WRITTEN_WHOLE = text.fix(
    "Write it before loading starts, or let it appear whole:",
    text.code(
        'temporary = f"{path}.{os.getpid()}"',
        "pathlib.Path(temporary).write_bytes(data)",
        "os.replace(temporary, path)",
    ),
)


def explain(found: Finding, job: Job, real: Trace, caller: Caller, compare: Comparison) -> None:
    """Adds what was tried, the conclusion and its fixes to the finding."""
    if not real.loaders or real.is_host:
        return
    if real.way_of_loading == "main" and _is_loud(found):
        found.without_workers = True
    if not caller.explains:
        return
    trials = Trials(found, job, real, caller, compare)
    try:
        _Search(found, real, trials).run()
        _try_proposals(found, trials)
    except OverBudget:
        limit = f"their budget of {trials.budget:.0f} s"
        if found.code == "hang":
            limit += " or two stalls"
        if not caller.has_time():
            limit = "the test's timeout"
        found.notes.append(f"The experiments stopped at {limit}.")
    found.fixes = [fix for fix in found.fixes if fix not in found._proposals]
    found._proposals = {}


def _is_loud(found: Finding) -> bool:
    return bool(found._error) or found.basis != "compared"


def _try_proposals(found: Finding, trials: Trials) -> None:
    """Marks each setting that a check has worked out, and that holds when it is run."""
    for fix, arguments in found._proposals.items():
        if trials.holds(arguments):
            found.fixes[found.fixes.index(fix)] = _marked(fix)


def _marked(fix: str) -> str:
    prose, gap, code = fix.partition("\n\n")
    words = prose.rstrip(".:")
    return f"{words} (tried){prose[len(words) :]}{gap}{code}"


class _Search:
    def __init__(self, found: Finding, real: Trace, trials: Trials) -> None:
        self._found, self._real, self._trials = found, real, trials
        self._info = real.loader
        self._began = time.time() - real.seconds
        self._worker = found.worker or 0
        self._is_hang = found.code == "hang"
        self._is_mismatch = found.code == "data-mismatch"
        self._subject = text.subject(real, found.indices)

    def run(self) -> None:
        found = self._found
        is_open = found._needs_cause and found.code not in self._real.plan.settings.ignore
        if self._info.foreign:
            self._in_a_foreign_loader()
            return
        if not self._info.workers:
            if is_open:
                self._in_a_cell_with_no_workers()
            return
        if self._is_hang and self._real.has(Hidden):
            # The stuck read has told what it keeps catching, and a rerun would only wait for it.
            return
        if found.without_workers is None and _is_loud(found) and registry.is_tried_alone(found):
            if is_open and self._real.delivered > _LONG_RUN and self._record is not None:
                found.without_workers = self._read_alone().stayed or None
            found.without_workers = self._trials.alone("no workers").stayed
        if not is_open:
            return
        if found.without_workers:
            self._in_the_code_or_data()
        elif found.without_workers is None:
            self._offer_if_it_passes(self._fewer_workers)
        else:
            self._in_workers_only()

    def _in_a_foreign_loader(self) -> None:
        """Its workers pass on only an error's text, so a run with none may tell of the file."""
        found, foreign = self._found, self._info.foreign
        if (
            foreign
            and foreign.can_set_workers
            and foreign.workers
            and registry.is_tried_alone(found)
        ):
            outcome = self._trials.alone("no workers")
            found.without_workers = outcome.stayed
            alone = registry.cause(outcome.trace) if outcome.stayed else None
            if alone and alone.files and not found.files:
                found.files = alone.files
                found.evidence.append(f"With no workers it fails on {text.first_few(alone.files)}.")

    def _conclude(self, conclusion: str, *fixes: str, culprits: Sequence[str] = ()) -> None:
        self._found.cause, self._found.fixes = conclusion, list(fixes)
        self._found.culprits += culprits

    def _offer(self, arguments: Arguments) -> None:
        if self._trials.holds(arguments):
            self._found.fixes.append(_marked(f"Use {spelled(arguments)}."))

    def _offer_if_it_passes(self, arguments: Arguments | None) -> None:
        if arguments and self._trials.setting(arguments).passes and self._recurs():
            self._offer(arguments)

    def _recurs(self) -> bool:
        """Concludes that nothing can be learnt from a pass, if the cell itself now passes too."""
        # The check for a mismatch has itself started new interpreters twice.
        if self._trials.has_recurred or (self._is_mismatch and self._real.start != "fork"):
            return True
        outcome = self._trials.again("nothing changed")
        if outcome.passes:
            self._conclude_that_it_is_gone()
        return bool(outcome.stayed)

    def _conclude_that_it_is_gone(self) -> None:
        conclusion = (
            "The fault did not come back, so those passes prove nothing. It needs a race, the "
            "test's step, or what only a first run does, such as filling a cache."
        )
        written = [file for file in self._found.files if _changed_since(file, self._began)]
        if written and self._info.workers > 1:
            conclusion += f" {written[0]} was written during the run, maybe by another worker."
            self._conclude(conclusion, _WRITTEN_WHOLE)
        else:
            self._conclude(conclusion)

    # The fault needs no workers.

    @property
    def _record(self) -> Request:
        """The request for just the sample at fault. None where it cannot be read alone."""
        found = self._found
        if found.code not in ("dataset-error", "worker-crash") or len(found.indices) != 1:
            return None
        return None if found._request is None else self._request_for(found.indices[0])

    def _request_for(self, index: Any) -> Request:
        return [index] if self._info.batched else index

    def _read_alone(self) -> Outcome:
        change = f"{self._subject} alone, in one process"
        return self._trials.alone(change, [self._record], repeats=_DRAWS)

    def _fails_by_chance(self) -> bool:
        outcome = self._read_alone()
        if not (outcome.stayed and outcome.trace.delivered):
            return False
        self._conclude(
            f"{self._subject} fails in only some of its reads. So the fault depends on a random "
            "draw, or on what an earlier read of it has changed."
        )
        return True

    @property
    def _others_were_read(self) -> bool:
        real, found = self._real, self._found
        batch = found._request if self._info.batched and found._request else found.indices
        is_later_in_batch = found.indices[:1] != list(batch[:1]) or (
            self._info.stream and any(found.indices)
        )
        return bool(real.batches_from[real.current] or real.batches or is_later_in_batch)

    def _in_a_cell_with_no_workers(self) -> None:
        may_need_set_up = self._info.has_init or not (self._others_were_read or self._is_hang)
        if may_need_set_up and self._needs_a_workers_set_up():
            return
        self._in_the_code_or_data()

    def _needs_a_workers_set_up(self) -> bool:
        has_init = self._info.has_init
        change = "worker_init_fn called first" if has_init else "get_worker_info() set"
        if not self._trials.alone(change, pretend_workers=1).passes:
            return False
        if not self._recurs():
            return True
        if has_init:
            self._conclude(
                "The dataset needs what worker_init_fn sets up, and torch never calls that with "
                "num_workers=0.",
                "Do that set-up in the dataset, when it first reads a sample in a process.",
            )
        else:
            self._conclude(
                "The code needs get_worker_info(), which returns None with num_workers=0.",
                "Where get_worker_info() returns None, act as worker 0 of 1.",
            )
        return True

    def _in_the_code_or_data(self) -> None:
        if self._record is None or self._fails_by_chance():
            return
        if self._read_alone().stayed:
            self._judge_the_record()
        elif self._recurs():
            self._conclude(
                f"{self._subject} is sound by itself. So the fault depends on what earlier reads "
                "have left behind, or on a rare random draw."
            )

    def _last_index(self) -> int | None:
        if type(self._found.indices[0]) is not int:
            return None
        length = self._real.dataset_lengths.get(self._real.current) or self._trials.inherited.length
        return length - 1 if length else None

    def _judge_the_record(self) -> None:
        found, index = self._found, self._found.indices[0]
        if not self._others_were_read:
            neighbours = found._request[1:] if self._info.batched else ()
            other = neighbours[0] if neighbours else self._last_index()
            if other == index and type(index) is int:
                other = 0
            if other in (None, index):
                return
            if self._fails_too(other):
                self._conclude("Another record fails alike, so look at what the records share.")
                return
        if self._is_beyond_the_data():
            self._conclude(
                f"len(dataset) is {(self._last_index() or 0) + 1:,}, and there is no record for "
                "the last index.",
                "Make __len__ count only the samples that can be read.",
            )
        else:
            self._conclude(
                f"{self._subject} fails by itself, and other records load.",
                "Mend or leave out that record, or handle this case in the code above.",
            )

    def _is_beyond_the_data(self) -> bool:
        index, error = self._found.indices[0], self._found._error
        bases = error.bases if error else ()
        if "builtins.IndexError" in bases:
            last = self._last_index()
            return bool(last) and (index == last or self._fails_too(last))
        # One missing file or key may be a gap, but several at the very end are a wrong length.
        last = self._real.dataset_lengths.get(self._real.current, 0) - 1
        is_near_the_end = type(index) is int and 0 < last - index <= _TAIL
        return is_near_the_end and not _ABSENT.isdisjoint(bases) and self._fails_too(last)

    def _fails_too(self, index: Any) -> bool:
        change = f"{text.subject(self._real, [index])} alone, in one process"
        return bool(self._trials.alone(change, [self._request_for(index)]).stayed)

    # The fault needs workers.

    @property
    def _fewer_workers(self) -> Arguments | None:
        return {"num_workers": 1} if self._info.workers > 1 else None

    def _in_workers_only(self) -> None:
        found = self._found
        if found.code == "collate-error":
            # The samples are alike with no workers, so a fix that blames one of them is void.
            found.fixes = []
        if self._record is not None and evidence.moved(self._real) and self._fails_by_chance():
            return
        for explains in (
            self._is_persistence,
            self._is_in_one_process,
            self._is_spawn,
            self._is_company,
            self._is_fork,
        ):
            if explains():
                return
        found.cause = "It does not occur with no workers, and no experiment shows why."

    def _is_persistence(self) -> bool:
        new_workers = {"persistent_workers": False}
        is_later_epoch = self._found._place and self._found._place.epoch
        if not (self._info.persistent and is_later_epoch):
            return False
        if not self._trials.setting(new_workers).passes:
            return False
        if self._recurs():
            self._conclude("The fault needs workers that keep their dataset from an earlier epoch.")
            self._offer(new_workers)
        return True

    def _share(self) -> list[Request] | None:
        """What the failing worker was asked for, in its order. None for a stream."""
        place = self._found._place
        if self._found._request is None or not place:
            return None
        earlier = {
            batch.place.fetch: batch.request
            for batch in self._real.batches
            if (batch.place.loader, batch.place.epoch, batch.place.worker)
            == (place.loader, place.epoch, place.worker)
            and batch.place < place
        }
        return [*(request for _, request in sorted(earlier.items())), self._found._request]

    def _is_in_one_process(self) -> bool:
        """Whether the failing worker's part fails when the training process plays it."""
        if self._is_mismatch or self._found.code == "worker-init-error":
            return False
        trials, share, workers = self._trials, self._share(), self._info.workers
        who = f"worker {self._worker} of {workers}"
        role: dict[str, Any] = {"pretend_workers": workers, "pretend_id": self._worker}
        if not trials.alone(f"one process, as {who}", share, **role).stayed:
            return False
        fewer = self._fewer_workers
        if share and trials.alone(f"worker {self._worker}'s indices, in one process", share).stayed:
            self._conclude(
                "The dataset depends on the order of its reads, and each worker is asked for only "
                "some of the batches.",
                "Make __getitem__ work for any index, whatever was read before it.",
            )
        elif self._info.has_init and (
            trials.alone("the same, with no worker_init_fn", share, **role, skips_init=True).passes
        ):
            self._conclude("The fault comes from what worker_init_fn does.")
        elif self._is_idle() and trials.holds({"num_workers": self._worker}):
            fewer = {"num_workers": self._worker}
            self._conclude(
                f"The stream fails in {who} before its first sample, and works with fewer "
                "workers, as when there are more workers than shards.",
                "Let __iter__ return at once in a worker whose share is empty.",
            )
        else:
            self._conclude(
                f"The fault is in code that asks get_worker_info(), and shows as {who}. It needs "
                "no second process."
            )
        if fewer:
            self._offer(fewer)
        return True

    def _is_idle(self) -> bool:
        place = self._found._place
        has_given = any(self._found.indices) or not place or place.fetch
        return bool(self._info.stream and self._worker and not has_given)

    def _is_company(self) -> bool:
        one = self._fewer_workers
        if not (one and self._trials.setting(one).passes):
            return False
        if not self._recurs():
            return True
        if self._found.code == "worker-init-error":
            self._conclude("worker_init_fn fails only where there are several workers.")
        else:
            conclusion = "One worker loads and several do not, so they disturb each other."
            self._conclude(conclusion)
            if self._real.start == "fork":
                self._blame_handles(conclusion)
        self._offer(one)
        return True

    def _blame_handles(self, conclusion: str) -> bool:
        handles, moved = self._trials.inherited.handles, self._real.shared_offsets
        owners = [
            each for each in handles if any(f"{file}.".startswith(f"{each}.") for file in moved)
        ]
        paths = list(owners or moved or handles)
        if paths:
            self._conclude(
                f"{conclusion} A forked worker shares the training process's files and "
                f"connections, and has none of its threads. It inherits {text.first_few(paths)}.",
                *advice.reopened(paths),
                culprits=paths,
            )
        return bool(paths)

    def _is_fork(self) -> bool:
        if self._real.start != "fork" or not self._recurs():
            return self._found.cause is not None
        # A hang has no stall to spare for a finalizer, where a handle may explain it.
        is_worth_it = not (self._is_hang and self._trials.inherited.handles)
        if is_worth_it and self._trials.again("gc.collect() first", collects_first=True).passes:
            self._conclude(
                "Garbage of the training process is collected in a forked worker, where its "
                "finalizer fails.",
                "Close that object when you are done with it, or call gc.collect() just before "
                "you iterate the loader.",
            )
            return True
        spawn = {"multiprocessing_context": "spawn"}
        has_handles = self._blame_handles("The same reads work in the training process.")
        outcome = self._trials.setting(spawn)
        if outcome.stayed and has_handles:
            # Spawned workers inherit no handle, and fail alike.
            self._found.culprits = []
            self._conclude("It fails in any worker process, and no experiment shows why.")
        elif outcome.passes:
            if not has_handles:
                self._conclude(
                    "Only a forked worker fails, so it inherits something that it cannot use, "
                    "such as a library's thread pool, lock or connection."
                )
            self._offer(spawn)
        return has_handles or outcome.passes

    @property
    def _may_fork(self) -> bool:
        """A loader may avoid fork because it holds a handle, such as a writable database."""
        has_fork = "fork" in multiprocessing.get_all_start_methods()
        return has_fork and not self._trials.inherited.handles

    def _is_spawn(self) -> bool:
        fork = {"multiprocessing_context": "fork"}
        if self._real.start == "fork" or (self._may_fork and self._trials.setting(fork).stayed):
            return False
        if not (self._is_lost_in_the_pickle() or self._is_lost_in_a_new_interpreter()):
            return self._found.cause is not None
        if self._may_fork and self._trials.setting(fork).passes:
            self._offer(fork)
        return True

    def _is_lost_in_the_pickle(self) -> bool:
        outcome = self._trials.alone("a pickled copy, in one process", copy_but_for=())
        if not outcome.stayed:
            return False
        self._conclude("Spawned workers get a pickled copy, and something does not survive that.")
        copied = outcome.trace.last(Copied) or Copied()
        if paths := self._fewest_originals(copied.changed) or self._fewest_originals(copied.opaque):
            named = text.first_few(paths)
            self._conclude(
                f"Spawned workers get a pickled copy, and {named} does not survive that.",
                advice.made_in_worker(paths),
                culprits=paths,
            )
        elif self._is_mismatch and self._trials.inherited.depends_on_hashes:
            # A pickled set may have another order even within one process.
            self._blame_hashes()
        return True

    def _blame_hashes(self) -> None:
        self._conclude(
            "In a spawned worker, hash() of a string differs, and so does the order of a set. This "
            "dataset uses one of them.",
            _STABLE_HASHES,
        )

    def _fewest_originals(self, paths: Sequence[str]) -> Sequence[str]:
        """The attributes that make the copy work when they are swapped back, found by halves."""

        def cure(some: Sequence[str], is_listed: bool = False) -> bool:
            change = f"the copy with the original {', '.join(some)}"
            return self._trials.alone(change, is_listed=is_listed, copy_but_for=tuple(some)).passes

        if not (paths and cure(paths)):
            return ()
        while len(paths) > 1:
            halves = paths[: len(paths) // 2], paths[len(paths) // 2 :]
            if not (half := next(filter(cure, halves), None)):
                break
            paths = half
        if len(paths) == 1:
            cure(paths, is_listed=True)
        return paths

    def _is_lost_in_a_new_interpreter(self) -> bool:
        inherited = self._trials.inherited
        if inherited.variables:
            change = "workers given the trainer's globals"
            outcome = self._trials.again(change, variables=inherited.variables)
            names = sorted({name for each in outcome.trace.all(Assigned) for name in each.names})
            if outcome.passes and names:
                self._conclude(
                    "A spawned worker imports the modules afresh, so it lacks the value that was "
                    f"set at run time for {text.first_few(names)}.",
                    _ON_THE_INSTANCE,
                    culprits=names,
                )
                return True
        fork = {"multiprocessing_context": "fork"}
        if not (self._may_fork and self._trials.setting(fork).passes and self._recurs()):
            return False
        if inherited.depends_on_hashes and self._is_mismatch:
            self._blame_hashes()
        else:
            self._conclude(
                "The fault needs a worker that is a new interpreter. That lacks what the training "
                "process set up at run time, such as a library's registrations."
            )
        return True


def _changed_since(file: str, moment: float) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(file).st_mtime >= moment
    return False
