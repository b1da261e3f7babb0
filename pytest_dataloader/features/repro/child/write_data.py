"""Writes numbers, text, paths, containers, tensors and arrays as source. Runs in the trainer.

A script gets posted in public, so the bulk of the user's data must stay out of it. A style with
`records` puts that in files.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import io
import math
import mmap
import os
import re
import tempfile
from pathlib import Path, PurePath
from typing import Any

import torch

from pytest_dataloader.features.repro.child.syntax import Unwritable
from pytest_dataloader.features.repro.child.writer import ValueWriter
from pytest_dataloader.features.repro.messages import DATA_LIMIT
from pytest_dataloader.model.redaction import redact, redact_data
from pytest_dataloader.model.units import show_size
from pytest_dataloader.objects.graph import is_a, is_array, is_tensor

#: A longer container or text is the user's data, and is no part of the source.
_MOST_ITEMS = 48
_MOST_CHARACTERS = 400
#: A larger tensor or array is written as zeros of its shape and type.
_MOST_ELEMENTS = 32
#: A shorter `[0, 1, 2]` reads better than `list(range(3))`.
_SHORTEST_RANGE = 9
#: A shorter text may equal an environment variable by chance.
_SHORTEST_FROM_ENVIRONMENT = 8
#: These variables describe the shell, and their values turn up in paths by chance.
_SHELL_VARIABLES = ("HOME", "PWD", "OLDPWD", "PYTHONPATH", "TMPDIR", "_")
_WRITTEN_BY_REPR = (type(None), bool, int, float, complex, bytes, range, slice)
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
#: Reading back a longer container would take minutes.
_MOST_FILED_ITEMS = 100_000
_LONGEST_NAME = 40


def write_atom(writer: ValueWriter, value: Any, hint: str) -> str | None:
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if kind in (str, bytes) and len(value) > _MOST_CHARACTERS:
        if writer.style.records:
            return _text_to_file(writer, value, hint)
        raise Unwritable(f"{hint}, a text of more than {_MOST_CHARACTERS} characters,")
    if kind is str:
        return _text(writer, value)
    if is_a(value, PurePath):
        return _path(writer, value)
    if kind in _WRITTEN_BY_REPR:
        return repr(value)
    return None


def _text(writer: ValueWriter, text: str) -> str:
    looks_like_path = os.sep in text and "\0" not in text and text.strip(os.sep)
    if looks_like_path and os.path.exists(text):
        writer.paths.append(text)
    elif variable := _variable_holding(text):
        # The value may be a credential, so the script looks it up again.
        return f"{writer.imported('os')}.environ[{variable!r}]"
    return repr(text)


def _variable_holding(text: str) -> str | None:
    if len(text) < _SHORTEST_FROM_ENVIRONMENT:
        return None
    for name, held in os.environ.items():
        if held == text and name not in _SHELL_VARIABLES:
            return name
    return None


def _path(writer: ValueWriter, path: PurePath) -> str:
    maker = writer.imported("pathlib", "Path")
    is_temporary = str(path).startswith(tempfile.gettempdir())
    if writer.style.new_folders and is_temporary and os.path.isdir(path):
        # The test's folder will be gone when someone runs the script.
        writer.has_new_folder = True
        return f"{maker}({writer.imported('tempfile')}.mkdtemp())"
    writer.paths.append(str(path))
    return f"{maker}({_text(writer, str(path))})"


def write_container(writer: ValueWriter, value: Any, hint: str) -> str | None:
    kind = type(value)
    if is_a(value, tuple) and hasattr(value, "_fields"):
        return writer.write(kind) + writer.write(tuple(value), hint)
    if kind not in (list, tuple, set, *_DICTS):
        return None
    if kind is list and _is_long_range(value):
        return f"list(range({len(value)}))"
    if len(value) > _MOST_ITEMS:
        if writer.style.records and (saved := _container_to_file(writer, value, hint)):
            return saved
        raise Unwritable(f"{hint}, with its {len(value):,} items,")
    item_hint = f"{hint}_item"
    if kind in _DICTS:
        return _dict(writer, value, item_hint)
    return _enclosed(kind, [writer.write(item, item_hint) for item in value])


def _is_long_range(items: list[Any]) -> bool:
    if len(items) < _SHORTEST_RANGE:
        return False
    return all(type(item) is int and item == position for position, item in enumerate(items))


def _enclosed(kind: type, items: list[str]) -> str:
    if kind is set and not items:
        return "set()"
    if kind is set:
        # A set's own order changes from run to run, and the script must not.
        return "{" + ", ".join(sorted(items)) + "}"
    if kind is list:
        return f"[{', '.join(items)}]"
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"


def _dict(writer: ValueWriter, value: Any, item_hint: str) -> str:
    pairs = [f"{writer.write(key)}: {writer.write(item, item_hint)}" for key, item in value.items()]
    display = "{" + ", ".join(pairs) + "}"
    if type(value) is not collections.defaultdict:
        return display
    factory = writer.write(value.default_factory)
    return f"{writer.imported('collections', 'defaultdict')}({factory}, {display})"


def write_numeric(writer: ValueWriter, value: Any, hint: str) -> str | None:
    if is_a(value, torch.dtype):
        return repr(value)
    if is_a(value, torch.device):
        return f"torch.device({str(value)!r})"
    if is_tensor(value):
        return _tensor(writer, value, hint)
    if is_array(value):
        return _array(writer, value, hint)
    return None


def _tensor(writer: ValueWriter, tensor: Any, hint: str) -> str:
    if tensor.layout != torch.strided or tensor.grad_fn:
        raise Unwritable("a sparse tensor, or one that is part of a graph")
    options = f"dtype={tensor.dtype}"
    if tensor.requires_grad:
        options += ", requires_grad=True"
    if tensor.numel() <= _MOST_ELEMENTS:
        expression = f"torch.tensor({writer.write(tensor.tolist())}, {options})"
    elif writer.style.records:
        expression = _tensor_to_file(writer, tensor, hint)
    else:
        expression = f"torch.zeros({tuple(tensor.shape)}, {options})"
    if tensor.is_shared():
        expression += ".share_memory_()"
    return expression


def _array(writer: ValueWriter, array: Any, hint: str) -> str:
    if type(array).__name__ == "memmap" and (opening := write_map(writer, array)):
        return opening
    numpy = writer.imported("numpy", alias="np")
    options = f"dtype={str(array.dtype)!r}"
    if array.size <= _MOST_ELEMENTS:
        return f"{numpy}.array({writer.write(array.tolist(), hint)}, {options})"
    if not writer.style.records:
        return f"{numpy}.zeros({array.shape}, {options})"
    if array.dtype.hasobject:
        return f"{numpy}.array({writer.write(array.tolist(), hint)}, {options})"
    return _array_to_file(writer, array, hint)


def write_map(writer: ValueWriter, array: Any) -> str | None:
    """None for a part of a map, such as one row, which may be written as any other array is."""
    whole = array
    while whole is not None and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if whole is None:
        # A copy keeps the type, though it lies in memory.
        return None
    if not _is_on_disk(whole):
        raise Unwritable("a memory-mapped array whose file is gone or cut short")
    if array is not whole:
        return None
    arguments = [
        writer.write(os.fspath(array.filename)),
        f"dtype={str(array.dtype)!r}",
        # The script must not change the user's file, so its writes stay in memory.
        f"mode={'r' if array.mode == 'r' else 'c'!r}",
        f"offset={array.offset}",
        f"shape={array.shape}",
    ]
    if not array.flags.c_contiguous:
        arguments.append("order='F'")
    return f"{writer.imported('numpy', alias='np')}.memmap({', '.join(arguments)})"


def _is_on_disk(whole: Any) -> bool:
    """A read past the file's end would kill the trainer with SIGBUS."""
    if not (whole.filename and os.path.isfile(whole.filename)):
        return False
    return bool(os.path.getsize(whole.filename) >= whole.offset + whole.nbytes)


# Writes values that are too long for source to files, which the script reads.
#
# Nothing is pickled but a plain tensor, so the script's reader need not trust the files.


def _text_to_file(writer: ValueWriter, text: str | bytes, hint: str) -> str:
    if isinstance(text, bytes):
        return f"{_saved(writer, text, hint, '.bin')}.read_bytes()"
    # Reading the file as text would change its line endings.
    file = _saved(writer, redact(text).encode(errors="surrogatepass"), hint, ".txt")
    return f'{file}.read_bytes().decode(errors="surrogatepass")'


def _container_to_file(writer: ValueWriter, value: Any, hint: str) -> str | None:
    """None unless it holds only what Python can write as a literal."""
    if len(value) <= _MOST_FILED_ITEMS:
        with contextlib.suppress(ValueError, SyntaxError):
            literal = ascii(value)
            if ast.literal_eval(literal) == value:
                file = _saved(writer, ascii(redact_data(value)).encode(), hint, ".txt")
                return f"{writer.imported('ast')}.literal_eval({file}.read_text())"
    return None


def _tensor_to_file(writer: ValueWriter, tensor: Any, hint: str) -> str:
    _check_size(writer, tensor.numel() * tensor.element_size(), hint)
    content = io.BytesIO()
    # A view would take all of its storage along.
    torch.save(tensor.detach().clone().requires_grad_(tensor.requires_grad), content)
    return f"torch.load({_saved(writer, content.getvalue(), hint, '.pt')}, weights_only=True)"


def _array_to_file(writer: ValueWriter, array: Any, hint: str) -> str:
    import numpy

    _check_size(writer, array.nbytes, hint)
    content = io.BytesIO()
    numpy.save(content, array, allow_pickle=False)
    file = _saved(writer, content.getvalue(), hint, ".npy")
    return f"{writer.imported('numpy', alias='np')}.load({file})"


def _check_size(writer: ValueWriter, size: int, hint: str) -> None:
    if size + sum(map(os.path.getsize, writer.records)) > DATA_LIMIT:
        raise Unwritable(f"{hint}, which takes the data over {show_size(DATA_LIMIT)},")


def _saved(writer: ValueWriter, content: bytes, hint: str, suffix: str) -> str:
    """Saves the content, and returns an expression for its path."""
    assert writer.style.records
    _check_size(writer, len(content), hint)
    words = re.sub(r"\W+", "_", hint)[:_LONGEST_NAME]
    path = Path(writer.style.records, f"{words}_{len(writer.records)}{suffix}")
    path.write_bytes(content)
    writer.records.append(str(path))
    return f"{writer.imported('pathlib')}.Path({str(path)!r})"
