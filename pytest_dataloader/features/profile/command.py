"""The `profile` command. It returns the exit code."""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pytest_dataloader.commands.options import (
    TARGET,
    add_command,
    add_target,
    refuse_on_windows,
    settings_of,
)
from pytest_dataloader.commands.output import STDERR, report, users_output_to_stderr, write
from pytest_dataloader.commands.target import job_for
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind, output_path, refuse_overlap
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.setting_help import HELP, option_name
from pytest_dataloader.report.progress import status_line_or_log
from pytest_dataloader.system import memory


def declare(commands: Any) -> None:
    examples = ["profile train.py:build_loader --step-ms 120 --shm 2G --html profile.html"]
    purpose = "learn where loading time goes, and how many workers are worth having"
    command = add_command(commands, profile, purpose, examples, Kind.PROFILE_JSON)
    add_target(command, TARGET, hooks=False)
    add = command.add_argument
    add("--step-ms", metavar="MS", default="0", help="the time of a training step (default: 0)")
    add("--seconds", metavar="SECONDS", default="1.5", help="time for each setting (default: 1.5)")
    add("--workers", metavar="N[,N]", help="worker counts to time (default: a search)")
    add("--prefetch", metavar="N[,N]", help="prefetch factors to time (default: a search)")
    add("--start", metavar="METHOD", help="how workers start (default: the code's own, or fork)")
    for name in ("shm", "memory", "held", "stall", "seed", "ignore"):
        form, meaning = HELP[name]
        add(option_name(name), metavar=form, help=meaning)
    add("--html", metavar="FILE", help="write an HTML report")


def _number(option: str, typed: str, unit: str) -> float:
    try:
        number = float(typed.strip().lower().removesuffix(unit))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f"{option}: {typed!r} is not a time in {unit}, such as 50 or 2.5")
    return number


def profile(args: Namespace) -> int:
    refuse_on_windows("profile")
    page = output_path(args.html, "--html", Path.cwd(), Kind.PROFILE_PAGE)
    refuse_overlap({"--html": page, "--json": args.json_file}, {})
    step = _number("--step-ms", args.step_ms, "ms") / 1000
    if not (seconds := _number("--seconds", args.seconds, "s")):
        raise UsageError("--seconds: a setting must be read for some time, such as 2")
    settings, job = settings_of(args), job_for(args)
    # Measuring an interpreter's heap takes as long as importing torch, so the two go together.
    with ThreadPoolExecutor(1) as beside:
        beside.submit(memory.runtime_heap)
        from pytest_dataloader.features.profile import run, wording
        from pytest_dataloader.runner.caller import Caller

    try:
        with users_output_to_stderr(), status_line_or_log(STDERR, "profile") as progress:
            made = run.profile(job, settings, seconds, step, Caller(progress=progress))
    except LoaderFailure as failure:
        print(failure, file=sys.stderr if args.json else sys.stdout)
        return 1
    report(args, wording.document(made), wording.text(made))
    if page:
        write("--html", page, Kind.PROFILE_PAGE, wording.page(made))
    return not made.ok
