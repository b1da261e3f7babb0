"""Tells the user's data from the machine's own files, and finds the paths that a script names."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import glob
import os
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from pytest_dataloader.system.shm import SHM

_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/nix", "/proc", "/sbin", "/sys", "/usr")
#: The parts of a Python installation. Its prefix may be the project's folder too.
_INSTALLED = ("bin", "etc", "include", "lib", "lib64", "pyvenv.cfg", "share", "ssl")
_INSTALLED_ON_WINDOWS = ("DLLs", "Lib", "Library", "Scripts")
#: Libraries search these for plugins, so an installed project's are read by every program.
_METADATA = (".egg-info", ".dist-info")
_LONGEST_PATH = 4096
#: The search for folders to watch stops after this many folders, or this many entries.
_MOST_FOLDERS = 4000
_MOST_ENTRIES = 300_000


@dataclass(frozen=True)
class DataPath:
    """A file or folder of the user's that a script names."""

    path: str
    #: How a string of the script begins, or else the environment variable that holds the path.
    written: str | None = None
    variable: str | None = None

    @property
    def is_relative(self) -> bool:
        if self.written is None:
            return False
        return not (os.path.isabs(self.written) or self.written.startswith("~"))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


@functools.cache
def ambient() -> tuple[str, ...]:
    """What a script's reader has too: the system, Python, its libraries, and their settings."""
    prefixes = (sys.prefix, sys.base_prefix)
    parts = (*_INSTALLED, *_INSTALLED_ON_WINDOWS) if sys.platform == "win32" else _INSTALLED
    paths = [*_SYSTEM, *(os.path.join(prefix, part) for prefix in prefixes for part in parts)]
    paths.append(os.environ.get("SYSTEMROOT", ""))
    paths += [*site.getsitepackages(), site.getusersitepackages(), *library_path()]
    paths += [sys.executable, os.path.dirname(torch.__file__), sys.pycache_prefix or ""]
    paths += glob.glob(os.path.join(glob.escape(os.path.expanduser("~")), ".*"))
    return tuple(os.path.abspath(path) for path in paths if path)


def library_path() -> list[str]:
    """The entries of PYTHONPATH that supply libraries. The others may supply the project."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(each) for each in inherited if os.path.isdir(f"{each}/torch")]


def is_users(path: str, places: Iterable[DataPath] = ()) -> bool:
    """The nearest folder decides, since a project may lie in /usr and hold its own Python."""
    if os.path.dirname(path).endswith(_METADATA):
        return False
    own = [os.getcwd(), SHM, *(place.path for place in places)]
    return _depth_in(path, own) >= _depth_in(path, ambient())


def _depth_in(path: str, folders: Iterable[str]) -> int:
    return max((len(folder) for folder in folders if is_within(path, folder)), default=0)


def named_in(source: str) -> list[DataPath]:
    places = []
    for text in dict.fromkeys(_beginnings(ast.parse(source))):
        if written := _existing_part(text):
            places.append(DataPath(os.path.abspath(os.path.expanduser(written)), written))
        elif text.isidentifier() and os.path.exists(value := os.environ.get(text, "")):
            places.append(DataPath(os.path.abspath(value), variable=text))
    return [place for place in dict.fromkeys(places) if _may_hold_data(place.path)]


def _beginnings(tree: ast.AST) -> Iterator[str]:
    """The strings that could begin a path. In `root + "/data"`, the second part does not."""
    later: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            later.update(node.values[1:])
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            later.add(node.right)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in later:
            yield node.value


def _existing_part(text: str) -> str | None:
    """A pattern, or the name of a missing file, still names the folder that it begins with."""
    if len(text) > _LONGEST_PATH or "\0" in text:
        return None
    while os.path.splitdrive(text)[1].strip(f"./~{os.sep}"):
        if os.path.exists(os.path.expanduser(text)):
            return text.rstrip(os.sep)
        text = os.path.dirname(text)
    return None


def _may_hold_data(path: str) -> bool:
    home = os.path.expanduser("~")
    if path in (os.sep, "/tmp", SHM, tempfile.gettempdir(), home, os.path.dirname(home)):
        return False
    # Libraries keep their downloads there, and a script that names one reads it as data.
    return is_users(path) or is_within(path, os.path.join(home, ".cache"))


def folders_around(places: Sequence[DataPath]) -> Iterator[str]:
    """Where a script that names these places may read, nearest first."""
    yield from (os.path.dirname(place.path) for place in places if os.path.isfile(place.path))
    yield from _folders_below(_trees(places))


def is_near(folder: str, places: Sequence[DataPath]) -> bool:
    if any(folder == os.path.dirname(place.path) for place in places):
        return True
    return any(is_within(as_named(folder, places), tree) for tree in _trees(places))


def _trees(places: Iterable[DataPath]) -> list[str]:
    trees = []
    for place in places:
        if os.path.isdir(place.path):
            trees.append(place.path)
        elif place.path.endswith(".py"):
            # The code finds its data from `__file__`.
            trees += [os.path.dirname(place.path), os.getcwd()]
    return trees


def _folders_below(trees: list[str]) -> list[str]:
    folders = list(dict.fromkeys(trees))
    waiting, entries = collections.deque(folders), 0
    while waiting and len(folders) < _MOST_FOLDERS and entries < _MOST_ENTRIES:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            for entry in listing:
                entries += 1
                if entry.is_dir() and entry.name[0] != "." and entry.path not in ambient():
                    folders.append(entry.path)
                    waiting.append(entry.path)
    return folders[:_MOST_FOLDERS]


def as_named(path: str, places: Iterable[DataPath]) -> str:
    """Undoes the resolving of a link to the data, so that each file has one name."""
    for place in places:
        target = os.path.realpath(place.path)
        if is_within(path, target):
            return place.path + path.removeprefix(target)
    return path
