"""Puts the taps into a trainer or a worker."""

from __future__ import annotations

from pytest_dataloader.child.taps import fetching, provenance, rank_questions, reporter, starts
from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.setup import ProcessSetup
from pytest_dataloader.system.interpreter import make_importable


@changes.tap(
    "Under `watch`, the first error of a tap turns all taps off, and the call goes through.",
    test="test_any_tap_may_fail_at_any_call",
    blind_spot="A line says that the watching has stopped, and why.",
)
def let_go_on_failure(folder: str) -> None:
    """For a process of a watched command, which must go on whatever becomes of the taps."""

    def let_go(error: Exception) -> None:
        provenance.stop()
        reporter.release_objects()
        descendants.stop_watching(folder, error)

    patches.let_go_on_failure(let_go)


def join_run(setup: ProcessSetup) -> None:
    if reporter.attach(setup):
        fetching.install()
        if setup.plan.experiment.trace_starts:
            starts.install()
        is_own_run = isinstance(setup.plan.program, Train) and not setup.in_script
        if is_own_run and "world_size" in setup.plan.settings.unset:
            rank_questions.install()
        make_importable(setup.module_files)
