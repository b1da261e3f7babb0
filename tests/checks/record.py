"""Records the real runs that `test_recorded.py` judges.

    python tests/checks/record.py [NAME ...]

With no names, it records the runs of `recorded_cases.py` that have no file yet. Record a run again
when its loader changes, or when a check asks for other extra runs.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

# The cases use `loaders`, which pytest finds through its `pythonpath` option.
sys.path.insert(1, str(Path(__file__).parents[1]))

import pooled
import recordings
from recorded_cases import RUNS

from pytest_dataloader import hookspecs
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import cells_of
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import examine
from pytest_dataloader.runner.extra_runs import ExtraRuns
from pytest_dataloader.runner.looks import Looks

_METHODS = ("run", "run_cell", "run_group")


@contextlib.contextmanager
def noting_extra_runs():
    noted = []

    def noting(method):
        def run(*args, **kwargs):
            noted.append(method(*args, **kwargs))
            return noted[-1]

        return run

    methods = {name: noting(getattr(ExtraRuns, name)) for name in _METHODS}
    with mock.patch.multiple(ExtraRuns, **methods):
        yield noted


def record(run):
    settings = Settings(unset=()).updated({"start": "fork", "spawn": "warm", **run.settings})
    (cell,) = cells_of(settings)
    job = Job(run.source(), run.loader_args, run.before_epoch)
    with contextlib.ExitStack() as stack:
        extra_runs = stack.enter_context(noting_extra_runs())
        stack.enter_context(mock.patch.object(Looks, "sightings", return_value=[]))
        stack.enter_context(mock.patch(f"{examine.__module__}._is_in_doubt", return_value=False))
        if not run.watches_fetches:
            stack.enter_context(mock.patch.object(torch_internals, "_KIND", None))
        examined = examine(job, cell, settings, Caller(relay_output=False))
    # No check reads the plot of /dev/shm, or what an extra run measured, and they take room.
    for trace in filter(None, [*examined.trace.group, examined.trace.with_room]):
        trace.timeline.clear()
    for trace in [rank for run in extra_runs for rank in run.group]:
        trace.timeline.clear()
        trace.memory.clear()
        trace.largest_batch = None
        if not (trace.plan.in_group or trace.loader.is_endless):
            trace.batches.clear()
    has_before_epoch, is_built = run.before_epoch is not None, sources.is_built(job.source)
    recording = recordings.Recording(examined.trace, extra_runs, has_before_epoch, is_built)
    return recording, examined.result


def main(names):
    hookspecs.added.append(pooled)
    missing = [name for name in RUNS if not (recordings.FOLDER / f"{name}.json").exists()]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in names or missing:
            recording, result = record(RUNS[name])
            recordings.save(name, recording, os.getcwd())
            headlines = [found.text.partition("\n")[0] for found in result.findings]
            print(f"{name}: {', '.join(headlines) or 'no finding'}")


if __name__ == "__main__":
    main(sys.argv[1:])
