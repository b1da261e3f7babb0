"""Writes numbers, text, paths, containers, tensors and arrays as source. Runs in the trainer.

A script gets posted in public, so the bulk of the user's data must stay out of it. A style with
`records` puts that in files.
"""

from __future__ import annotations

import collections
import math
import os
import tempfile
from pathlib import PurePath
from typing import Any

import torch

from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values import mapped, records
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter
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


def write_atom(writer: ValueWriter, value: Any, hint: str) -> str | None:
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if kind in (str, bytes) and len(value) > _MOST_CHARACTERS:
        if writer.style.records:
            return records.write_text(writer, value, hint)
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
        if writer.style.records and (saved := records.write_container(writer, value, hint)):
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
        expression = records.write_tensor(writer, tensor, hint)
    else:
        expression = f"torch.zeros({tuple(tensor.shape)}, {options})"
    if tensor.is_shared():
        expression += ".share_memory_()"
    return expression


def _array(writer: ValueWriter, array: Any, hint: str) -> str:
    if type(array).__name__ == "memmap" and (opening := mapped.write_map(writer, array)):
        return opening
    numpy = writer.imported("numpy", alias="np")
    options = f"dtype={str(array.dtype)!r}"
    if array.size <= _MOST_ELEMENTS:
        return f"{numpy}.array({writer.write(array.tolist(), hint)}, {options})"
    if not writer.style.records:
        return f"{numpy}.zeros({array.shape}, {options})"
    if array.dtype.hasobject:
        return f"{numpy}.array({writer.write(array.tolist(), hint)}, {options})"
    return records.write_array(writer, array, hint)
