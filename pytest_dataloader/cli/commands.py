"""One function for each command, which `main` calls by name. Each returns the exit code.

Standard output holds the report alone. The runner is imported on use, so that `compare` and
`--help` do not wait for it.
"""

from __future__ import annotations

import functools
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from pytest_dataloader.cli.arguments import settings_of
from pytest_dataloader.cli.output import STDERR, users_output_to_stderr, write
from pytest_dataloader.model.cell import Cell, cells_of, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import output_path, refuse_overlap
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.scripts import script_from
from pytest_dataloader.report import data, terminal
from pytest_dataloader.report.progress import status_line_or_log
from pytest_dataloader.report.repeats import Repeats


def check(args: Namespace) -> int:
    from pytest_dataloader.cli.target import job_for

    _check_outputs(args)
    settings = settings_of(args)
    with users_output_to_stderr():
        runs = _run_cells(job_for(args), args.target, settings, args)
    return _report(runs, args)


def script(args: Namespace) -> int:
    _check_outputs(args)
    settings = settings_of(args)
    with users_output_to_stderr():
        runs = _run_cells(_script_job(args.path, args), args.path, settings, args)
    return _report(runs, args)


def _script_job(path: str, args: Namespace) -> Job:
    return Job(script_from(path, args.args, args.module, args.nproc_per_node))


def _check_outputs(args: Namespace) -> None:
    """Replaces each output, as it was typed, with its checked path or None."""
    args.html = output_path(args.html, "--html", Path.cwd())
    args.repro = output_path(args.repro, "--repro", Path.cwd(), folder=True)
    refuse_overlap(files={"--html": args.html}, folders={"--repro": args.repro})


def _run_cells(job: Job, name: str, settings: Settings, args: Namespace) -> list[data.Json]:
    from pytest_dataloader.cli.side_by_side import for_each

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
    return for_each(functools.partial(_run_cell, job, name, settings, args.repro), cells, args.jobs)


def _run_cell(job: Job, name: str, settings: Settings, repro: Path | None, cell: Cell) -> data.Json:
    from pytest_dataloader.repro.make import reproduce
    from pytest_dataloader.runner.caller import Caller
    from pytest_dataloader.runner.cell import examine

    with status_line_or_log(STDERR, cell.id) as progress:
        caller = Caller(progress=progress, usual_trainer="fresh")
        examined = examine(job, cell, settings, caller)
        if repro:
            caller = Caller(progress=progress, relay_output=False)
            reproduce(examined, name, repro, Path.cwd(), caller, _say)
    examined.result.nodeid = f"{name}[{cell.id}]"
    return data.run_of(examined.result, name, settings.ranks)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _report(runs: list[data.Json], args: Namespace) -> int:
    document = data.document(runs)
    if args.json:
        print(data.dumps(document), end="")
    else:
        _print_text(runs)
    if args.html:
        from pytest_dataloader.report import html

        write("--html", args.html, html.page(document))
    return any(map(data.has_failed, runs))


def _print_text(runs: list[data.Json]) -> None:
    repeats = Repeats()
    for run in runs:
        if run["findings"]:
            print(repeats.text_of(run, f"the {run['cell']['id']} cell"), end="\n\n")
    # A command has no -v, so nothing is folded.
    print("\n".join(terminal.table(runs, verbose=True)).rstrip())


def size(args: Namespace) -> int:
    from pytest_dataloader.cli.target import job_for

    settings = settings_of(args)
    if args.script and args.arg:
        raise UsageError("--arg is for a function. A script's own arguments go after --")
    if not args.script and (args.module or args.nproc_per_node):
        raise UsageError("-m and --nproc-per-node are for --script. A function takes --world-size")
    job = _script_job(args.target, args) if args.script else job_for(args)
    from pytest_dataloader.runner.caller import Caller
    from pytest_dataloader.sizing.measure import size_all

    try:
        with users_output_to_stderr(), status_line_or_log(STDERR, "sizing") as progress:
            sizing = size_all(job, settings, Caller(progress=progress, usual_trainer="fresh"))
    except LoaderFailure as failure:
        document = data.document([data.run_of(failure.result, args.target, settings.ranks)])
        print(data.dumps(document) if args.json else failure)
        return 1
    print(data.dumps(asdict(sizing)) if args.json else sizing.text)
    return bool(sizing.limit and sizing.minimum > sizing.limit)


def scan(args: Namespace) -> int:
    from pytest_dataloader.cli import scans

    return scans.scan(args)


def _refuse_on_windows(command: str) -> None:
    if sys.platform == "win32":
        raise UsageError(f"{command} does not work on Windows; run it under WSL")


def profile(args: Namespace) -> int:
    _refuse_on_windows("profile")
    from pytest_dataloader.cli import profiles

    return profiles.profile(args)


def watch(args: Namespace) -> int:
    _refuse_on_windows("watch")
    from pytest_dataloader.cli import watching

    return watching.watch(args)


def merge(args: Namespace) -> int:
    from pytest_dataloader.cli import scans

    return scans.merge(args)


def doctor(args: Namespace) -> int:
    from pytest_dataloader.report import machine

    facts = machine.facts()
    print(data.dumps(facts) if args.json else machine.describe(facts))
    return 0


def compare(args: Namespace) -> int:
    from pytest_dataloader.report.compare import compare as side_by_side

    if len(args.reports) < 2:
        raise UsageError("compare needs two or more reports: compare old.json new.json")
    compared = side_by_side([(str(path), data.read(path)) for path in args.reports])
    if args.json:
        print(data.dumps(asdict(compared)), end="")
    else:
        print(compared.markdown() if args.markdown else compared.text())
    return not compared.passed
