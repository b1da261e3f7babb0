"""Digests of all that an object holds, which are equal for equal content in any process.

A scan's trainer takes them, of a sampler's keys and of a dataset's lists. A fingerprint looks at a
part of a sample, and is quick. A digest misses no row, whatever kind of table holds it.
"""

from __future__ import annotations

import array
import collections
import ctypes
import hashlib
import itertools
import mmap
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from pytest_dataloader.objects.graph import ATOMS, attributes, is_a, is_array, is_tensor

#: Of data that lies on disk and is larger than this, only this much is read, evenly spread.
_MOST_BYTES = 2**28
_BLOCK_BYTES, _BLOCK_ROWS = 2**16, 1024
#: No list of samples is nested deeper. This also bounds a chain of records that link to each other.
_DEEPEST = 24
_ATOMS = frozenset(ATOMS)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_SEQUENCES: tuple[Any, ...] = (list, tuple, collections.deque, *_VIEWS)
_BUFFERS = (bytes, bytearray, memoryview, array.array, mmap.mmap, ctypes.Array)
_TABLES = {
    "pandas": {"DataFrame", "Series", "Index", "ExtensionArray"},
    "pyarrow": {"Table", "RecordBatch", "Array", "ChunkedArray"},
    "polars": {"DataFrame", "Series"},
    "multiprocessing": {"ListProxy", "DictProxy", "ShareableList", "SynchronizedArray"},
}
#: The objects of these packages belong to one process, and say nothing of the data.
_MACHINERY = {"logging", "threading", "multiprocessing", "concurrent", "asyncio", "tempfile", "os"}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")

Piece = bytes | str


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _library_of_table(value: Any) -> str | None:
    for kind in type(value).__mro__:
        if kind.__name__ in _TABLES.get(_package(kind), ()):
            return _package(kind)
    return None


def is_table(value: Any) -> bool:
    """Whether it keeps its rows in a form of its own, and not as Python's objects."""
    if is_tensor(value) or is_array(value):
        return bool(value.ndim)
    return is_a(value, (*_BUFFERS, range)) or bool(_library_of_table(value))


def is_machinery(value: Any) -> bool:
    return _package(type(value)) in _MACHINERY


def _blocks(length: int, size: int, *, is_on_disk: bool) -> Iterator[slice]:
    """Slices of `length` rows that take `size` bytes."""
    rows = max(1, _BLOCK_BYTES * length // max(1, size))
    step = rows * (size // _MOST_BYTES + 1 if is_on_disk else 1)
    return (slice(start, start + rows) for start in range(0, length, step))


class Digester:
    """It remembers the objects that it has met, since many records may share a large one."""

    def __init__(self, tick: Callable[[], None]) -> None:
        """`tick` is called often, to show that the work goes on."""
        self._tick = tick
        #: By id. Each object is kept alive, so that no id is used twice.
        self._known: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any, depth: int = 0) -> str:
        if id(value) in self._known:
            return self._known[id(value)][1]
        if depth > _DEEPEST:
            return "deep"
        self._known[id(value)] = value, "itself"
        digest = self._joined(self._pieces(value, depth + 1))
        self._known[id(value)] = value, digest
        is_small = type(value) in (list, tuple, dict) and len(value) < _BLOCK_ROWS
        # A sampler may also fill one key anew for each request.
        if not depth or (is_small and self._is_flat(value)):
            del self._known[id(value)]
        return digest

    def of_file(self, path: str) -> str:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size

            def read(block: slice) -> bytes:
                file.seek(block.start)
                return file.read(block.stop - block.start)

            blocks = map(read, _blocks(size, size, is_on_disk=True))
            return self._joined(itertools.chain([str(size)], blocks))

    def _joined(self, pieces: Iterable[Piece]) -> str:
        total = hashlib.sha256()
        for piece in pieces:
            total.update(piece if isinstance(piece, bytes) else ascii(piece).encode())
        self._tick()
        return total.hexdigest()[:16]

    @staticmethod
    def _is_flat(value: Any) -> bool:
        return _ATOMS.issuperset(map(type, value.values() if type(value) is dict else value))

    def _name(self, item: Any, depth: int) -> Any:
        """Most rows are atoms or tuples of atoms, and those stand for themselves."""
        if type(item) in _ATOMS or (type(item) is tuple and self._is_flat(item)):
            return item
        return os.fspath(item) if is_a(item, pathlib.PurePath) else [self.of(item, depth)]

    def _rows(self, rows: Iterable[Any], depth: int) -> Iterator[Piece]:
        remaining = iter(rows)
        while block := list(itertools.islice(remaining, _BLOCK_ROWS)):
            if not self._is_flat(block):
                block = [self._name(item, depth) for item in block]
            self._tick()
            yield ascii(block).encode()

    def _pieces(self, value: Any, depth: int) -> Iterator[Piece]:
        if is_tensor(value):
            yield from self._of_tensor(value, depth)
        elif is_array(value):
            yield from self._of_array(value, depth)
        elif is_a(value, _BUFFERS):
            data = memoryview(value).cast("B")
            for block in _blocks(len(data), len(data), is_on_disk=is_a(value, mmap.mmap)):
                self._tick()
                yield data[block].tobytes()
        elif library := _library_of_table(value):
            yield from self._of_table(value, library, depth)
        elif is_a(value, dict):
            yield from self._rows(dict.items(value), depth)
        elif is_a(value, _SEQUENCES):
            base = next(kind for kind in _SEQUENCES if is_a(value, kind))
            yield from self._rows(base.__iter__(value), depth)
        elif is_a(value, (set, frozenset)):
            # A set's order differs from process to process.
            yield from sorted(ascii(self._name(item, depth)) for item in value)
        elif is_machinery(value):
            yield type(value).__name__
        elif is_a(value, (*ATOMS, type, pathlib.PurePath, type(os))) or not attributes(value):
            yield _ADDRESS.sub("", repr(value))
        else:
            yield type(value).__name__
            yield from self._rows(sorted(attributes(value).items()), depth)

    def _of_tensor(self, tensor: Any, depth: int) -> Iterator[Piece]:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        if tensor.is_nested:
            yield from self._rows(tensor.unbind(), depth)
        elif tensor.layout != torch.strided:
            sparse = tensor.to_sparse().coalesce()
            yield from self._rows([sparse.indices(), sparse.values()], depth)
        elif not tensor.dim():
            yield ascii(tensor.item())
        else:
            yield f"{tensor.dtype} {tuple(tensor.shape)}"
            size = tensor.numel() * tensor.element_size()
            for block in _blocks(len(tensor), size, is_on_disk=False):
                rows = tensor[block].cpu().contiguous()
                self._tick()
                yield ctypes.string_at(rows.data_ptr(), rows.numel() * rows.element_size())

    def _of_array(self, rows: Any, depth: int) -> Iterator[Piece]:
        yield f"{rows.dtype} {rows.shape}"
        # The bytes of objects are addresses, and those between a record's fields are undefined.
        if rows.dtype.hasobject or rows.dtype.names or not rows.ndim:
            yield from self._rows(rows.reshape(-1).tolist(), depth)
            return
        owner = rows
        while is_array(owner):
            owner = owner.base
        for block in _blocks(len(rows), rows.nbytes, is_on_disk=is_a(owner, mmap.mmap)):
            self._tick()
            yield rows[block].tobytes()

    def _of_table(self, table: Any, library: str, depth: int) -> Iterator[Piece]:
        if library == "multiprocessing":
            yield from self._rows(table.items() if hasattr(table, "items") else table, depth)
        elif library == "polars":
            yield from self._rows(table.iter_rows() if hasattr(table, "rows") else table, depth)
        elif library == "pandas":
            if hasattr(type(table), "iloc"):
                yield from self._of_array(table.index.to_numpy(), depth)
            for name, column in table.items() if table.ndim > 1 else [("", table)]:
                yield str(name)
                yield from self._of_array(column.to_numpy(), depth)
        else:
            # Arrow's buffers depend on how the rows were chunked, so the values are read.
            for column in getattr(table, "columns", [table]):
                for block in _blocks(len(column), column.nbytes, is_on_disk=True):
                    self._tick()
                    yield "".join(f"{row!a}," for row in column[block].to_pylist()).encode()
