"""Makes a new interpreter a part of the run that an environment variable names.

This file's folder is put on PYTHONPATH, so Python imports it as each of a script's processes
starts. It first runs the module of the same name that it hides. Without the variable it does no
more, and imports nothing. With it, it waits until the process has imported torch, since only such a
process can have a loader, and then calls `child.trainer.descendant`.
"""

# Even `from __future__ import annotations` would import a module, so annotations are quoted.
import os
import sys

#: `protocol/descendants.py` tells what these hold. It cannot be imported from here.
_RUN, _LINEAGE = "PYTEST_DATALOADER_RUN", "PYTEST_DATALOADER_LINEAGE"
_OWN_HASH_SEED = "PYTEST_DATALOADER_OWN_HASH_SEED"
_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
#: The modules that have a global generator, with the function that reads its state.
_GENERATORS = {"random": "getstate", "numpy.random": "get_state"}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _TorchImportHook:
    """An import finder that finds nothing itself, and acts when certain modules have been run."""

    def __init__(self, folder: str) -> None:
        import marshal

        with open(os.path.join(folder, "hook"), "rb") as file:
            self._prefix, self._paths, seed = marshal.load(file)
        self._folder, self._pid = folder, os.getpid()
        self._seed = None if seed is None else _own_seed(seed)
        #: The state of each generator before the user's code could seed it.
        self._unseeded: dict[str, object] = {}

    def begin(self) -> None:
        if self._prefix == sys.prefix:
            if self._seed is not None:
                _fix_hashes(self._seed)
            sys.path += [path for path in self._paths if path not in sys.path]
        sys.meta_path.insert(0, self)
        for name in (*_GENERATORS, "torch"):
            if name in sys.modules:
                self._imported(name)

    def find_spec(self, name: str, *args: "Any") -> "Any":
        if name != "torch" and name not in _GENERATORS:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
        # A class is the loader of all built-in or frozen modules, and none of these is one.
        if spec and spec.loader and not isinstance(spec.loader, type):
            loader: Any = spec.loader
            real = loader.exec_module

            def exec_module(module: "Any") -> None:
                loader.exec_module = real
                real(module)
                self._imported(module.__name__)

            loader.exec_module = exec_module
        return spec

    def _imported(self, name: str) -> None:
        if name in _GENERATORS:
            self._unseeded[name] = getattr(sys.modules[name], _GENERATORS[name])()
        elif name == "torch" and self in sys.meta_path:
            sys.meta_path.remove(self)
            try:
                self._join()
            except Exception as error:
                # The process is the user's, and goes on whatever is wrong here.
                self._excuse(f"{type(error).__name__}: {error}")

    def _join(self) -> None:
        import importlib.util

        if self._prefix != sys.prefix:
            return self._excuse(f"its Python is another installation, {sys.prefix}")
        found = importlib.util.find_spec("pytest_dataloader")
        if not found or os.path.dirname(found.origin or "") != _PACKAGE:
            sys.path.insert(0, os.path.dirname(_PACKAGE))
        from pytest_dataloader.child.trainer import descendant

        # Each fork of a fork server would get the server's seed.
        seed = self._seed if os.getpid() == self._pid else None
        return descendant.begin(self._folder, seed, self._unseeded)

    def _excuse(self, why: str) -> None:
        import contextlib

        path = os.path.join(self._folder, "unfollowed")
        with contextlib.suppress(OSError), open(path, "w", errors="replace") as file:
            file.write(why)


def _own_seed(seed: int) -> int:
    """Processes that nothing seeds draw different numbers, so each rank has a seed of its own."""
    import zlib

    place = [os.environ.get(name) for name in (_LINEAGE, "RANK", "LOCAL_RANK")]
    return zlib.crc32(ascii([seed, place]).encode())


def _fix_hashes(seed: int) -> None:
    """Starts a rank again with a hash seed, so that its sets have one order in all its runs."""
    is_rank = os.environ.get(_LINEAGE) or "LOCAL_RANK" in os.environ
    if os.environ.pop(_OWN_HASH_SEED, None):
        del os.environ["PYTHONHASHSEED"]
    # On Windows the new program would be another process, which the launcher does not know.
    elif is_rank and "PYTHONHASHSEED" not in os.environ and sys.platform != "win32":
        variables = {**os.environ, "PYTHONHASHSEED": str(seed), _OWN_HASH_SEED: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def _run_the_hidden_module() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


def _begin(folder: "str | None") -> None:
    try:
        # A process may outlive its run.
        hook = _TorchImportHook(folder) if folder and os.path.isdir(folder) else None
        if hook:
            hook.begin()
    except (OSError, EOFError):
        pass


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_module()
    finally:
        _begin(os.environ.get(_RUN))
