"""The `check` and `script` commands, which run every cell and report as pytest does."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import signal
from argparse import REMAINDER, Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from pytest_dataloader.commands import options
from pytest_dataloader.commands.options import settings_of
from pytest_dataloader.commands.output import (
    STDERR,
    is_rewritable,
    report,
    say,
    users_output_to_stderr,
    write,
)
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

RunCell = Callable[[Cell], Iterator[data.Json]]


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
    if args.jobs < 1:
        raise UsageError(f"--jobs {args.jobs}: give a number of cells, from 1")
    cells = _available_cells(settings)
    verdicts = _Verdicts(cells, args)
    run_cell = functools.partial(_run_cell, job, name, settings, args.repro)
    try:
        with users_output_to_stderr(), job.shared_by_runs(settings):
            _side_by_side(run_cell, cells, args.jobs, verdicts.add)
    except KeyboardInterrupt:
        verdicts.report()
        raise
    verdicts.report()
    return any(map(data.has_failed, verdicts.runs))


class _Verdicts:
    """The runs that are known. The files follow each, since a killed command gets no last word."""

    def __init__(self, cells: Sequence[Cell], args: Namespace) -> None:
        self._args = args
        self._run_of: dict[str, data.Json | None] = dict.fromkeys(cell.id for cell in cells)

    @property
    def runs(self) -> list[data.Json]:
        return [run for run in self._run_of.values() if run]

    @property
    def _document(self) -> data.Json:
        return data.document(self.runs, [cell for cell, run in self._run_of.items() if not run])

    def add(self, run: data.Json) -> None:
        self._run_of[run["cell"]["id"]] = run
        # The last writing reports a file that cannot be written, after the verdicts are printed.
        with contextlib.suppress(UsageError):
            if is_rewritable(self._args.json_file):
                write("--json", self._args.json_file, Kind.JSON_REPORT, data.dumps(self._document))
            if is_rewritable(self._args.html):
                self._write_page()

    def report(self) -> None:
        report(self._args, self._document, _text_of(self._document))
        if self._args.html:
            self._write_page()

    def _write_page(self) -> None:
        from pytest_dataloader.report import html

        write("--html", self._args.html, Kind.HTML_REPORT, html.page(self._document))


def _check_outputs(args: Namespace) -> None:
    """Replaces each output, as it was typed, with its checked path or None."""
    args.html = output_path(args.html, "--html", Path.cwd(), Kind.HTML_REPORT)
    args.repro = output_path(args.repro, "--repro", Path.cwd(), Kind.FOLDER)
    refuse_overlap(
        files={"--html": args.html, "--json": args.json_file}, folders={"--repro": args.repro}
    )


def _available_cells(settings: Settings) -> list[Cell]:
    cells = []
    for cell in cells_of(settings):
        if why := why_unavailable(cell):
            say(f"skipped {cell.id}: {why}")
        else:
            cells.append(cell)
    if not cells:
        raise UsageError("every cell was skipped, so nothing was checked")
    return cells


def _run_cell(
    job: Job, name: str, settings: Settings, repro: Path | None, cell: Cell
) -> Iterator[data.Json]:
    """Gives the run as soon as it has a verdict, and again once it has its reproducers."""
    from pytest_dataloader.features.repro.make import reproduce
    from pytest_dataloader.runner.caller import Caller
    from pytest_dataloader.runner.cell import examine

    with job.shared_by_runs(settings):
        with status_line_or_log(STDERR, cell.id) as progress:
            caller = Caller(progress=progress, usual_trainer="fresh")
            examined = examine(job, cell, settings, caller)
        result = examined.result
        result.nodeid = f"{name}[{cell.id}]"
        run = data.run_of(result, name, settings.ranks)
        verdict = result.findings[0].first_line if result.findings else data.verdict(run)
        say(f"skipped {cell.id}: {result.skipped}" if result.skipped else f"{cell.id}: {verdict}")
        yield run
        if repro and result.findings:
            with status_line_or_log(STDERR, cell.id) as progress:
                caller = Caller(progress=progress, relay_output=False)
                reproduce(examined, name, repro, Path.cwd(), caller, say)
            yield data.run_of(result, name, settings.ranks)


def _text_of(document: data.Json) -> str:
    runs, repeats = document["runs"], Repeats()
    parts = [repeats.text_of(run, f"the {run['cell']['id']} cell") for run in runs]
    # A command has no -v, so nothing is folded.
    parts.append("\n".join(terminal.table(runs, verbose=True)).rstrip())
    if unfinished := document["unfinished"]:
        parts.append(f"Interrupted, with no verdict for: {', '.join(unfinished)}")
    return "\n\n".join(filter(None, parts))


def _side_by_side(
    work: RunCell, cells: Sequence[Cell], jobs: int, keep: Callable[[data.Json], None]
) -> None:
    """Runs that many cells at once, each from a controller of its own."""
    jobs = min(jobs, len(cells))
    if jobs <= 1:
        for run in itertools.chain.from_iterable(map(work, cells)):
            keep(run)
        return
    context = multiprocessing.get_context(QUICKEST_START)
    with ProcessPoolExecutor(jobs, context, initializer=_follow_the_command) as pool:
        try:
            for future in as_completed([pool.submit(_last_run, work, cell) for cell in cells]):
                keep(future.result())
        except BrokenProcessPool:
            raise UsageError("the process that ran a cell was killed; try fewer --jobs") from None
        except BaseException:
            # The reaper of each then ends its run.
            for controller in multiprocessing.active_children():
                controller.kill()
            raise


def _last_run(work: RunCell, cell: Cell) -> data.Json:
    return list(work(cell))[-1]


def _follow_the_command() -> None:
    processes.die_with_parent()
    # Ctrl-C is the command's to handle. A new interpreter would inherit SIG_IGN, but not this.
    signal.signal(signal.SIGINT, lambda *_: None)
