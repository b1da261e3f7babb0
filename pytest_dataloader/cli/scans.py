"""The `scan` and `merge` commands. Each returns the exit code."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from pytest_dataloader.cli.arguments import settings_of
from pytest_dataloader.cli.output import users_output_to_stderr, write
from pytest_dataloader.cli.target import job_for
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.output_paths import output_path, refuse_overlap
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.scan import Scan
from pytest_dataloader.model.units import count
from pytest_dataloader.report import data, scans
from pytest_dataloader.report.scan_progress import ScanProgress
from pytest_dataloader.scanning import options

_WRITERS = {
    "--html": scans.page,
    "--csv": scans.table,
    "--bad-indices": scans.indices,
    "--bad-files": scans.files,
}
_INTERRUPTED = 130

Outputs = dict[str, Path | None]


def _outputs(args: Namespace) -> Outputs:
    typed = {option: getattr(args, option[2:].replace("-", "_")) for option in _WRITERS}
    return {option: output_path(value, option, Path.cwd()) for option, value in typed.items()}


def _options(args: Namespace, outputs: Outputs) -> options.Options:
    journal = output_path(args.journal, "--journal", Path.cwd())
    refuse_overlap({**outputs, "--journal": journal}, {})
    shard = options.parse_shard(args.shard) if args.shard else options.launchers_shard(os.environ)
    if shard[1] > 1 and not journal:
        raise UsageError(
            f"this process is shard {shard[0]} of {shard[1]}, so it needs --journal FILE for "
            "`merge` to read; --shard 0/1 scans all by itself"
        )
    if shard[1] > 1 and (given := [option for option, path in outputs.items() if path]):
        raise UsageError(f"each shard would overwrite {given[0]}: give it to `merge`")
    return options.Options(journal, args.limit, shard, options.neighbours(os.environ))


def scan(args: Namespace) -> int:
    outputs, settings = _outputs(args), settings_of(args)
    chosen, cell, job = _options(args, outputs), options.only_cell(settings), job_for(args)
    options.hide_launcher(os.environ)
    from pytest_dataloader.runner.caller import Caller
    from pytest_dataloader.scanning import run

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
        _report(interrupted.scan, args, {})
        return _INTERRUPTED
    if shards == 1 or scanned.is_hopeless:
        _report(scanned.scan, args, outputs)
        return not scanned.scan.ok
    _report_shard(scanned.scan, args, chosen)
    # torchrun ends the other shards when one fails, so the verdict is left to `merge`.
    return 0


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
        refuse_overlap({**outputs, "a journal": journal}, {})
    from pytest_dataloader.scanning import run

    merged = run.merge(args.journals, settings.ignore)
    _report(merged, args, outputs)
    return not (merged.ok and merged.complete)


def _report(scan: Scan, args: Namespace, outputs: Outputs) -> None:
    print(data.dumps(scans.document(scan)).rstrip() if args.json else scan.text)
    for option, path in outputs.items():
        if path:
            write(option, path, _WRITERS[option](scan))
    listed = set(filter(scans.fits_a_line, scan.files))
    unlisted = sum(listed.isdisjoint(sample.files) for sample in scan.bad)
    if outputs.get("--bad-files") and unlisted:
        print(
            f"--bad-files has no file for {count(unlisted, 'bad sample')}. It leaves out a file "
            "that good samples open too, and a name that does not fit a line; --json has those.",
            file=sys.stderr,
        )
