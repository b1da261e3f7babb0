"""The `profile` command. It returns the exit code."""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_dataloader.cli.arguments import settings_of
from pytest_dataloader.cli.output import STDERR, users_output_to_stderr, write
from pytest_dataloader.cli.target import job_for
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import output_path
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.report import data, profiles
from pytest_dataloader.report.progress import status_line_or_log
from pytest_dataloader.system import memory


def _number(option: str, typed: str, unit: str) -> float:
    try:
        number = float(typed.strip().lower().removesuffix(unit))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f"{option}: {typed!r} is not a time in {unit}, such as 50 or 2.5")
    return number


def profile(args: Namespace) -> int:
    page = output_path(args.html, "--html", Path.cwd())
    step = _number("--step-ms", args.step_ms, "ms") / 1000
    if not (seconds := _number("--seconds", args.seconds, "s")):
        raise UsageError("--seconds: a setting must be read for some time, such as 2")
    settings, job = settings_of(args), job_for(args)
    # Measuring an interpreter's heap takes as long as importing torch, so the two go together.
    with ThreadPoolExecutor(1) as beside:
        beside.submit(memory.runtime_heap)
        from pytest_dataloader.profiling import run
        from pytest_dataloader.runner.caller import Caller

    try:
        with users_output_to_stderr(), status_line_or_log(STDERR, "profile") as progress:
            made = run.profile(job, settings, seconds, step, Caller(progress=progress))
    except LoaderFailure as failure:
        print(failure, file=sys.stderr if args.json else sys.stdout)
        return 1
    print(data.dumps(profiles.document(made)).rstrip() if args.json else profiles.text(made))
    if page:
        write("--html", page, profiles.page(made))
    return not made.ok
