"""Writes objects as the Python that makes them. Runs in the trainer."""

from __future__ import annotations

import ast
import collections
import enum
import functools
import inspect
import io
import math
import os
import random
import re
import sys
import tempfile
import threading
import types
from pathlib import PurePath
from typing import Any

import torch

from pytest_dataloader.child.trainer.reproducer.definitions import (
    Definitions,
    Unwritable,
    file_of,
    local_definition,
    namespace_of,
    source_of,
)
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.graph import attributes, is_a, is_array, is_tensor, type_name

_ITEMS, _CHARACTERS, _ELEMENTS, _DEPTH = 48, 400, 32, 12
#: Variables that describe the shell, and whose values turn up in paths by chance.
_SHELL = ("HOME", "PWD", "OLDPWD", "PYTHONPATH", "TMPDIR", "_")


class Literals:
    def __init__(
        self, top: Definitions, *, constructors: bool = True, new_folders: bool = False
    ) -> None:
        """With `new_folders`, a temporary folder is written as a call that makes an empty one."""
        self._top, self._constructors, self._new_folders = top, constructors, new_folders
        #: What must run before the expressions are used.
        self.statements: list[str] = []
        self.paths: list[str] = []
        self._names: dict[int, str] = {}
        self._depth = 0

    def _from(self, module: str, name: str | None = None) -> str:
        return self._top.add_import(module, name)

    def assign(self, name: str, value: Any) -> str:
        if (expression := self.write(value, name)) != name:
            self.statements.append(f"{name} = {expression}")
            self._names[id(value)] = name
        return name

    def write(self, value: Any, hint: str = "value") -> str:
        if (atom := self._atom(value)) is not None:
            return atom
        if id(value) in self._names:
            return self._names[id(value)]
        if self._depth > _DEPTH:
            raise Unwritable("state that is nested too deeply")
        self._depth += 1
        try:
            return (
                self._container(value, hint)
                or self._numbers(value)
                or self._callable(value)
                or self._resource(value)
                or self._instance(value, hint)
            )
        finally:
            self._depth -= 1

    def _atom(self, value: Any) -> str | None:
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if type(value) in (str, bytes) and len(value) > _CHARACTERS:
            raise Unwritable("a long text")
        if type(value) is str:
            return self._text(value)
        if is_a(value, PurePath):
            if (
                self._new_folders
                and os.path.isdir(value)
                and str(value).startswith(tempfile.gettempdir())
            ):
                return f"{self._from('pathlib', 'Path')}({self._from('tempfile')}.mkdtemp())"
            self.paths.append(str(value))
            return f"{self._from('pathlib', 'Path')}({self._text(str(value))})"
        plain = type(value) in (type(None), bool, int, float, complex, bytes, range, slice)
        return repr(value) if plain else None

    def _text(self, text: str) -> str:
        for name, held in os.environ.items():
            if held == text and len(text) >= 8 and name not in _SHELL:
                return f"{self._from('os')}.environ[{name!r}]"
        if os.sep in text and "\0" not in text and os.path.exists(text) and text.strip(os.sep):
            self.paths.append(text)
        return repr(text)

    def _container(self, value: Any, hint: str) -> str | None:
        kind = type(value)
        if kind not in (list, tuple, set, dict, collections.defaultdict, collections.OrderedDict):
            if is_a(value, tuple) and hasattr(value, "_fields"):
                return self.write(kind) + self.write(tuple(value), hint)
            return None
        if (
            kind is list
            and len(value) > 8
            and all(type(v) is int and v == n for n, v in enumerate(value))
        ):
            return f"list(range({len(value)}))"
        if len(value) > _ITEMS:
            raise Unwritable(f"{hint}, with its {len(value):,} items")
        if not is_a(value, dict):
            items = [self.write(item, f"{hint}_item") for item in value]
            if kind is set:
                return f"{{{', '.join(sorted(items))}}}" if items else "set()"
            return (
                f"[{', '.join(items)}]"
                if kind is list
                else f"({', '.join(items)}{',' * (len(items) == 1)})"
            )
        pairs = ", ".join(
            f"{self.write(k)}: {self.write(v, f'{hint}_item')}" for k, v in value.items()
        )
        if kind is collections.defaultdict:
            factory = self.write(value.default_factory)
            return f"{self._from('collections', 'defaultdict')}({factory}, {{{pairs}}})"
        return f"{{{pairs}}}"

    def _numbers(self, value: Any) -> str | None:
        """A large array keeps its shape and type. Its content is the user's data, and stays out."""
        if is_a(value, (torch.dtype, torch.device)):
            return repr(value) if is_a(value, torch.dtype) else f"torch.device({str(value)!r})"
        if is_tensor(value):
            if value.layout != torch.strided or value.grad_fn:
                raise Unwritable("a sparse tensor, or one that is part of a graph")
            made = f"torch.zeros({tuple(value.shape)}"
            if value.numel() <= _ELEMENTS:
                made = f"torch.tensor({self.write(value.tolist())}"
            grad = ", requires_grad=True" if value.requires_grad else ""
            return f"{made}, dtype={value.dtype}{grad}){'.share_memory_()' * value.is_shared()}"
        if is_array(value):
            if type(value).__name__ == "memmap":
                raise Unwritable("a memory-mapped array")
            np = self._top.add_import("numpy", alias="np")
            if value.size > _ELEMENTS:
                return f"{np}.zeros({value.shape}, dtype={str(value.dtype)!r})"
            return f"{np}.array({self.write(value.tolist())}, dtype={str(value.dtype)!r})"
        return None

    def _resource(self, value: Any) -> str | None:
        if is_a(value, torch.Generator):
            return "torch.Generator()"
        if is_a(value, random.Random):
            return f"{self._from('random')}.Random(0)"
        if generators.is_generator(value):
            maker = "default_rng" if hasattr(value, "bit_generator") else "RandomState"
            return f"{self._top.add_import('numpy', alias='np')}.random.{maker}(0)"
        for lock in ("Lock", "RLock"):
            if type(value) is type(getattr(threading, lock)()):
                return f"{self._from('threading')}.{lock}()"
        if is_a(value, io.IOBase) and is_a(getattr(value, "name", None), (str, PurePath)):
            if value.closed or value.writable():  # opening it again could empty it
                raise Unwritable("a file that is closed, or open for writing")
            unbuffered = ", buffering=0" if is_a(value, io.FileIO) else ""
            return f"open({self.write(os.path.abspath(value.name))}, {value.mode!r}{unbuffered})"
        if is_a(value, re.Pattern):
            return f"{self._from('re')}.compile({self.write(value.pattern)}, {value.flags})"
        return None

    def _callable(self, value: Any) -> str | None:
        if is_a(value, enum.Enum):
            return f"{self.write(type(value))}.{value.name}"
        if is_a(value, functools.partial):
            arguments = [self.write(each) for each in (value.func, *value.args)]
            arguments += [
                f"{name}={self.write(each, name)}" for name, each in value.keywords.items()
            ]
            return f"{self._from('functools', 'partial')}({', '.join(arguments)})"
        if is_a(value, types.MethodType):
            return f"{self.write(value.__self__, 'owner')}.{value.__name__}"
        if is_a(value, types.ModuleType) and not file_of(vars(value)):
            return self._from(value.__name__)
        if not is_a(value, (type, types.FunctionType, types.BuiltinFunctionType)):
            return None
        if "<" in value.__qualname__:
            return self._local(value)
        if file_of(namespace := namespace_of(value)):
            self._top.need(namespace, value.__qualname__.partition(".")[0])
            return str(value.__qualname__)
        return self._from_library(value)

    def _from_library(self, value: Any) -> str:
        """By the shortest module path that offers it."""
        parts = str(value.__module__).split(".")
        for length in range(1, len(parts) + 1):
            module = ".".join(parts[:length])
            if id(getattr(sys.modules.get(module), value.__name__, None)) == id(value):
                if module == "builtins":
                    return str(value.__name__)
                return (
                    f"{self._from(module)}.{value.__name__}"
                    if length == 1
                    else self._from(module, value.__name__)
                )
        raise Unwritable(f"{value.__qualname__}, which cannot be imported")

    def _local(self, value: Any) -> str:
        """It stays local in the script, since that may be the fault."""
        node, file = local_definition(value)
        if not isinstance(node, ast.Lambda):
            self._names[id(value)] = value.__name__
        members = vars(value).values() if is_a(value, type) else [value]
        closure = {
            name: cell.cell_contents
            for each in members
            if is_a(each, types.FunctionType)
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=False)
            if name != "__class__"
        }
        if is_a(value, type):
            bases = zip(node.bases, value.__bases__, strict=False)  # type: ignore[attr-defined]
            closure |= {
                n.id: base for n, base in bases if isinstance(n, ast.Name) and n.id != base.__name__
            }
        for name, held in closure.items():
            self.assign(name, held)
        text = source_of(node, file) if isinstance(node, ast.stmt) else ast.unparse(node)
        text = self._top.adopt(node, text, namespace_of(value), tuple(closure))
        if isinstance(node, ast.Lambda):
            return text
        self.statements.append(f"\n{text}\n")
        return str(value.__name__)

    def _instance(self, value: Any, hint: str) -> str:
        kind, own = type(value), attributes(value)
        native = any(not each.__flags__ & 1 << 9 for each in kind.__mro__[:-1])  # not a heap type
        if native or not (own or hasattr(value, "__dict__")):
            raise Unwritable(f"{hint} ({type_name(value)})")
        name = self.write(kind)
        if (arguments := self._arguments(value, own)) is not None:
            return f"{name}({', '.join(arguments)})"
        if not file_of(namespace_of(kind)) and any(each.startswith("_") for each in own):
            raise Unwritable(f"{hint} ({type_name(value)})")
        variable = hint if hint.isidentifier() else "value"
        while variable in self._names.values() or variable in self._top.names:
            variable += "_"
        self._names[id(value)] = variable
        self.statements.append(f"{variable} = object.__new__({name})")
        for attribute, held in own.items():
            self.statements.append(
                f"{variable}.{attribute} = {self.write(held, attribute.strip('_'))}"
            )
        return variable

    def _arguments(self, value: Any, own: dict[str, Any]) -> list[str] | None:
        """For a constructor that does no more than keep its arguments."""
        if type(value).__init__ is object.__init__:
            return None if own else []
        parameters = list(inspect.signature(type(value).__init__).parameters.values())[1:]
        names = {each.name for each in parameters}
        inherited = vars(torch.nn.Module()) if is_a(value, torch.nn.Module) else {}
        is_users = file_of(namespace_of(type(value)))
        exact = self._constructors and names == own.keys() - inherited.keys()
        if not (exact if is_users else names and names <= own.keys()):
            return None
        return [
            ("*" if each.kind is each.VAR_POSITIONAL else f"{each.name}=")
            + self.write(own[each.name], each.name)
            for each in parameters
        ]
