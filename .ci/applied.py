"""Applies each setting that a finding offers to a corpus's faulty cases, and compares the data.

    python .ci/applied.py [--shared FOLDER] [GROUP or CASE ...]

With the setting, the faulty loader must pass, and give the rows that the mended one gives.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

import pytest_dataloader
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.loaders import sources

CORPORA = ("corpus", "corpus-next", "corpus-open")
#: The plugin's name for each argument of `DataLoader` that is a setting of its own.
SETTINGS = {
    "num_workers": "workers",
    "prefetch_factor": "prefetch",
    "persistent_workers": "persistent",
    "multiprocessing_context": "start",
}


def rows_in(batch: Any) -> list[Any]:
    """A summary of each row of each field, which neither padding nor the batch size changes."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, np.ndarray):
        batch = torch.from_numpy(batch)
    if isinstance(batch, torch.Tensor):
        return [round(float(row.double().sum()), 3) for row in torch.atleast_1d(batch.detach())]
    if isinstance(batch, list | tuple):
        return [row for part in batch for row in rows_in(part)]
    return [batch if isinstance(batch, str | bytes | int | float) else type(batch).__name__]


def share_by_name(worker_id: int) -> None:
    torch.multiprocessing.set_sharing_strategy("file_system")


def run(case: ModuleType, variant: str, start: str, setting: Mapping[str, Any], **more: Any) -> Any:
    def build() -> Any:
        loader = getattr(case, variant)(Path(folder))
        for inner in sources.inner_loaders(loader).values():
            if size := setting.get("batch_size"):
                torch_internals.set_options(inner, batch_size=size)
                inner.batch_sampler.batch_size = size
            if "sharing_strategy" in setting:
                inner.worker_init_fn = share_by_name
        return loader

    settings = {"epochs": 1, **case.EXPECT["settings"], "start": start, "spawn": "warm", **more}
    settings |= {SETTINGS[name]: value for name, value in setting.items() if name in SETTINGS}
    with tempfile.TemporaryDirectory() as folder:
        before_epoch = getattr(case, "before_epoch", None)
        return pytest_dataloader.run(build, before_epoch=before_epoch, step=rows_in, **settings)[-1]


def rows_of(result: Any) -> Counter[Any]:
    return Counter(row for batch in result.steps for row in batch)


def objection(case: ModuleType, start: str, setting: Mapping[str, Any]) -> str | None:
    applied = run(case, "broken", start, setting)
    if applied.findings:
        return applied.findings[0].first_line
    mended = rows_of(run(case, "fixed", start, {}))
    if rows_of(applied) == mended:
        return None
    # Rows that another seed changes are random, so only their number can be compared.
    steady = mended & rows_of(run(case, "fixed", start, {}, seed=1))
    if (
        steady != mended
        and steady <= rows_of(applied)
        and rows_of(applied).total() == mended.total()
    ):
        return None
    # A mended case may have other data than the faulty one, such as a shorter document.
    alone = run(case, "broken", "main", {})
    if not alone.findings and rows_of(alone) == rows_of(applied) and rows_of(alone) != mended:
        print("    the mended case has other data, so this was compared with no workers")
        return None
    return f"{rows_of(applied).total()} rows that differ from the mended case's {mended.total()}"


def faulty_cases(shared: Path, names: list[str]) -> Iterator[ModuleType]:
    for path in sorted(path for corpus in CORPORA for path in (shared / corpus).glob("*/*.py")):
        if names and not {path.stem, path.parent.name} & set(names):
            continue
        sys.path.insert(0, str(path.parent))
        try:
            case = importlib.import_module(path.stem)
        except ModuleNotFoundError as error:
            print(f"{path.stem}: not run, needs {error.name}")
            continue
        if case.EXPECT["finding"]:
            yield case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="groups or cases; all if none")
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    options = parser.parse_args()
    cases = offered = failed = 0
    for case in faulty_cases(options.shared, options.names):
        cases += 1
        for start in case.EXPECT["cells"]:
            findings = run(case, "broken", start, {}).findings
            for setting in [row.offered for each in findings for row in each.tried if row.offered]:
                why = objection(case, start, setting)
                print(f"{case.__name__}[{start}] with {setting}: {why or 'holds'}", flush=True)
                offered, failed = offered + 1, failed + bool(why)
    print(f"{offered - failed} of {offered} offered settings hold, in {cases} faulty cases")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
