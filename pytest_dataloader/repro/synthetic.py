"""A script that fills /dev/shm as the loader does, with none of the user's code or data."""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_dataloader.checks.demand import Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import KIB, MIB
from pytest_dataloader.protocol.batches import TensorInfo
from pytest_dataloader.protocol.case import Case
from pytest_dataloader.repro import script

SIGNS = [r"unable to allocate shared memory|No space left on device|[Bb]us error|^status -7$"]
_MOST_TENSORS = 8

_SHRINK = '''def shrink_shm():
    """Runs this script again with a /dev/shm of its own, if the present one is larger."""
    if shutil.disk_usage("/dev/shm").total <= {limit}:
        return
    mount = 'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "-Urm", "sh", "-c", mount, "sh"]
    if shutil.which("unshare") and subprocess.call([*command, "true"]) == 0:
        os.execvp("unshare", [*command, sys.executable, *sys.argv])
    print("Cannot mount here, so run this in: docker run --shm-size={size} IMAGE")'''


def _zeros(tensor: TensorInfo, *, as_sample: bool = False) -> str:
    shape = tensor.shape[1:] if as_sample else tensor.shape
    if tensor.storage_bytes <= tensor.bytes or not tensor.bytes:
        return f"torch.zeros({shape}, dtype={tensor.dtype})"
    elements = math.prod(shape)
    whole = tensor.storage_bytes * elements // tensor.bytes
    return f"torch.zeros({whole}, dtype={tensor.dtype})[:{elements}].view({shape})"


def _largest(tensors: tuple[TensorInfo, ...], total: int) -> list[TensorInfo]:
    """The largest few, and bytes that stand for all the rest."""
    kept = sorted(tensors, key=lambda each: -each.storage_bytes)[:_MOST_TENSORS]
    kept = [each for each in kept if each.storage_bytes]
    rest = total - sum(each.storage_bytes for each in kept)
    return [*kept, *[TensorInfo("", (rest,), "torch.uint8", rest, rest)] * (rest > total / 50)]


def _held(demand: Demand) -> int:
    """Batches that the script holds: the loop's own, and some that stand for other loaders'."""
    return demand.held + (math.ceil(demand.beside / demand.most) if demand.elsewhere else 0)


def smallest_case(trace: Trace, case: Case) -> Case:
    """The fewest workers, and then the least prefetch, that still overflow."""
    demand, limit = Demand.of(trace), trace.plan.shm_limit or 0
    start = trace.start if demand.base > limit / 100 + MIB else "fork"
    for workers in range(1, case.workers + 1):
        for prefetch in range(1, case.prefetch + 1):
            if demand.base + demand.most * (workers * prefetch + _held(demand)) > limit:
                return replace(case, start=start, workers=workers, prefetch=prefetch)
    return case


def assemble(header: list[str], trace: Trace, case: Case) -> str:
    demand, limit = Demand.of(trace), trace.plan.shm_limit or 64 * MIB
    held = next((full.tensors for full in trace.shm_full if full.tensors), trace.dataset_tensors)
    fields = _largest(demand.largest.tensors, demand.most) if demand.largest else []
    samples = demand.largest.samples if demand.largest else 1
    stacked = demand.loader.batched and not demand.loader.custom_collate
    stacked = stacked and all(each.shape[:1] == (samples,) for each in fields)
    batches = case.workers * case.prefetch + _held(demand) + 2
    sample = ", ".join(_zeros(each, as_sample=stacked) for each in fields)
    methods = [
        script.function("__len__(self)", [f"return {batches * (samples if stacked else 1)}"]),
        script.function(
            "__getitem__(self, index)",
            [f"return [{sample or 'index'}]"],
        ),
    ]
    if held:
        tensors = ", ".join(map(_zeros, _largest(held, sum(each.storage_bytes for each in held))))
        methods.insert(0, script.function("__init__(self)", [f"self.tensors = [{tensors}]"]))
    size = f"{limit // MIB}m" if limit % MIB == 0 else f"{-(-limit // KIB)}k"
    body = [
        "shrink_shm()",
        f"options = dict(batch_size={samples if stacked else None}, num_workers=args.workers)",
        "if args.workers:",
        f"    options.update(prefetch_factor={case.prefetch}, timeout=20)",
        f"held = collections.deque(maxlen={_held(demand)})  # what the loop holds at its worst",
        "for step, batch in enumerate(DataLoader(Zeros(), **options), 1):",
        "    held.append(batch)",
        "    if step == held.maxlen:",
        "        time.sleep(4)  # a slow step lets the workers fill their prefetch",
    ]
    modules = (
        "argparse",
        "collections",
        "multiprocessing",
        "os",
        "shutil",
        "subprocess",
        "sys",
        "time",
        "torch",
    )
    imports = [
        *(f"import {name}" for name in modules),
        "from torch.utils.data import DataLoader, Dataset",
    ]
    parts = [
        f"{script.docstring(header)}\n\n{script.import_lines(imports)}",
        "class Zeros(Dataset):\n"
        + "\n\n".join("    " + each.replace("\n", "\n    ") for each in methods),
        _SHRINK.format(limit=limit + 4 * KIB, size=size),
        script.main_function(case.workers, case.start, body),
        script.GUARD,
    ]
    return "\n\n\n".join(parts) + "\n"
