"""What plain torch, trainparity and this plugin each say of the same faulty loaders.

    pip install trainparity==0.1.0
    python -m benchmarks.side_by_side CORPUS/loud/*.py CORPUS/silent/*.py

Each case runs in one cell that shows its fault. The CUDA cases are left out, since the other two
would need a GPU to meet those faults.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import trainparity.api
from torch.utils import _pytree as pytree

import pytest_dataloader

#: A tool that has said nothing after this many seconds hangs.
PATIENCE = 40
#: A user who does not know the cause would not give these.
HINTS = ("epochs", "world_size", "resume")
Tool = Callable[[ModuleType, Path], str]


def start_of(case: ModuleType) -> str:
    return "fork" if "fork" in case.EXPECT["cells"] else "spawn"


def plain_torch(case: ModuleType, folder: Path) -> str:
    loader = case.broken(folder)
    try:
        for epoch in range(case.EXPECT["settings"].get("epochs", 1)):
            if hasattr(case, "before_epoch"):
                case.before_epoch(loader, epoch)
            for _batch in loader:
                pass
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        return f"{type(error).__name__}: {last_line}"
    return "nothing"


def column(batch: Any, field: int) -> list[str]:
    values = pytree.tree_leaves(batch, is_leaf=_is_text_column)[field]
    return [repr(each) for each in (values.tolist() if hasattr(values, "tolist") else values)]


def _is_text_column(node: Any) -> bool:
    return isinstance(node, list | tuple) and all(isinstance(each, str) for each in node)


def find_ids(case: ModuleType) -> tuple[int, list[str]] | None:
    """A field that names each sample, with its values, from two runs of the mended loader."""
    runs = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            loader = case.fixed(Path(folder))
            vars(loader).update(num_workers=0, persistent_workers=False, timeout=0)
            runs.append(list(loader))
    for field in range(len(pytree.tree_leaves(runs[0][0], is_leaf=_is_text_column))):
        with contextlib.suppress(TypeError, IndexError):
            one, other = ([id_ for batch in run for id_ in column(batch, field)] for run in runs)
            if len(set(one)) == len(one) and set(one) == set(other):
                return field, one
    return None


def with_trainparity(case: ModuleType, folder: Path) -> str:
    """It needs an id for each sample, and the ids to expect. It abstains where there are none."""
    # Reading the mended loader here could leave threads or globals that hide the fault.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        field, expected = pool.apply(_ids_of, (case.__name__,)) or (0, None)
    result = trainparity.api.audit_rank_iterables(
        {0: case.broken(folder)},
        sample_id_extractor=lambda batch: column(batch, field) if expected else [],
        policy=trainparity.ExactlyOnce(expected),
    )
    return str(result.outcome.name)


def _ids_of(name: str) -> tuple[int, list[str]] | None:
    return find_ids(sys.modules[name])


def with_the_plugin(case: ModuleType, folder: Path) -> str:
    settings = {name: value for name, value in case.EXPECT["settings"].items() if name not in HINTS}
    results = pytest_dataloader.run(lambda: case.broken(folder), start=start_of(case), **settings)
    return next((each.code for result in results for each in result.findings), "nothing")


def _answer(tool: Tool, path: Path, folder: Path, answers: Connection) -> None:
    os.setsid()
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    case = importlib.import_module(path.stem)
    if tool is not with_the_plugin:
        multiprocessing.set_start_method(start_of(case), force=True)
        if files := case.EXPECT["settings"].get("open_files"):
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    answers.send(tool(case, folder))


def ask(tool: Tool, path: Path) -> str:
    context = multiprocessing.get_context("fork")
    answers, childs_end = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_answer, args=(tool, path, Path(folder), childs_end))
        child.start()
        childs_end.close()
        try:
            patience = None if tool is with_the_plugin else PATIENCE
            return str(answers.recv()) if answers.poll(patience) else "hangs"
        except EOFError:
            return "dies"
        finally:
            assert child.pid
            os.killpg(child.pid, signal.SIGKILL)
            child.join()


def tally(answers: Iterable[str]) -> str:
    return ", ".join(f"{answer} {count}" for answer, count in Counter(answers).most_common())


def main() -> None:
    by_fault = defaultdict(list)
    for path in (Path(each).resolve() for each in sys.argv[1:]):
        sys.path.insert(0, str(path.parent))
        fault = ask(lambda case, folder: case.EXPECT["finding"] or "", path)
        if fault and fault != "cuda-in-worker":
            answers = [ask(tool, path) for tool in (plain_torch, with_trainparity, with_the_plugin)]
            print(path.stem, *answers, sep=" | ", flush=True)
            by_fault[fault].append(answers)
    for fault, rows in by_fault.items():
        plain, theirs, ours = zip(*rows, strict=True)
        kinds = (answer.partition(":")[0] for answer in plain)
        print(f"| `{fault}` | {len(rows)} | {tally(kinds)} | {tally(theirs)} | {tally(ours)} |")


if __name__ == "__main__":
    main()
