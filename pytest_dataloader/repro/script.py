"""Puts a script together from a draft and a check."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable

from pytest_dataloader.protocol.case import Case
from pytest_dataloader.protocol.drafts import Draft
from pytest_dataloader.repro.checks import Check

_WIDTH = 100
#: A hang ends after this long. Spawned workers need time to import torch.
_TIMEOUTS = {"fork": 10}
_SLOW_START = 20
#: The script's own top-level names, which give way to the user's.
_OURS = ("load", "main", "peek", "plain", "state", "memory", "everyone")
GUARD = 'if __name__ == "__main__":\n    main()'


def import_lines(imports: Iterable[str]) -> str:
    """Merged and sorted: the future, the standard library, and then the rest."""
    members: dict[str, list[str]] = {}
    plain = []
    for line in sorted(imports):
        if match := re.fullmatch(r"from (\S+) import (.+)", line):
            members.setdefault(match[1], []).append(match[2])
        else:
            plain.append(line)
    groups: dict[int, list[str]] = {}
    for line in [*plain, *(f"from {m} import {', '.join(names)}" for m, names in members.items())]:
        top = line.split()[1].partition(".")[0]
        rank = 0 if top == "__future__" else 1 if top in sys.stdlib_module_names else 2
        groups.setdefault(rank, []).append(line)
    return "\n\n".join("\n".join(groups[rank]) for rank in sorted(groups))


def function(signature: str, body: Iterable[str]) -> str:
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(body)).strip("\n")
    return f"def {signature}:\n{textwrap.indent(text, '    ')}"


def main_function(workers: int, start: str, body: Iterable[str]) -> str:
    flags = [
        "parser = argparse.ArgumentParser()",
        f'parser.add_argument("--workers", type=int, default={workers})',
        f'parser.add_argument("--start", default="{start}")',
        "args = parser.parse_args()",
        "multiprocessing.set_start_method(args.start, force=True)",
    ]
    return function("main()", [*flags, *body])


def docstring(paragraphs: Iterable[str]) -> str:
    """The user's text stays text, whatever quotes and backslashes it has."""
    text = "\n\n".join(
        "\n".join(
            textwrap.fill(line, _WIDTH - 4, break_long_words=False) for line in each.splitlines()
        )
        for each in paragraphs
    )
    return '"""' + text.replace("\\", "\\\\").replace('"""', r"\"\"\"") + '\n"""'


def _call(head: str, arguments: list[str]) -> str:
    joined = ", ".join(arguments)
    if len(head) + len(joined) + 6 <= _WIDTH:
        return f"{head}({joined})"
    rows = [joined] if len(joined) + 8 <= _WIDTH else [f"{each}," for each in arguments]
    return "\n".join([f"{head}(", *(f"    {row}" for row in rows), ")"])


def _worker_options(case: Case, check: Check) -> dict[str, str]:
    options = {"num_workers": "workers"}
    if case.prefetch != 2:
        options["prefetch_factor"] = f"{case.prefetch} if workers else None"
    if case.persistent:
        options["persistent_workers"] = "workers > 0"
    if check.timeout and case.workers:
        options["timeout"] = f"{_TIMEOUTS.get(case.start, _SLOW_START)} if workers else 0"
    return options


def _loader(draft: Draft, case: Case, check: Check, batched: bool, imports: set[str]) -> list[str]:
    options = {}
    if case.order is not None:
        order = repr(list(case.order))
        if check.doubled:
            order = f"[batch for batch in {order} for _ in range(2)]" + f" * {check.doubled}" * (
                check.doubled > 1
            )
        options["batch_sampler" if batched else "sampler"] = order
    if check.peek:
        dataset = "dataset" if draft.options is not None else f"{draft.inner}.dataset"
        options["collate_fn"] = f"partial(peek, {dataset})" if "dataset" in check.peek else "peek"
        imports |= {"from functools import partial"} if "dataset" in check.peek else set()
    options |= _worker_options(case, check)
    if draft.options is not None:
        if draft.maker == "DataLoader":
            imports.add("from torch.utils.data import DataLoader")
        arguments = [f"{name}={value}" for name, value in (draft.options | options).items()]
        return [_call(f"loader = {draft.maker}", ["dataset", *arguments])]
    options = {"prefetch_factor": "2", "timeout": "0", "persistent_workers": "False"} | options
    return [
        _call(f"vars({draft.inner}).update", [f"{name}={value}" for name, value in options.items()])
    ]


def _loop(draft: Draft, case: Case, check: Check, imports: set[str]) -> list[str]:
    batches = "loader"
    if case.batches:
        imports.add("from itertools import islice")
        batches = f"islice(loader, {case.batches})"
    step, before = (draft.callbacks.get(name) for name in ("step", "before_epoch"))
    if check.keeps:
        kept = (
            f"list({batches})"
            if check.keeps == "batch"
            else f"[{check.keeps} for batch in {batches}]"
        )
        if case.epochs == 1 and not before:
            return [f"return [{kept}]"]
        epoch = [f"epochs.append({kept})"]
    else:
        epoch = [
            f"for {'batch' if step else '_'} in {batches}:",
            f"    {_called(step)}(batch)" if step else "    pass",
        ]
    if before:
        epoch.insert(0, f"{_called(before)}(loader, epoch)")
    if case.epochs > 1 or before:
        epoch = [f"for epoch in range({case.epochs}):", *(f"    {line}" for line in epoch)]
    return ["epochs = []", *epoch, "return epochs"] if check.keeps else epoch


def _called(expression: str) -> str:
    return f"({expression})" if expression.startswith("lambda") else expression


def assemble(
    header: list[str],
    draft: Draft,
    case: Case,
    check: Check,
    *,
    seed: int,
    batched: bool,
    repeats: int,
    builds_only: bool,
) -> str:
    imports = {
        "import argparse",
        "import multiprocessing",
        "import torch",
        *draft.imports,
        *check.imports,
    }
    seeding = [f"torch.manual_seed({seed})"]
    for line, call in (("import random", "random.seed"), ("import numpy as np", "np.random.seed")):
        if line in draft.imports and call.removesuffix("seed") in draft.definitions:
            seeding.append(f"{call}({seed % 2**32})")
    setup, body = list(check.setup), check.body
    if check.timeout and not case.workers:
        imports.add("import faulthandler")
        setup.append(f"faulthandler.dump_traceback_later({_SLOW_START}, exit=True)")
    if repeats > 1:
        body = [
            f"for attempt in range({repeats}):  # the fault does not occur every time",
            *(f"    {line}" for line in body),
        ]
    helpers = list(check.helpers)
    if check.peek:
        helpers.append(
            function(
                "peek(dataset, samples)" if "dataset" in check.peek else "peek(samples)",
                [check.peek],
            )
        )
    loading = (
        []
        if builds_only
        else [*_loader(draft, case, check, batched, imports), *_loop(draft, case, check, imports)]
    )

    def ours(text: str) -> str:
        for name in draft.names.intersection(_OURS):
            text = re.sub(rf"(?<![\w.\"']){name}(?=\(|, )", f"{name}_", text)
        return text

    parts = [
        draft.definitions,
        *map(ours, helpers),
        function(ours("load(workers)"), [*seeding, *draft.statements, *map(ours, loading)]),
        ours(main_function(case.workers, case.start, [*setup, *body])),
        ours(GUARD),
    ]
    return (
        f"{docstring(header)}\n\n{import_lines(imports)}\n\n\n"
        + "\n\n\n".join(filter(None, parts))
        + "\n"
    )
