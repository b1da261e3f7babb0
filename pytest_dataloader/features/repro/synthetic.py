"""A script that fills /dev/shm as the loader does, with none of the user's code or data.

`candidates.py` calls it, in the controller. It works from the shapes in the trace alone.
"""

from __future__ import annotations

import math
import textwrap
from dataclasses import replace

from pytest_dataloader.checks.resources.demand import DOCKER_DEFAULT, Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.repro import layout
from pytest_dataloader.features.repro.messages import Case
from pytest_dataloader.model.units import KIB, MIB
from pytest_dataloader.protocol.usage import TensorInfo

SIGNS = [r"unable to allocate shared memory|No space left on device|[Bb]us error|^status -7$"]
#: A sample has this many tensors of the real shapes, so that it stays readable.
_MOST_TENSORS = 8
#: The other tensors are left out if the whole is at least this many times their size.
_NEGLIGIBLE = 50
#: The dataset has this many batches more than can be in flight, so that workers never run dry.
_SPARE_BATCHES = 2
_MODULES = (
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
    # A view takes its whole storage into shared memory.
    elements = math.prod(shape)
    whole = tensor.storage_bytes * elements // tensor.bytes
    return f"torch.zeros({whole}, dtype={tensor.dtype})[:{elements}].view({shape})"


def _largest(tensors: tuple[TensorInfo, ...], total: int) -> list[TensorInfo]:
    """The largest few, and bytes that stand for all the rest."""
    kept = sorted(tensors, key=lambda each: -each.storage_bytes)[:_MOST_TENSORS]
    kept = [each for each in kept if each.storage_bytes]
    rest = total - sum(each.storage_bytes for each in kept)
    if rest > total / _NEGLIGIBLE:
        kept.append(TensorInfo("", (rest,), "torch.uint8", rest, rest))
    return kept


def _held(demand: Demand) -> int:
    """Batches that the script holds: the loop's own, and some that stand for other loaders'."""
    # The script has no pin thread, so what its loop holds is in shared memory.
    held = max(demand.held, demand.loader.held)
    if not demand.elsewhere:
        return held
    return held + math.ceil(demand.beside / demand.most)


def smallest_case(trace: Trace, case: Case) -> Case:
    """The fewest workers, and then the least prefetch, that still overflow."""
    demand, limit = Demand.of(trace), trace.plan.shm_limit or 0
    # Fork is quickest, but it does not copy the dataset's tensors to shared memory.
    start = trace.start if demand.base > limit / 100 + MIB else "fork"
    for workers in range(1, case.workers + 1):
        for prefetch in range(1, case.prefetch + 1):
            if demand.base + demand.most * (workers * prefetch + _held(demand)) > limit:
                return replace(case, start=start, workers=workers, prefetch=prefetch)
    return case


def assemble(header: list[str], trace: Trace, case: Case) -> str:
    demand = Demand.of(trace)
    fields = _largest(demand.largest.tensors, demand.most) if demand.largest else []
    batch_size = _batch_size(demand, fields)
    batches = case.workers * case.prefetch + _held(demand) + _SPARE_BATCHES
    imports = [f"import {name}" for name in _MODULES]
    imports.append("from torch.utils.data import DataLoader, Dataset")
    blocks = [
        _dataset_class(trace, fields, batch_size, batches),
        _shrink_function(trace.plan.shm_limit or DOCKER_DEFAULT),
        layout.main_function(case.workers, case.start, _loop(case, batch_size, _held(demand))),
        layout.MAIN_GUARD,
    ]
    return layout.module(header, imports, blocks)


def _batch_size(demand: Demand, fields: list[TensorInfo]) -> int | None:
    """None unless torch stacked the batch. Each of the script's samples is then a whole batch."""
    if not demand.loader.batched or demand.loader.custom_collate:
        return None
    samples = demand.largest.samples if demand.largest else 1
    is_stacked = all(each.shape[:1] == (samples,) for each in fields)
    return samples if is_stacked else None


def _dataset_class(
    trace: Trace, fields: list[TensorInfo], batch_size: int | None, batches: int
) -> str:
    methods = []
    kept = next((full.tensors for full in trace.shm_full if full.tensors), trace.dataset_tensors)
    if kept:
        total = sum(each.storage_bytes for each in kept)
        tensors = ", ".join(map(_zeros, _largest(kept, total)))
        methods.append(layout.function("__init__(self)", [f"self.tensors = [{tensors}]"]))
    length = batches if batch_size is None else batches * batch_size
    methods.append(layout.function("__len__(self)", [f"return {length}"]))
    sample = ", ".join(_zeros(each, as_sample=batch_size is not None) for each in fields)
    methods.append(layout.function("__getitem__(self, index)", [f"return [{sample or 'index'}]"]))
    return "class Zeros(Dataset):\n" + textwrap.indent("\n\n".join(methods), "    ")


def _shrink_function(limit: int) -> str:
    size = f"{limit // MIB}m" if limit % MIB == 0 else f"{math.ceil(limit / KIB)}k"
    # The mount is rounded up to a whole page, and the script must not mount again inside it.
    return _SHRINK.format(limit=limit + 4 * KIB, size=size)


def _loop(case: Case, batch_size: int | None, held: int) -> list[str]:
    return [
        "shrink_shm()",
        f"options = dict(batch_size={batch_size}, num_workers=args.workers)",
        "if args.workers:",
        f"    options.update(prefetch_factor={case.prefetch}, timeout=20)",
        f"held = collections.deque(maxlen={held})  # what the loop holds at its worst",
        "for step, batch in enumerate(DataLoader(Zeros(), **options), 1):",
        "    held.append(batch)",
        "    if step == held.maxlen:",
        "        time.sleep(4)  # a slow step lets the workers fill their prefetch",
    ]
