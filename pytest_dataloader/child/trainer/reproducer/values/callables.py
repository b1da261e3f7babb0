"""Writes functions, classes and other things that have a name as source. Runs in the trainer.

A library's are imported, and the user's are left to `Definitions`. One that is defined inside a
function stays local in the script, since being local may be the fault.
"""

from __future__ import annotations

import ast
import enum
import functools
import sys
import types
from typing import Any

from pytest_dataloader.child.trainer.reproducer import syntax
from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter
from pytest_dataloader.objects.graph import is_a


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
