"""The `scan` and `merge` commands. Each returns the exit code."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from pytest_dataloader.commands.options import (
    TARGET,
    add_command,
    add_target,
    settings_of,
)
from pytest_dataloader.commands.output import is_rewritable, report, users_output_to_stderr, write
from pytest_dataloader.commands.target import job_for
from pytest_dataloader.features.scan import options
from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.output_paths import Kind, is_stream, output_path, refuse_overlap
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.units import count

_KINDS = {
    "--html": Kind.SCAN_PAGE,
    "--csv": Kind.SCAN_TABLE,
    "--bad-indices": Kind.BAD_INDICES,
    "--bad-files": Kind.BAD_FILES,
}

Outputs = dict[str, Path | None]


def declare(commands: Any) -> None:
    examples = [
        "scan data.py:Photos --arg root=/data/train --bad-files bad.txt",
        "scan train.py:build_loader --journal scan.jsonl",
    ]
    purpose = "read every sample once, and list all the bad ones"
    command = add_command(commands, scan, purpose, examples, Kind.SCAN_JSON)
    add_target(command, TARGET, hooks=True)
    _add_scan_options(command)
    _add_scan_outputs(command)

    examples = ["merge scan.*-of-8.jsonl --csv bad.csv"]
    purpose = "give the result of a scan from the journals of its shards"
    command = add_command(commands, merge, purpose, examples, Kind.SCAN_JSON)
    command.add_argument("journals", nargs="+", type=Path, metavar="JOURNAL")
    _add_scan_outputs(command)


def _add_scan_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--workers", metavar="N", help="readers (default: the cores that this container has)")
    add("--start", metavar="METHOD", help="how readers start (default: the code's own, or fork)")
    add("--stall", metavar="SECONDS", help="time for one sample that makes a hang (default: 30)")
    add("--seed", metavar="N", help="seeds the source and the readers (default: 0)")
    add("--limit", metavar="N", type=int, help="read only the first N samples of each dataset")
    add("--journal", metavar="FILE", help="note the progress here, and resume from it")
    add("--shard", metavar="I/N", help="read part I of N, from 0 (default: torchrun's or SLURM's)")


def _add_scan_outputs(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--ignore", metavar="CODES", help="finding codes that do not make a sample bad")
    add("--html", metavar="FILE", help="write an HTML report")
    add("--csv", metavar="FILE", help="write a row for each bad sample")
    add("--bad-indices", metavar="FILE", help="write each bad index on a line")
    add("--bad-files", metavar="FILE", help="write each file that only bad samples open on a line")


def _outputs(args: Namespace) -> Outputs:
    typed = {option: getattr(args, option[2:].replace("-", "_")) for option in _KINDS}
    return {
        option: output_path(typed[option], option, Path.cwd(), kind)
        for option, kind in _KINDS.items()
    }


def _options(args: Namespace, outputs: Outputs) -> options.Options:
    journal = output_path(args.journal, "--journal", Path.cwd(), Kind.JOURNAL)
    outputs = {**outputs, "--json": args.json_file}
    refuse_overlap({**outputs, "--journal": journal}, {})
    shard = options.parse_shard(args.shard) if args.shard else options.launchers_shard(os.environ)
    if shard[1] > 1 and not journal:
        raise UsageError(
            f"this process is shard {shard[0]} of {shard[1]}, so it needs --journal FILE for "
            "`merge` to read; --shard 0/1 scans all by itself"
        )
    if shard[1] > 1 and (given := [option for option, path in outputs.items() if path]):
        raise UsageError(f"each shard would overwrite {given[0]}: give it to `merge`")
    neighbours = options.neighbours(os.environ)
    judges_files = bool(journal or outputs["--bad-files"])
    return options.Options(journal, args.limit, shard, neighbours, _lists(outputs), judges_files)


def _lists(outputs: Outputs) -> options.Lists:
    headless = ("--bad-indices", "--bad-files")
    return tuple(
        (option, path) for option in headless if (path := outputs[option]) and not is_stream(path)
    )


def scan(args: Namespace) -> int:
    outputs, settings = _outputs(args), settings_of(args)
    chosen, cell, job = _options(args, outputs), options.only_cell(settings), job_for(args)
    options.hide_launcher(os.environ, chosen.shard)
    from pytest_dataloader.features.scan import run
    from pytest_dataloader.features.scan.progress import ScanProgress
    from pytest_dataloader.runner.caller import Caller

    number, shards = chosen.shard
    progress = ScanProgress("scan" if shards == 1 else f"shard {number}/{shards}")
    try:
        with users_output_to_stderr(), contextlib.closing(progress):
            scanned = run.scan(job, cell, settings, chosen, Caller(usual_trainer="fresh"), progress)
    except LoaderFailure as failure:
        print(failure, file=sys.stderr if args.json else sys.stdout)
        return 1
    except run.Interrupted as interrupted:
        # A part of the list must not replace a whole one from an earlier scan.
        args.json_file = _unless_taken(args.json_file)
        _report(interrupted.scan, args, {"--html": _unless_taken(outputs["--html"])})
        raise
    if shards == 1 or scanned.is_hopeless:
        _report(scanned.scan, args, outputs)
        return not scanned.scan.ok
    _report_shard(scanned.scan, args, chosen)
    # torchrun ends the other shards when one fails, so the verdict is left to `merge`.
    return 0


def _unless_taken(path: Path | None) -> Path | None:
    return None if is_rewritable(path) and path.exists() else path


def _report_shard(scan: Scan, args: Namespace, chosen: options.Options) -> None:
    if args.json:
        _report(scan, args, {})
        return
    assert chosen.journal
    number, shards = chosen.shard
    stem = from_here(chosen.journal.with_suffix(""))
    pattern = f"{shlex.quote(stem)}.*{shlex.quote(f'-of-{shards}{chosen.journal.suffix}')}"
    print(
        f"Shard {number}/{shards} has read {count(scan.read, 'sample')}. When all have ended, "
        f"get the verdict with: pytest-dataloader merge {pattern}"
    )


def merge(args: Namespace) -> int:
    outputs, settings = _outputs(args), settings_of(args)
    for journal in args.journals:
        refuse_overlap({**outputs, "--json": args.json_file, "a journal": journal}, {})
    from pytest_dataloader.features.scan import run

    merged = run.merge(args.journals, settings.ignore, _lists(outputs))
    _report(merged, args, outputs)
    return not (merged.ok and merged.complete)


def _report(scan: Scan, args: Namespace, outputs: Outputs) -> None:
    from pytest_dataloader.features.scan import outputs as scans

    writers = {
        "--html": scans.page,
        "--csv": scans.table,
        "--bad-indices": scans.indices,
        "--bad-files": scans.files,
    }
    report(args, scans.document(scan), scan.text)
    for option, path in outputs.items():
        if path:
            write(option, path, _KINDS[option], writers[option](scan))
    listed = set(filter(scans.fits_a_line, scan.files))
    unlisted = sum(listed.isdisjoint(sample.files) for sample in scan.bad)
    if outputs.get("--bad-files") and unlisted:
        print(
            f"--bad-files has no file for {count(unlisted, 'bad sample')}. It leaves out a file "
            "that good samples may need, and a name that does not fit a line; --json has those.",
            file=sys.stderr,
        )
