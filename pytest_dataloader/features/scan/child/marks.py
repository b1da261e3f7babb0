"""Finds what tells a dataset from another of the same class and length, for a scan's journal.

The trainer takes these marks. They must be the same each time that one dataset is built, on any
machine. So a value counts only if the code that reads a sample refers to it, or if it has an item
for each sample. A time of building, a logger or a list of timings does neither.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import gc
import inspect
import os
import pathlib
import re
import socket
import tempfile
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from pytest_dataloader.features.scan.child import digests
from pytest_dataloader.model.origins import from_here, origin_of
from pytest_dataloader.model.redaction import is_secret, redact
from pytest_dataloader.objects.graph import (
    ATOMS,
    Edge,
    attributes,
    edges,
    is_a,
    is_array,
    is_tensor,
    walk,
)
from pytest_dataloader.objects.structure import MOST_FIELDS, leaves

#: Reading a sample begins in one of these methods.
_ENTRIES = {"__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__getattr__"}
_CONTAINERS: tuple[type, ...] = (
    list,
    tuple,
    dict,
    set,
    frozenset,
    collections.deque,
    type({}.values()),
)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, functools.partial)
#: A container of up to this many items may hold settings or other datasets, and not samples.
_FEW = 64
#: An object that no reading code refers to may lead to a whole framework.
_MOST_UNUSED_STEPS = 4
#: Larger numbers are times, addresses and random seeds.
_LARGEST_NUMBER = 2**30
#: A longer string is a list of samples in one piece, and no setting.
_LONGEST_SETTING = 4096
#: A setting with such a name depends on the machine, and not on the data.
_LOCAL_NAME = re.compile(
    r"(?<![a-z])(cached?|workers?|threads?|cpus?|device|pid|host(name)?|port|log)(?![a-z])", re.I
)
#: A library names such a file after the times of its sources, among other things.
_CACHED_FILE = re.compile(r"cache.*[0-9a-f]{16}|[0-9a-f]{16}.*\.arrow$")
_UNIQUE_OR_TIME = r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}|\d\d:\d\d:\d\d|\d{8}[-_T]\d{6}"


class Marks:
    def __init__(self, dataset: Any, built_since: float, digester: digests.Digester) -> None:
        """A path that was made after `built_since` is left out, since it may be a temporary one."""
        #: A digest for each expression, such as `dataset.frame`.
        self.digests: dict[str, str] = {}
        #: The files that the dataset names. One may hold the list of samples, as a database does.
        self.files: set[str] = set()
        self._since, self._digester = built_since, digester
        own = f"{os.getpid()}|{re.escape(socket.gethostname())}"
        self._of_this_run = re.compile(rf"(?<![^\W_])({own})(?![^\W_])|{_UNIQUE_OR_TIME}")
        self._lengths: set[int] = set()
        #: The names that reading code refers to.
        self._names = {*_ENTRIES, "__call__"}
        self._seen: dict[int, Any] = {}
        #: Each value comes with the number of steps since reading code last referred to one.
        self._queue = collections.deque([("dataset", dataset, 0)])
        while self._queue:
            # Some objects refuse to be looked at, such as a closed file or a tensor with no data.
            with contextlib.suppress(Exception):
                self._visit(*self._queue.popleft())

    def _visit(self, path: str, value: Any, unused: int) -> None:
        if is_a(value, str) and len(value) > _LONGEST_SETTING:
            self._mark_rows(path, value, unused)
            return
        if is_a(value, (str, int, pathlib.PurePath)) or (is_array(value) and not value.ndim):
            if not unused:
                self._mark_setting(path, value.item() if is_array(value) else value)
            return
        if value is None:
            # On another machine a shuffle or a filter may stand in its place.
            if not (unused or _LOCAL_NAME.search(path.rpartition(".")[2])):
                self._mark(path, None)
            return
        if self._seen.get(id(value), (None, _MOST_UNUSED_STEPS))[1] <= unused:
            return
        self._seen[id(value)] = value, unused
        if digests.is_table(value):
            self._mark_rows(path, value, unused)
        elif is_a(value, _CONTAINERS):
            self._visit_container(path, value, unused)
        elif not (is_a(value, ATOMS) or is_tensor(value) or digests.is_machinery(value)):
            self._visit_object(path, value, unused)

    def _mark(self, path: str, value: Any) -> None:
        # Two closures may have one name, and so may two keys whose secrets are taken out.
        name = redact(path)
        self.digests[name] = self._digester.of([self.digests.get(name), value])

    def _mark_setting(self, path: str, value: Any) -> None:
        """A root folder, the name of a split or an offset chooses the samples as a list does."""
        name, text = path.rpartition(".")[2], str(value)
        if is_a(value, (bool, float)) or _LOCAL_NAME.search(name):
            return
        if is_a(value, int):
            if abs(value) < _LARGEST_NUMBER and value != os.getpid():
                self._mark(path, int(value))
        elif os.path.exists(text):
            if os.stat(text).st_mtime < self._since and not _CACHED_FILE.search(text):
                self.files.add(text)
                # The project may lie in another folder on another machine.
                relative = from_here(text)
                self._mark(path, os.path.normpath(text) if relative[:2] == os.pardir else relative)
        elif not (self._of_this_run.search(text) or text.startswith(tempfile.gettempdir())):
            # A short password could be guessed from its digest.
            if not is_secret(name, text):
                self._mark(path, redact(text))

    def _mark_rows(self, path: str, rows: Any, unused: int) -> None:
        # A few computed numbers, such as a mean, differ in their last bits between machines.
        is_computed = "float" in str(getattr(rows, "dtype", ""))
        if is_computed and len(rows) < min(self._lengths, default=0):
            return
        if len(rows) and (not unused or len(rows) in self._lengths):
            self._mark(path, rows)

    def _visit_container(self, path: str, value: Any, unused: int) -> None:
        items = value.values() if is_a(value, dict) else value
        first = next(iter(items), None)
        holds_code = is_a(first, Dataset) or (callable(first) and len(value) <= _FEW)
        is_one_a_sample = path == "dataset" or len(value) in self._lengths
        is_memo = is_a(value, (dict, set)) and "cache" in path.rpartition(".")[2].lower()
        if is_memo and not is_one_a_sample:
            return
        is_ordered = is_a(value, (list, tuple, dict, collections.deque))
        if not holds_code and (len(value) > _FEW or is_one_a_sample or not is_ordered):
            self._mark_rows(path, value, unused)
            # Settings may be as many as the samples by chance, and may name a file.
            if len(value) > _FEW or not is_a(value, dict):
                return
        elif is_a(value, dict):
            self._mark_rows(f"{path}.keys()", list(value), unused)
        elif all(is_a(item, (*ATOMS, pathlib.PurePath)) for item in items):
            self._mark_rows(path, value, unused)
            return
        self._queue.extend((path + step, item, unused) for step, item in edges(value, None))

    def _visit_object(self, path: str, value: Any, unused: int) -> None:
        is_dataset = path == "dataset" or is_a(value, Dataset)
        if is_dataset and not is_a(value, IterableDataset):
            # This comes first, since `__len__` may be what loads the list.
            with contextlib.suppress(Exception):
                self._lengths.add(len(value))
        if is_a(value, types.FunctionType):
            if not unused and _is_users(value):
                self._read_code([value], {})
            return
        if is_a(value, types.ModuleType) and not _is_users(value):
            return
        if place := _place_of(value):
            self._queue.extend((f"{path} ({name})", part, unused) for name, part in place.items())
            return
        if not unused and hasattr(type(value), "__len__") and not callable(value):
            self._mark(path, "a collection")
        owner = value if is_a(value, type) else type(value)
        is_collection = any(hasattr(owner, name) for name in ("__getitem__", "__iter__"))
        is_open = is_collection or is_a(value, _NAMESPACES) or _is_users(value)
        members = {name: item for kind in owner.__mro__[::-1] for name, item in vars(kind).items()}
        own = dict(vars(value)) if is_a(value, types.ModuleType) else attributes(value)
        if is_open and not unused:
            self._read_code([], members)
            for name in self._names & members.keys() - own.keys():
                if not (name.startswith("__") or hasattr(members[name], "__get__")):
                    own[name] = members[name]
        for name, item in sorted(own.items()):
            is_used = is_open and name in self._names
            if is_used or not is_a(value, (type, types.ModuleType)):
                self._queue.append((f"{path}.{name}", item, unused + (not is_used)))
        self._queue.extend(
            (path + step, item, unused + extra) for (step, item), extra in _hidden_parts(value)
        )

    def _read_code(self, functions: list[Any], members: dict[str, Any]) -> None:
        """Learns the names in these functions, in the methods named so far, and in their calls."""
        while functions := functions or self._new_methods(members):
            function = functions.pop()
            self._seen[id(function)] = function, 0
            names, texts = _words_of(function.__code__)
            self._names |= names | texts
            if not _is_users(function):
                continue
            self.files.update(filter(os.path.isfile, texts))
            for path, value in _variables_of(function, names):
                if not (is_a(value, types.FunctionType) and _is_users(value)):
                    self._queue.append((path, value, 0))
                elif id(value) not in self._seen:
                    functions.append(value)

    def _new_methods(self, members: dict[str, Any]) -> list[Any]:
        named = (members[name] for name in sorted(self._names & members.keys()))
        functions = filter(inspect.isfunction, map(_function_of, named))
        return [function for function in functions if id(function) not in self._seen]


def _is_users(value: Any) -> bool:
    """A script's classes have no module that names a file when it is typed at a prompt."""
    is_named = is_a(value, (type, types.FunctionType, types.ModuleType))
    module = inspect.getmodule(value if is_named else type(value))
    file = getattr(module, "__file__", None)
    return origin_of(file) == "user" if file else module is None or module.__name__ == "__main__"


def _place_of(handle: Any) -> dict[str, Any]:
    """Where an open file or database lies."""
    kind = f"{type(handle).__module__.partition('.')[0]}.{type(handle).__name__}"
    if kind in ("h5py.File", "h5py.Group", "h5py.Dataset"):
        return {"file": handle.file.filename, "name": handle.name}
    if kind == "sqlite3.Connection":
        return {"file": handle.execute("pragma database_list").fetchone()[2]}
    if kind in ("builtins.Environment", "lmdb.Environment"):
        return {"folder": handle.path()}
    return {"file": str(handle.name)} if kind.startswith("_io.") else {}


def _function_of(member: Any) -> Any:
    if is_a(member, property):
        return member.fget
    if is_a(member, functools.cached_property):
        return member.func
    return inspect.unwrap(member) if "__wrapped__" in dir(member) else member


def _words_of(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The names and the strings in the code, and in the functions inside it."""
    names, texts = set(code.co_names), {each for each in code.co_consts if type(each) is str}
    for inner in filter(inspect.iscode, code.co_consts):
        more_names, more_texts = _words_of(inner)
        names, texts = names | more_names, texts | more_texts
    return names, texts


def _variables_of(function: Any, names: set[str]) -> Iterator[Edge]:
    for name in sorted(names & function.__globals__.keys()):
        if not name.startswith("__"):
            yield f"{function.__module__}.{name}", function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # The cell is empty if its variable has not been assigned.
        with contextlib.suppress(ValueError):
            yield f"{function.__qualname__}.{name}", cell.cell_contents
    defaults = {**dict(enumerate(function.__defaults__ or ())), **(function.__kwdefaults__ or {})}
    for name, value in defaults.items():
        yield f"{function.__qualname__}.{name}", value


def _hidden_parts(value: Any) -> Iterator[tuple[Edge, int]]:
    """What it holds besides its attributes, each with 0 if it is surely used and else 1."""
    if is_a(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        yield (".__self__", value.__self__), 0
        yield (".__func__", getattr(value, "__func__", False)), 0
    elif is_a(value, functools.partial):
        yield from ((edge, 0) for edge in edges(value))
    elif hasattr(type(value), "cache_info") or type(value).__module__ in ("builtins", "itertools"):
        # A cached function keeps its results, and an iterator or a view keeps its list.
        yield (".__wrapped__", attributes(value).get("__wrapped__", False)), 0
        is_data = (each for each in gc.get_referents(value) if not callable(each))
        if not is_a(value, (type, types.ModuleType)):
            yield from (((" (its contents)", each), 1) for each in is_data)


def of_undated_journal(dataset: Any, keys: Any, names: Iterable[str]) -> dict[str, str]:
    """The marks of these names, as the release whose journals have no date computed them."""
    values = {"dataset": dataset, "the sampler's list of keys": keys}
    for path, part in walk({"dataset": dataset}):
        values.update((f"{path}.{name}", item) for name, item in attributes(part).items())
    marks = dict.fromkeys(names, "")
    for name in marks:
        items = values.get(name)
        if is_a(items, (str, pathlib.PurePath)):
            items = [os.path.normpath(str(items))]
        with contextlib.suppress(TypeError, LookupError):
            marks[name] = _checksum(items)
    return marks


def _checksum(items: Any) -> str:
    has_names = is_a(items[0], (str, pathlib.PurePath))
    total = len(items)
    for position in range(0, len(items), 1 if has_names else max(1, len(items) // 256)):
        item = items[position]
        if not is_a(item, (str, pathlib.PurePath)):
            item = [_undated_digest(leaf) for _, leaf in leaves(item, "sample", MOST_FIELDS)]
        total = zlib.crc32(ascii(str(item)).encode(), total)
    return f"{total:08x}"


def _undated_digest(value: Any) -> int:
    """Stored journals hold these, so they must never change with the fingerprints of cells."""

    def spread(values: Any) -> Any:
        return values[:: 1 if len(values) <= 4096 else len(values) // 4096 | 1]

    def of_numbers(shape: Any, dtype: object, values: list[Any]) -> int:
        can_hash = all(is_a(each, (int, float)) and 0 <= each < 1e300 for each in values)
        return _crc_both_ways(tuple(shape), dtype, hash(tuple(values)) if can_hash else values)

    if is_tensor(value) or (is_array(value) and not is_a(value, (str, bytes))):
        return of_numbers(value.shape, value.dtype, spread(value.reshape(-1)).tolist())
    if is_a(value, (int, float, complex)):
        return of_numbers((), "", [value])
    if is_a(value, (list, tuple)):
        items = [each if is_a(each, ATOMS) else _undated_digest(each) for each in value[:4096]]
        return of_numbers([len(value)], "", items)
    if is_a(value, (bytes, bytearray)):
        return _crc_both_ways(bytes(spread(value)))
    if is_a(value, (set, frozenset)):
        return _crc_both_ways(sorted(map(_undated_digest, value)))
    printable = ("pathlib", "datetime", "decimal", "fractions", "uuid")
    is_text = is_a(value, ATOMS) or type(value).__module__.partition(".")[0] in printable
    return _crc_both_ways(value) if is_text else 0


def _crc_both_ways(*parts: object) -> int:
    data = b"|".join(
        part if isinstance(part, bytes) else str(part).encode(errors="backslashreplace")
        for part in parts
    )
    return zlib.crc32(data) << 32 | zlib.crc32(data[::-1])
