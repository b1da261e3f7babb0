"""Writes functions, classes, their instances and resources as source. Runs in the trainer.

A library's functions and classes are imported, and the user's are left to `Definitions`. One that
is defined inside a function stays local in the script, since being local may be the fault.
"""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import io
import os
import random
import re
import sys
import threading
import types
from pathlib import PurePath
from typing import Any

import torch

from pytest_dataloader.features.repro.child import syntax
from pytest_dataloader.features.repro.child.syntax import Unwritable
from pytest_dataloader.features.repro.child.writer import ValueWriter
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.graph import attributes, is_a, type_name

#: CPython's `Py_TPFLAGS_HEAPTYPE`, which every class from a `class` statement has.
_HEAP_TYPE = 1 << 9
#: `threading.Lock` and `threading.RLock` may be functions, so the types come from instances.
_LOCKS: dict[type, str] = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


def write_callable(writer: ValueWriter, value: Any) -> str | None:
    if is_a(value, enum.Enum):
        return f"{writer.write(type(value))}.{value.name}"
    if is_a(value, functools.partial):
        return _partial(writer, value)
    if is_a(value, types.MethodType):
        return f"{writer.write(value.__self__, 'owner')}.{value.__name__}"
    if is_a(value, types.ModuleType) and not syntax.users_file(vars(value)):
        return writer.imported(value.__name__)
    if is_a(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        return _function_or_class(writer, value)
    return None


def _partial(writer: ValueWriter, partial: functools.partial[Any]) -> str:
    arguments = [writer.write(partial.func), *arguments_of(writer, partial)]
    return f"{writer.imported('functools', 'partial')}({', '.join(arguments)})"


def arguments_of(writer: ValueWriter, partial: functools.partial[Any]) -> list[str]:
    arguments = [writer.write(each) for each in partial.args]
    for name, each in partial.keywords.items():
        arguments.append(f"{name}={writer.write(each, name)}")
    return arguments


def _function_or_class(writer: ValueWriter, value: Any) -> str:
    name: str = value.__qualname__
    # The bracket is that of `<locals>` or `<lambda>`.
    if "<" in name:
        return _local(writer, value)
    namespace = syntax.namespace_of(value)
    if not syntax.users_file(namespace):
        return _from_library(writer, value)
    outermost, _, _ = name.partition(".")
    writer.definitions.need(namespace, outermost)
    return name


def _from_library(writer: ValueWriter, value: Any) -> str:
    """Imports it from the outermost package that offers it, since that is the public one."""
    name: str = value.__name__
    parts = str(value.__module__).split(".")
    for length in range(1, len(parts) + 1):
        module = ".".join(parts[:length])
        if getattr(sys.modules.get(module), name, None) is not value:
            continue
        if module == "builtins":
            return name
        if length == 1:
            return f"{writer.imported(module)}.{name}"
        return writer.imported(module, name)
    raise Unwritable(f"{value.__qualname__}, which cannot be imported")


def _local(writer: ValueWriter, value: Any) -> str:
    node, file = syntax.local_definition(value)
    if not isinstance(node, ast.stmt):
        return _with_closure(writer, value, node, ast.unparse(node))
    # The name is taken first, because the definition may be in its own closure.
    writer.variables[id(value)] = value.__name__
    text = _with_closure(writer, value, node, syntax.source_of(node, file))
    writer.statements.append(f"\n{text}\n")
    return str(value.__name__)


def _with_closure(writer: ValueWriter, value: Any, node: ast.AST, text: str) -> str:
    """Writes all that the definition names, and returns its text for the script."""
    closure = _closure_of(value, node)
    for name, held in closure.items():
        writer.assign(name, held)
    return writer.definitions.adopt(node, text, syntax.namespace_of(value), tuple(closure))


def _closure_of(value: Any, node: ast.AST) -> dict[str, Any]:
    """The variables of the enclosing function that a local definition reads."""
    if not is_a(value, type):
        return _cells_of(value)
    closure = {}
    for member in vars(value).values():
        closure.update(_cells_of(member))
    # A base class that goes by another name was held in a variable, and has no cell.
    for written, base in zip(getattr(node, "bases", ()), value.__bases__, strict=False):
        if isinstance(written, ast.Name) and written.id != base.__name__:
            closure[written.id] = base
    return closure


def _cells_of(function: Any) -> dict[str, Any]:
    if not is_a(function, types.FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=False)
    # Python makes the `__class__` cell by itself, for `super()`.
    return {name: cell.cell_contents for name, cell in cells if name != "__class__"}


# Writes an instance of a class written in Python as source.
#
# A call of the constructor reads best, and is used where that seems only to keep its arguments.
# Otherwise the script sets the attributes one by one, so that `__init__` need not load any data.


def write_instance(writer: ValueWriter, value: Any, hint: str) -> str:
    """This family is tried last, so it refuses what it cannot write."""
    kind, state = type(value), attributes(value)
    if _has_native_base(kind) or not (state or hasattr(value, "__dict__")):
        raise Unwritable(f"{hint} ({type_name(value)})")
    class_name = writer.write(kind)
    arguments = _constructor_arguments(writer, value, state)
    if arguments is not None:
        return f"{class_name}({', '.join(arguments)})"
    # A library's private attributes may differ in the release that the script's reader has.
    if not _is_users(kind) and any(name.startswith("_") for name in state):
        raise Unwritable(f"{hint} ({type_name(value)})")
    variable = _unused_variable(writer, hint)
    writer.variables[id(value)] = variable
    writer.statements.append(f"{variable} = object.__new__({class_name})")
    for name, held in state.items():
        expression = writer.write(held, name.strip("_"))
        writer.statements.append(f"{variable}.{name} = {expression}")
    return variable


def _has_native_base(kind: type) -> bool:
    """Such a class keeps state that its attributes do not show."""
    return any(not base.__flags__ & _HEAP_TYPE for base in kind.__mro__ if base is not object)


def _is_users(kind: type) -> bool:
    return syntax.users_file(syntax.namespace_of(kind)) is not None


def _unused_variable(writer: ValueWriter, hint: str) -> str:
    variable = hint if hint.isidentifier() else "value"
    while variable in writer.variables.values() or variable in writer.definitions.names:
        variable += "_"
    return variable


def _constructor_arguments(
    writer: ValueWriter, value: Any, state: dict[str, Any]
) -> list[str] | None:
    """None if no call of the constructor is known to give this state."""
    constructor = type(value).__init__
    if constructor is object.__init__:
        return None if state else []
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    if not _only_keeps(writer, value, {each.name for each in parameters}, set(state)):
        return None
    arguments = []
    for parameter in parameters:
        expression = writer.write(state[parameter.name], parameter.name)
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments.append(f"*{expression}")
        else:
            arguments.append(f"{parameter.name}={expression}")
    return arguments


def _only_keeps(writer: ValueWriter, value: Any, parameters: set[str], kept: set[str]) -> bool:
    """Judges by their names whether the constructor's arguments became the attributes."""
    if not _is_users(type(value)):
        # A library is trusted to work out its other attributes again.
        return bool(parameters) and parameters <= kept
    if is_a(value, torch.nn.Module):
        kept = kept - vars(torch.nn.Module()).keys()
    return writer.style.constructors and parameters == kept


# Writes random generators, locks, open files and patterns as source.
#
# The script makes a new one of the same kind. A fault comes from holding such a thing, and seldom
# from the state that it is in.


def write_resource(writer: ValueWriter, value: Any) -> str | None:
    if generators.is_generator(value):
        return _generator(writer, value)
    if type(value) in _LOCKS:
        return f"{writer.imported('threading')}.{_LOCKS[type(value)]}()"
    if is_a(value, io.IOBase) and is_a(getattr(value, "name", None), (str, PurePath)):
        return _open_file(writer, value)
    if is_a(value, re.Pattern):
        return f"{writer.imported('re')}.compile({writer.write(value.pattern)}, {value.flags})"
    return None


def _generator(writer: ValueWriter, generator: Any) -> str:
    if is_a(generator, torch.Generator):
        return "torch.Generator()"
    if is_a(generator, random.Random):
        return f"{writer.imported('random')}.Random(0)"
    numpy = writer.imported("numpy", alias="np")
    if hasattr(generator, "bit_generator"):
        return f"{numpy}.random.default_rng(0)"
    return f"{numpy}.random.RandomState(0)"


def _open_file(writer: ValueWriter, file: Any) -> str:
    # Opening a file for writing again could empty it.
    if file.closed or file.writable():
        raise Unwritable("a file that is closed, or open for writing")
    arguments = [writer.write(os.path.abspath(file.name)), repr(file.mode)]
    if is_a(file, io.FileIO):
        arguments.append("buffering=0")
    return f"open({', '.join(arguments)})"
