"""Logs the files that a reproducer opens and the folders that it lists.

The controller puts a copy on the script's path, so Python imports it as each of the script's
processes starts. It must import nothing of the plugin, which the script's reader does not have.

The log lies beside the copy. Each entry is what was done, the working folder and the path as it was
given, each ended by a null byte.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig

_HERE = os.path.dirname(os.path.abspath(__file__))
#: Importing torch opens thousands of files in these folders.
_UNLOGGED = (_HERE + os.sep, sysconfig.get_path("stdlib") + os.sep, "/proc/")
_REPLACES = os.O_TRUNC | os.O_EXCL | os.O_WRONLY


def _hear(event: str, args: tuple[object, ...]) -> None:
    if event == "open":
        flags = args[2]
        is_written = isinstance(flags, int) and flags & _REPLACES
        if is_written:
            _log("wrote", args[0])
        else:
            _log("imported" if _is_importing() else "read", args[0])
    # An import lists each folder on the path.
    elif event in ("os.listdir", "os.scandir") and not _is_importing():
        _log("listed", args[0] or os.curdir)


def _is_importing() -> bool:
    """Whether the code that caused the event is Python's own import machinery."""
    caller = sys._getframe(1).f_back
    return bool(caller and caller.f_code.co_filename.startswith("<frozen importlib"))


def _log(deed: str, file: object) -> None:
    if not isinstance(file, str | bytes | os.PathLike):
        # It is a descriptor.
        return
    path = os.fsdecode(file)
    if path.startswith(_UNLOGGED) or f"{os.sep}site-packages{os.sep}" in path or "\0" in path:
        return
    # The log is not kept open, since the fault may be that descriptors run out.
    with contextlib.suppress(OSError), open(os.path.join(_HERE, "log"), "ab") as log:
        log.write(os.fsencode(f"{deed}\0{os.getcwd()}\0{path}\0"))


def _run_the_shadowed_module() -> None:
    """Some installations find their libraries through a module of this name."""
    others = [folder for folder in sys.path if folder != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_the_shadowed_module()
    sys.addaudithook(_hear)
