"""Writes an instance of a class written in Python as source. Runs in the trainer.

A call of the constructor reads best, and is used where that seems only to keep its arguments.
Otherwise the script sets the attributes one by one, so that `__init__` need not load any data.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from pytest_dataloader.child.trainer.reproducer import syntax
from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter
from pytest_dataloader.objects.graph import attributes, is_a, type_name

#: CPython's `Py_TPFLAGS_HEAPTYPE`, which every class from a `class` statement has.
_HEAP_TYPE = 1 << 9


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
