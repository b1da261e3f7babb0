"""For each kind of fault, the code that makes a script fail, and the output that shows it did."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.case import Case

_PLAIN = 'def plain(value):\n    return repr(value.tolist() if hasattr(value, "tolist") else value)'
_GLOBAL_STATES = {
    "<torch>": ("torch.get_rng_state().tolist()", "import torch"),
    "<random>": ("random.getstate()", "import random"),
    "<numpy.random>": ("pickle.dumps(np.random.get_state())", "import numpy as np"),
}
_NO_GPU = "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver"


@dataclass(frozen=True)
class Check:
    """`body` may call `load(workers)`, which returns each epoch's batches in a list."""

    body: list[str]
    #: Each must be found in the output of a run that shows the fault.
    signs: list[str]
    #: Keeps this expression of `batch`. None keeps nothing.
    keeps: str | None = None
    #: The body of a function of `dataset` and `samples` that takes the place of collate_fn.
    peek: str | None = None
    helpers: list[str] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    setup: list[str] = field(default_factory=list)
    timeout: bool = False
    #: Reads each batch twice in a row, and the whole order this many times.
    doubled: int = 0


def checks_for(found: Finding, trace: Trace, case: Case, silent: bool) -> Iterator[Check]:
    """Best first."""
    if silent:
        yield from _silent(found, trace, case)
    elif found.code in ("worker-memory", "memory-limit"):
        yield _memory(found, trace)
    else:
        yield _loud(found, trace, case)


def _assertion(claim: str, message: str) -> tuple[str, list[str]]:
    return f'assert {claim}, "{message}"', [f"AssertionError: {re.escape(message)}"]


def _loud(found: Finding, trace: Trace, case: Case) -> Check:
    run, error = ["load(args.workers)"], found._error
    if found.code == "missing-samples" and not error:
        line, signs = _assertion("got == [asked]", "__getitems__ dropped samples")
        asked = [len(request) for request in case.order or ()]
        return Check(
            [f"asked, got = {asked}, load(args.workers)", line],
            signs,
            "batch",
            "return len(samples)",
        )
    if found.code == "missing-samples" or (found.code, found.surfaced_as) == (
        "traceback-lost",
        "no error",
    ):
        wanted = len(case.order or ()) or min(trace.loader.length or 1, case.batches or 2**62)
        line, signs = _assertion(f"len(load(args.workers)[-1]) == {wanted}", "batches went missing")
        return Check([line], signs, keeps="None")
    if found.code == "hang":
        return Check(run, [r"DataLoader timed out|Timeout \("], timeout=True)
    if found.code == "worker-crash":
        died = r"killed by signal|exited unexpectedly|Fatal Python error"
        signs = [f"{died}|^status {found._status}$"]
        return Check(run, signs, imports={"import faulthandler"}, setup=["faulthandler.enable()"])
    if found.code == "cuda-in-worker":
        line, signs = _assertion(
            "not any(load(args.workers)[0])", "a worker returned a CUDA tensor"
        )
        setup = ["if torch.cuda.is_available():", "    torch.cuda.init()  # as moving a model does"]
        signs = [f"{signs[0]}|re-initialize CUDA|initialization error|{_NO_GPU}"]
        return Check([line], signs, keeps='"device=\'cuda" in repr(batch)', setup=setup)
    if found.code == "open-files-exhausted":
        limit = trace.plan.settings.open_files or 1024
        setup = [f"resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))"]
        signs = ["Too many open files|0 items of ancdata"]
        return Check(
            run, signs, imports={"import resource"}, setup=setup, timeout=bool(case.workers)
        )
    shown = trace.surfaced.error if found.code == "traceback-lost" and trace.surfaced else error
    assert shown
    if shown.type == "SystemExit" and not case.workers:
        run = [
            "try:",
            f"    {run[0]}",
            "except SystemExit as error:",
            '    raise RuntimeError("loading exited") from error',
        ]
    signs = (
        [re.escape(shown.type)]
        if shown.type != "SystemExit" or not case.workers
        else ["exited unexpectedly"]
    )
    if found.code.startswith("unpicklable") or found.code == "collate-error":
        words = re.match(r"[A-Za-z -]{12,40}", shown.message)
        signs += [re.escape(words[0])] if words and found.code != "collate-error" else []
        signs += ["collate"] * (found.code == "collate-error")
    elif shown.frames and found.code not in ("traceback-lost", "source-error"):
        signs.append(f"in {re.escape(shown.frames[-1].function)}|exited unexpectedly")
    if found.code == "unpicklable-callable":  # its wording depends on where it is defined
        signs = ["Can't (pickle|get)"]
    return Check(run, signs, timeout=bool(case.workers) and not found._reached)


def _memory(found: Finding, trace: Trace) -> Check:
    meter = (
        "def memory(pid, *kinds):\n"
        '    with open(f"/proc/{pid}/smaps_rollup") as file:\n'
        "        return sum(1024 * int(row.split()[1]) for row in file if row.startswith(kinds))"
    )
    if found.code == "memory-limit":
        keeps = 'sum(memory(p.pid, "Pss_Anon", "Pss_Shmem") for p in everyone())'
        everyone = (
            "def everyone():\n"
            "    return [multiprocessing.current_process(), *multiprocessing.active_children()]"
        )
        line, signs = _assertion(
            f"max(load(args.workers)[-1]) <= {trace.plan.memory_limit}", "over the memory limit"
        )
        return Check([line], signs, keeps, helpers=[meter, everyone])
    peek = 'return memory("self", "Private_Dirty") if torch.utils.data.get_worker_info() else 0'
    # The first batch's own gain cannot be seen from here, so ask for half.
    limit = (trace.plan.settings.worker_memory or 0) // 2
    line, signs = _assertion(f"max(sizes) - sizes[0] <= {limit}", "a worker's memory keeps growing")
    return Check(["sizes = sum(load(args.workers), [])", line], signs, "batch", peek, [meter])


def _silent(found: Finding, trace: Trace, case: Case) -> Iterator[Check]:
    path, info = found._field or "sample", trace.loader
    keeps, peek = f"plain({path})", None
    if not path.startswith("batch"):
        each = "samples" if info.batched else "[samples]"
        # A sample's repr may be long, but it keeps tensors out of the queue.
        keeps, peek = "batch", f"return [plain({path}) for sample in {each}]"
        if path.startswith("row"):
            column = "sample" + path.removeprefix("row")
            peek = f"return [plain(row) for sample in {each} for row in {column}]"

    def check(body: list[str], claim: str, message: str, **changes: object) -> Check:
        line, signs = _assertion(claim, message)
        facts = {"keeps": keeps, "peek": peek, "helpers": [_PLAIN], **changes}
        return Check([*body, line], signs, **facts)  # type: ignore[arg-type]

    both = ["got, alone = (sum(load(n)[-1], []) for n in (args.workers, 0))"]
    if claim := found._claim:
        yield check(list(claim.lines), claim.condition, claim.message)
    elif found.code == "duplicate-samples":
        repeats = "len(got) - len(set(got)) <= len(alone) - len(set(alone))"
        yield check(both, repeats, "workers repeat samples")
    elif found.code == "missing-samples":
        yield check(both, "len(got) >= len(alone)", "workers lose samples")
    elif found.code == "data-mismatch":
        same = "sorted(got) == sorted(alone)" if info.stream else "got == alone"
        yield check(both, same, "workers give other data")
    elif found.code == "frozen-randomness":
        body = ["first, second = load(args.workers)[:2]"]
        yield check(body, "first != second", "both epochs are the same")
    elif found.code == "stale-worker-state":
        body = ["got, alone = load(args.workers), load(0)"]
        stale = f"return plain({found.culprits[0]})"
        yield check(
            body,
            "got[-1][0] == alone[-1][0]",
            "workers kept the old value",
            keeps="batch",
            peek=stale,
        )
    else:
        body, message = ["got = load(args.workers)[0]"], "two workers drew the same random numbers"
        if case.order:
            yield check(
                body, "got[0::2] != got[1::2]", message, doubled=max(1, 8 // len(case.order))
            )
        generator = found._generators[0]
        state, module = _GLOBAL_STATES.get(generator, (f"state({generator})", "import torch"))
        helper = (
            "def state(rng):\n"
            "    is_torch = isinstance(rng, torch.Generator)\n"
            "    return rng.get_state().tolist() if is_torch else pickle.dumps(rng)"
        )
        yield check(
            body,
            "got[0] != got[1]",
            message,
            keeps="batch",
            peek=f"return {state}",
            helpers=[] if generator in _GLOBAL_STATES else [helper],
            imports={module}
            | ({"import pickle"} if generator not in ("<torch>", "<random>") else set()),
            doubled=1,
        )


def lacked_gpu(output: str) -> bool:
    return bool(re.search(_NO_GPU, output))
