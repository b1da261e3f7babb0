"""Turns the text of an `--arg name=value` into the value that the factory expects.

The parameter's annotation says what that is, or else its default. So `split=2017` stays a text for
`split: str`. With neither, a Python literal is read as one, and anything else is a text.
"""

from __future__ import annotations

import ast
import inspect
import os
import pathlib
import re
from typing import Any

from pytest_dataloader.model.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_TRUTHS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}


def converted(name: str, typed: str, parameter: inspect.Parameter | None) -> Any:
    if typed.startswith("~"):
        # A shell does not expand it after `name=`.
        typed = os.path.expanduser(typed)
    kinds, literal = _expected_kinds(parameter), _literal(typed)
    if literal is None and "None" in kinds:
        return None
    kinds -= {"None"}
    if "str" in kinds and kinds <= {"str", "Path"}:
        return literal if isinstance(literal, str) else typed
    if kinds == {"Path"}:
        return pathlib.Path(literal if isinstance(literal, str) else typed)
    if kinds == {"bool"}:
        literal = _TRUTHS.get(typed.lower(), literal)
        if type(literal) is not bool:
            raise UsageError(f"--arg {name}: write true or false, not {typed!r}")
    elif kinds and kinds <= {"int", "float"}:
        if typed.isdecimal():
            return int(typed)
        if type(literal) not in (int, float):
            raise UsageError(f"--arg {name}: write a number, not {typed!r}")
    return literal


def _literal(typed: str) -> Any:
    if typed.lower() in _WORDS:
        return _WORDS[typed.lower()]
    try:
        return ast.literal_eval(typed)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return typed


def _expected_kinds(parameter: inspect.Parameter | None) -> set[str]:
    """The names of the types. An annotation is read as text, since it may be only that."""
    if parameter is None:
        return set()
    annotation, default = parameter.annotation, parameter.default
    if annotation is not parameter.empty:
        written = annotation.__name__ if type(annotation) is type else str(annotation)
    elif default is not parameter.empty:
        written = type(default).__name__
    else:
        return set()
    names = {word.rpartition(".")[2] for word in re.findall(r"[\w.]+", written)}
    if default is None or "Optional" in names or "NoneType" in names:
        names.add("None")
    names -= {"Optional", "Union", "NoneType"}
    return {"Path" if "Path" in each else each for each in names}
