"""The `size` command."""

from __future__ import annotations

import contextlib
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from pytest_dataloader.commands import options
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
from pytest_dataloader.features.sizing.result import Sizing
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.report import data
from pytest_dataloader.report.progress import status_line_or_log


def declare(commands: Any) -> None:
    examples = [
        "size train.py:build_loader",
        "size data.clips:loader --shm 64M --ranks 8",
        "size --ranks 2 --script train.py -- --lr 0.1",
    ]
    purpose = "measure the /dev/shm that a loader needs, and what fits in --shm"
    command = options.add_command(commands, size, purpose, examples, Kind.SIZING_JSON)
    target = f"{options.TARGET}; or with --script, a training script"
    options.add_target(command, target, hooks=False)
    command.add_argument(
        "--script", action="store_true", help="size a whole script; its arguments go after --"
    )
    options.add_launch_options(command)
    options.add_settings(command, reports=False)


def parse_with_script(parser: ArgumentParser, words: list[str]) -> Namespace:
    """Puts the script's own arguments into `args`."""
    if "--" in words:
        cut = words.index("--")
        return parser.parse_args(words[:cut], Namespace(args=words[cut + 1 :]))
    args, unknown = parser.parse_known_args(words, Namespace(args=[]))
    args.args = unknown
    if unknown and unknown != words[words.index(args.target) + 1 :]:
        raise UsageError(
            f"it is unclear which arguments are for {args.target}: put its own after --, as in "
            f"size --ranks 2 --script {args.target} -- {shlex.join(unknown)}"
        )
    return args


def size(args: Namespace) -> int:
    settings = options.settings_of(args)
    if args.script and args.arg:
        raise UsageError("--arg is for a function. A script's own arguments go after --")
    if not args.script and (args.module or args.nproc_per_node):
        raise UsageError("-m and --nproc-per-node are for --script. A function takes --world-size")
    if args.script:
        job = Job(script_from(args.target, args.args, args.module, args.nproc_per_node))
    else:
        job = job_for(args)
    from pytest_dataloader.features.sizing.run import size_all
    from pytest_dataloader.runner.caller import Caller

    known: list[Sizing] = []

    def tell(line: str, so_far: Sizing) -> None:
        known.append(so_far)
        # A killed command gets no last word. The last writing reports a file that is refused.
        if is_rewritable(args.json_file):
            with contextlib.suppress(UsageError):
                write("--json", args.json_file, args.json_kind, data.dumps(asdict(so_far)))
        say(line)

    try:
        with (
            users_output_to_stderr(),
            status_line_or_log(STDERR, "sizing") as progress,
            job.shared_by_runs(settings),
        ):
            caller = Caller(progress=progress, usual_trainer="fresh")
            sizing = size_all(job, settings, caller, tell)
    except KeyboardInterrupt:
        if known:
            report(args, asdict(known[-1]), known[-1].text)
        raise
    except LoaderFailure as failure:
        run = data.run_of(failure.result, args.target, settings.ranks)
        report(args, data.document([run]), str(failure))
        return 1
    report(args, asdict(sizing), sizing.text)
    return bool(sizing.limit and sizing.minimum > sizing.limit)
