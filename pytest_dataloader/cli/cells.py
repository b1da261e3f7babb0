"""The `check` and `script` commands, which run every cell and report as pytest does."""

from __future__ import annotations

import functools
import multiprocessing
import signal
import sys
from argparse import REMAINDER, Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from pytest_dataloader.commands import options
from pytest_dataloader.commands.options import settings_of
from pytest_dataloader.commands.output import STDERR, report, users_output_to_stderr, write
from pytest_dataloader.commands.target import job_for
from pytest_dataloader.features.script.source import script_from
from pytest_dataloader.model.cell import Cell, cells_of, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind, output_path, refuse_overlap
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.report import data, terminal
from pytest_dataloader.report.progress import status_line_or_log
from pytest_dataloader.report.repeats import Repeats
from pytest_dataloader.system import processes

T = TypeVar("T")


def declare(commands: Any) -> None:
    examples = ["check train.py:build_loader --shm 256M", "check data.clips:Clips --repro repro"]
    purpose = "run a loader in every cell, with no test written"
    command = options.add_command(commands, check, purpose, examples, Kind.JSON_REPORT)
    options.add_target(command, options.TARGET, hooks=True)
    options.add_settings(command, reports=True)
    command.set_defaults(confirm=True)

    examples = [
        "script --shm 64M --batches 20 train.py --lr 0.1",
        "script --nproc-per-node 2 -m package.train",
    ]
    purpose = "run an unchanged training script in every cell"
    command = options.add_command(commands, script, purpose, examples, Kind.JSON_REPORT)
    options.add_launch_options(command)
    options.add_settings(command, reports=True)
    command.add_argument("path", help="the script; all that follows it is passed on to it")
    command.add_argument("args", nargs=REMAINDER, help="the script's own arguments")


def check(args: Namespace) -> int:
    _check_outputs(args)
    return _check_job(settings_of(args), job_for(args), args.target, args)


def script(args: Namespace) -> int:
    _check_outputs(args)
    settings = settings_of(args)
    job = Job(script_from(args.path, args.args, args.module, args.nproc_per_node))
    return _check_job(settings, job, args.path, args)


def _check_job(settings: Settings, job: Job, name: str, args: Namespace) -> int:
    with users_output_to_stderr():
        runs = _run_cells(job, name, settings, args)
    document = data.document(runs)
    report(args, document, _text_of(runs))
    if args.html:
        from pytest_dataloader.report import html

        write("--html", args.html, Kind.HTML_REPORT, html.page(document))
    return any(map(data.has_failed, runs))


def _check_outputs(args: Namespace) -> None:
    """Replaces each output, as it was typed, with its checked path or None."""
    args.html = output_path(args.html, "--html", Path.cwd(), Kind.HTML_REPORT)
    args.repro = output_path(args.repro, "--repro", Path.cwd(), Kind.FOLDER)
    refuse_overlap(
        files={"--html": args.html, "--json": args.json_file}, folders={"--repro": args.repro}
    )


def _run_cells(job: Job, name: str, settings: Settings, args: Namespace) -> list[data.Json]:

    if args.jobs < 1:
        raise UsageError(f"--jobs {args.jobs}: give a number of cells, from 1")
    cells = []
    for cell in cells_of(settings):
        if why := why_unavailable(cell):
            _say(f"skipped {cell.id}: {why}")
        else:
            cells.append(cell)
    if not cells:
        raise UsageError("every cell was skipped, so nothing was checked")
    run_cell = functools.partial(_run_cell, job, name, settings, args.repro)
    with job.shared_by_runs(settings):
        return _side_by_side(run_cell, cells, args.jobs)


def _run_cell(job: Job, name: str, settings: Settings, repro: Path | None, cell: Cell) -> data.Json:
    from pytest_dataloader.features.repro.make import reproduce
    from pytest_dataloader.runner.caller import Caller
    from pytest_dataloader.runner.cell import examine

    with status_line_or_log(STDERR, cell.id) as progress, job.shared_by_runs(settings):
        caller = Caller(progress=progress, usual_trainer="fresh")
        examined = examine(job, cell, settings, caller)
        if repro:
            caller = Caller(progress=progress, relay_output=False)
            reproduce(examined, name, repro, Path.cwd(), caller, _say)
    examined.result.nodeid = f"{name}[{cell.id}]"
    return data.run_of(examined.result, name, settings.ranks)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _text_of(runs: list[data.Json]) -> str:
    repeats = Repeats()
    findings = [repeats.text_of(run, f"the {run['cell']['id']} cell") for run in runs]
    # A command has no -v, so nothing is folded.
    table = "\n".join(terminal.table(runs, verbose=True)).rstrip()
    return "\n\n".join([*filter(None, findings), table])


def _side_by_side(work: Callable[[Cell], T], cells: Sequence[Cell], jobs: int) -> list[T]:
    """Runs that many cells at once, each from a controller of its own, and keeps their order."""
    jobs = min(jobs, len(cells))
    if jobs <= 1:
        return [work(cell) for cell in cells]
    context = multiprocessing.get_context(QUICKEST_START)
    with ProcessPoolExecutor(jobs, context, initializer=_follow_the_command) as pool:
        try:
            return list(pool.map(work, cells))
        except BrokenProcessPool:
            raise UsageError("the process that ran a cell was killed; try fewer --jobs") from None
        except BaseException:
            # The reaper of each then ends its run.
            for controller in multiprocessing.active_children():
                controller.kill()
            raise


def _follow_the_command() -> None:
    processes.die_with_parent()
    # Ctrl-C is the command's to handle. A new interpreter would inherit SIG_IGN, but not this.
    signal.signal(signal.SIGINT, lambda *_: None)
