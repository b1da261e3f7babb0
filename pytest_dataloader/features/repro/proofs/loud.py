"""Proofs of the faults that one run shows: errors, crashes, hangs and memory. In the controller."""

from __future__ import annotations

import re
from dataclasses import replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro.messages import Case
from pytest_dataloader.features.repro.proofs.proof import Proof
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import DiedLeaving

_LOAD = "load(args.workers)"
NO_GPU = "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver"
#: Most Linux systems start a process with this limit.
_USUAL_OPEN_FILES = 1024
#: The first words of a message are the same in every run. Names and addresses come later.
_OPENING_WORDS = re.compile(r"[A-Za-z -]{12,40}")
#: Up to four words with no number or path in them. A `KeyError` quotes its word.
_PLAIN_WORDS = re.compile(r"(?:['\"]?[A-Za-z_]{1,30}['\"]?[:,]?(?: |$)){1,4}")
#: The faults whose error is the user's own, and so is worded alike in every process.
_OWN_ERRORS = ("dataset-error", "source-error", "sampler-error")
_MEMORY = """\
def memory(pid, *kinds):
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return sum(1024 * int(row.split()[1]) for row in file if row.startswith(kinds))"""
_EVERYONE = """\
def everyone():
    return [multiprocessing.current_process(), *multiprocessing.active_children()]"""
#: It is set as the script is imported, so that a spawned worker has it too.
_CLAIM_OF_A_GPU = """\
if not torch.cuda.is_available():
    # Workers are told of a GPU, so that code which asks first fails where it would use one.
    torch.cuda.is_available = lambda: torch.utils.data.get_worker_info() is not None"""
_EXIT_CODES = """\
def exit_codes(batches):
    workers = set()
    for _ in batches:
        workers.update(multiprocessing.active_children())
    del batches
    return [worker.exitcode for worker in workers]"""


def proof_of(found: Finding, trace: Trace, case: Case) -> Proof:
    match found.code:
        case "memory-limit":
            return _memory_limit(trace)
        case "worker-memory":
            return _worker_memory(trace)
        case "missing-samples" if not found._error:
            return _dropped_samples(case)
        case "missing-samples":
            return _missing_batches(trace, case)
        case "traceback-lost" if found.surfaced_as == "no error":
            return _missing_batches(trace, case)
        case "hang":
            return Proof([_LOAD], [r"DataLoader timed out|Timeout \("], timeout=True)
        case "worker-crash" if trace.has(DiedLeaving) and not trace.crashed:
            return crash_proof()
        case "worker-crash":
            return _crash(found)
        case "cuda-in-worker":
            return _cuda_in_worker()
        case "open-files-exhausted":
            return _open_files(trace, case)
        case _:
            return _raised(found, trace, case)


def opening_words(found: Finding) -> str:
    """They tell the error from another of its type in the same place. Empty if there are none."""
    error = found._error
    if not error or found.code not in _OWN_ERRORS or error.type == "SystemExit":
        return ""
    words = _PLAIN_WORDS.match(error.message.partition("\n")[0])
    if not words or is_worded_by_pytest(error):
        return ""
    return words[0].rstrip()


def is_worded_by_pytest(error: ErrorInfo) -> bool:
    """pytest gives a bare assertion a message, and plain Python does not."""
    return error.type == "AssertionError" and error.message.startswith("assert ")


def _memory_limit(trace: Trace) -> Proof:
    total = 'sum(memory(p.pid, "Pss_Anon", "Pss_Shmem") for p in everyone())'
    proof = Proof(keeps=total, helpers=[_MEMORY, _EVERYONE])
    within = f"max({_LOAD}[-1]) <= {trace.plan.memory_limit}"
    return proof.asserting(within, "over the memory limit")


def _worker_memory(trace: Trace) -> Proof:
    peek = 'return memory("self", "Private_Dirty") if torch.utils.data.get_worker_info() else 0'
    # The script cannot see what the first batch itself gained, so it asks for half.
    limit = (trace.plan.settings.worker_memory or 0) // 2
    proof = Proof([f"sizes = sum({_LOAD}, [])"], keeps="batch", peek=peek, helpers=[_MEMORY])
    return proof.asserting(f"max(sizes) - sizes[0] <= {limit}", "a worker's memory keeps growing")


def _dropped_samples(case: Case) -> Proof:
    asked = [len(request) for request in case.order or ()]
    proof = Proof([f"asked, got = {asked}, {_LOAD}"], keeps="batch", peek="return len(samples)")
    return proof.asserting("got == [asked]", "__getitems__ dropped samples")


def _missing_batches(trace: Trace, case: Case) -> Proof:
    wanted = trace.loader.length or 1
    if case.order:
        wanted = len(case.order)
    elif case.batches:
        wanted = min(wanted, case.batches)
    return Proof(keeps="None").asserting(f"len({_LOAD}[-1]) == {wanted}", "batches went missing")


def _crash(found: Finding) -> Proof:
    died = f"killed by signal|exited unexpectedly|Fatal Python error|^status {found._status}$"
    return Proof([_LOAD], [died], imports={"import faulthandler"}, setup=["faulthandler.enable()"])


def _cuda_in_worker() -> Proof:
    setup = ["if torch.cuda.is_available():", "    torch.cuda.init()  # as moving a model does"]
    proof = Proof(keeps='"device=\'cuda" in repr(batch)', setup=setup, helpers=[_CLAIM_OF_A_GPU])
    proof = proof.asserting(f"not any({_LOAD}[0])", "a worker returned a CUDA tensor")
    # Under fork, or with no GPU, the script fails before it reaches the assertion.
    (asserted,) = proof.signs
    return replace(proof, signs=[f"{asserted}|re-initialize CUDA|initialization error|{NO_GPU}"])


def _open_files(trace: Trace, case: Case) -> Proof:
    limit = trace.plan.settings.open_files or _USUAL_OPEN_FILES
    return Proof(
        [_LOAD],
        ["Too many open files|0 items of ancdata"],
        imports={"import resource"},
        setup=[f"resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))"],
        timeout=bool(case.workers),
    )


def _raised(found: Finding, trace: Trace, case: Case) -> Proof:
    error = found._error
    if found.code == "traceback-lost" and trace.surfaced:
        error = trace.surfaced.error
    assert error
    body = [_LOAD]
    if error.type == "SystemExit" and not case.workers:
        # The script would otherwise end with no traceback, and perhaps with status 0.
        body = [
            "try:",
            f"    {_LOAD}",
            "except SystemExit as error:",
            '    raise RuntimeError("loading exited") from error',
        ]
    stays_in_worker = bool(case.workers) and not found._reached
    signs = _signs_of(error, found.code, case)
    if words := opening_words(found):
        signs.append(re.escape(f"{error.type}: {words}"))
    return Proof(body, signs, timeout=stays_in_worker)


def _signs_of(error: ErrorInfo, code: str, case: Case) -> list[str]:
    if code == "unpicklable-callable":
        # The error's type and wording depend on where the callable is defined.
        return ["Can't (pickle|get)"]
    if error.type == "SystemExit" and case.workers:
        signs = ["exited unexpectedly"]
    else:
        signs = [re.escape(error.type)]
    if code == "collate-error":
        signs.append("collate")
    elif code.startswith("unpicklable"):
        if words := _OPENING_WORDS.match(error.message):
            signs.append(re.escape(words[0]))
    elif error.frames and code not in ("traceback-lost", "source-error"):
        # The plugin itself raises for an `each_sample` that returned False.
        if origin_of((raiser := error.frames[-1]).file) != "plugin":
            signs.append(f"in {re.escape(raiser.function)}|exited unexpectedly")
    return signs


# The proof of a worker that dies as it shuts down.
#
# torch sees such a death only by chance, so the script looks at the exit codes itself.


def crash_proof() -> Proof:
    proof = Proof(
        measure="exit_codes({batches})",
        helpers=[_EXIT_CODES],
        imports={"import faulthandler"},
        setup=["faulthandler.enable()"],
    )
    proof = proof.asserting("not any(sum(load(args.workers), []))", "a worker died as it left")
    (asserted,) = proof.signs
    return replace(proof, signs=[f"{asserted}|killed by signal|exited unexpectedly"])
