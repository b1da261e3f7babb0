"""The training loop that the trainer plays."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from ..model.errors import UsageError
from ..model.events import Attributes, Note, Phase, Place
from ..model.plan import Job
from ..model.plan import Pass as PlannedPass
from . import generators, internals, memory, pacing, pickles, probe, snapshot, sources
from .graph import attributes, type_name
from .variant import Variant


class CallbackFailed(BaseException):
    """`step` or `before_epoch` raised. That is the test's own failure, and it is reported."""


class Loop:
    def __init__(self, job: Job, pacer: pacing.Pacer, outer: Any, inner: Any) -> None:
        self._job, self._pacer, self._outer = job, pacer, outer
        self._probe = probe.current()
        self._variant = Variant(inner, 0)
        self._kept = 0
        plan, info = self._probe.plan, self._variant.info
        if plan.memory_limit and not plan.fresh and not sources.is_function(job.source):
            held = sum(each.bytes for each in memory.holdings(self._variant.roots))
            self._variant.info = info = replace(info, inherited_bytes=held)
        self._probe.emit(info)

    def run(self) -> None:
        plan, variant = self._probe.plan, self._variant
        if workers := plan.experiment.pretend_workers:
            variant.pretend_to_be_worker(workers)
        passes = plan.passes or (PlannedPass(epoch) for epoch in range(plan.settings.epochs))
        epoch = None
        for number, planned in enumerate(passes):
            if planned.epoch != epoch:
                epoch = planned.epoch
                self._before_epoch(epoch)
            if planned.order is not None:
                variant.replay(planned.order)
            if planned.seed is not None:
                generators.seed_globals(planned.seed)
            self._iterate(pacing.Pass(self._pacer, variant, number))
        if plan.measure_memory:
            self._probe.report_memory()
        self._probe.slot.enter(Phase.LOOP)
        internals.take_live_iterator(variant.loader)

    def _start(self) -> Any:
        loader = self._variant.loader
        # Some subclasses start one endless iterator in their constructor.
        for name, value in attributes(loader).items():
            if internals.is_iterator(value) and name != "_iterator" and not self._pacer.delivered:
                self._replaced = value
                vars(loader)[name] = DataLoader.__iter__(loader)
        return iter(self._outer)

    def _iterate(self, this: pacing.Pass) -> None:
        limit, info = self._probe.plan.settings.batches, self._variant.info
        whole = self._outer is self._variant.loader and not self._probe.plan.passes
        if limit and whole and info.length is not None and info.length == limit:
            limit += 1  # so that the end is seen
        this.start(self._start)
        while this.batches != limit:
            try:
                batch = this.next()
            except StopIteration:
                this.end(cut_short=False)
                return
            self._use(batch)
            this.hold()
            # Released before the next is asked for, so that the peak repeats exactly.
            del batch
        if crew := self._variant.crew:
            # A crash in a batch that was only prefetched is then seen always, not by chance.
            self._probe.slot.enter(Phase.LOOP)
            crew.wait_until_full()
        this.end(cut_short=True)

    def _use(self, batch: Any) -> None:
        if self._kept < self._job.keep:
            self._kept += 1
            self._send("kept", batch, "keep cannot bring back a batch")
        if self._job.step:
            self._send("steps", self._call(self._job.step, batch), "step returned a value")

    def _send(self, kind: str, value: Any, what: str) -> None:
        try:
            data = pickles.dumps(value)
        except Exception as error:
            raise UsageError(
                f"{what} ({type_name(value)}) that cannot be pickled: {error}"
            ) from None
        self._probe.emit(Note(kind, data))

    def _call(self, callback: Callable[..., Any], *args: Any) -> Any:
        self._probe.slot.enter(Phase.CALLBACK)
        try:
            return callback(*args)
        except BaseException as error:
            data = None
            with contextlib.suppress(Exception):
                pickle.loads(candidate := pickles.dumps(error))
                data = candidate
            self._probe.report(Phase.CALLBACK, error, pickled=data)
            raise CallbackFailed from None

    def _before_epoch(self, epoch: int) -> None:
        if not self._job.before_epoch:
            return
        plan, roots = self._probe.plan, self._variant.roots
        revert = plan.experiment.revert
        watched = epoch == 1 and plan.record and (self._variant.info.persistent or revert)
        before = snapshot.take(roots, copies=revert) if watched else {}
        self._call(self._job.before_epoch, self._outer, epoch)
        after = snapshot.take(roots) if watched else {}
        if paths := snapshot.changed(before, after):
            if revert:
                snapshot.undo(before, paths)
            digests = {path: after[path].digest for path in paths}
            shown = {path: f"{before[path].shown} -> {after[path].shown}" for path in paths}
            shareable = snapshot.shareable(before, after, paths)
            self._probe.emit(Attributes(Place(epoch=epoch), digests, shown, shareable))
