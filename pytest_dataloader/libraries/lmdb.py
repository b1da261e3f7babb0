"""lmdb: a process may have an environment open only once, and a fork counts its parent's too.

So the general fixes, which open a handle again in each worker or for each dataset, would raise.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dataloader import Finding, Trace

#: The classes of its C extension name no module.
_HANDLES = {
    f"{module}.{name}"
    for module in ("builtins", "lmdb", "lmdb.cffi")
    for name in ("Environment", "Transaction", "Cursor")
}
_OPEN_TWICE = "is already open in this process"
_OPENED_ONCE = """\
An lmdb environment cannot be pickled, and lmdb refuses to open one that the process has open, or \
has inherited by a fork. Keep only its path, and no environment, transaction or cursor. Wherever \
you read, even in __init__, begin with `with environment(path).begin() as txn:`

    _environments = {}

    def environment(path):
        path = os.path.realpath(path)
        owner, opened = _environments.get(path, (None, None))
        if owner != os.getpid():
            if opened is not None:
                opened.close()
            opened = lmdb.open(path, readonly=True, lock=False)
            _environments[path] = os.getpid(), opened
        return opened

Keep your other arguments to lmdb.open. With lock=False, nothing may write to it meanwhile."""


def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    # The parts of a ConcatDataset each have a handle, under the same name.
    names = set(map(_name_in, _paths_of_handles(trace)))
    handles = [path for path in finding.culprits if _name_in(path) in names]
    if _is_about_opening(finding) or (handles and handles == finding.culprits):
        finding.fixes = [_OPENED_ONCE, *(fix for fix in finding.fixes if "(tried" in fix)]
    elif handles:
        others = "Leave lmdb's objects out of the next fix, which is for the others."
        finding.fixes.insert(0, f"{_OPENED_ONCE} {others}")


def _name_in(path: str) -> str:
    """The last attribute, without its subscripts."""
    return path.rpartition(".")[2].partition("[")[0]


def _paths_of_handles(trace: Trace) -> set[str]:
    paths = {path for kind, path in trace.loader.classes.items() if kind in _HANDLES}
    for failure in trace.failures:
        # A culprit's type leaves out `builtins`.
        paths.update(
            culprit.path
            for culprit in failure.culprits
            if _HANDLES & {culprit.type, f"builtins.{culprit.type}"}
        )
    return paths


def _is_about_opening(finding: Finding) -> bool:
    """A reader's slot in the lock table belongs to one process, so forks that share it fail."""
    chain = finding._error.chain() if finding._error else ()
    return any(_OPEN_TWICE in each.message or "MDB_BAD_RSLOT" in each.message for each in chain)
