"""Finds the user's code in its files, and tells which names it reads and binds.

`definitions.py` and `values/` call it, in the trainer. It parses source and runs none.
"""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.model.origins import origin_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
#: The fields through which a statement holds its targets, or further statements.
_BINDING_FIELDS = ("targets", "target", "elts", "body", "orelse")
Namespace = dict[str, Any]


class Unwritable(Exception):
    """Something has no form as readable source. The message says what."""


@functools.cache
def tree_of(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        raise Unwritable(f"the source of {os.path.basename(file)}") from None


def _first_line(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return min([node.lineno, *(each.lineno for each in decorators)])


def source_of(node: ast.stmt, file: str) -> str:
    """The statement as the user wrote it, with its comments, where it can be cut out."""
    lines = linecache.getlines(file)[_first_line(node) - 1 : node.end_lineno]
    text = textwrap.dedent("".join(lines)).rstrip()
    shares_its_line = ";" in lines[0]
    # A string that reaches the left margin keeps the rest from being dedented.
    is_still_indented = text[0].isspace()
    if shares_its_line or is_still_indented:
        return ast.unparse(node)
    return text


def users_file(namespace: Namespace) -> str | None:
    """The module's file, if the module is the user's own."""
    file = namespace.get("__file__")
    if isinstance(file, str) and file.endswith(".py") and origin_of(file) == "user":
        return file
    return None


def namespace_of(value: Any) -> Namespace:
    """The globals of the module that defines it. `sys` stands in for an unknown module."""
    if isinstance(value, types.FunctionType):
        return value.__globals__
    return vars(sys.modules.get(getattr(value, "__module__", ""), sys))


def local_definition(value: Any) -> tuple[ast.AST, str]:
    """The node and the file of a lambda, a nested function or a nested class."""
    if file := users_file(namespace_of(value)):
        for node in ast.walk(tree_of(file)):
            if _defines(node, value):
                return node, file
    raise Unwritable(f"the source of {value.__qualname__}")


def _defines(node: ast.AST, value: Any) -> bool:
    code = getattr(value, "__code__", None)
    if code and isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
        return _is_lambda_of(node, code)
    if not isinstance(node, _DEFINITIONS) or node.name != value.__name__:
        return False
    return not code or _first_line(node) == code.co_firstlineno


def _is_lambda_of(node: ast.Lambda, code: types.CodeType) -> bool:
    """Several lambdas may share a line, so their arguments, names and numbers are compared."""
    if node.lineno != code.co_firstlineno:
        return False
    if tuple(each.arg for each in node.args.args) != code.co_varnames[: code.co_argcount]:
        return False
    inside = list(ast.walk(node))
    names = {each.id for each in inside if isinstance(each, ast.Name)}
    names |= {each.attr for each in inside if isinstance(each, ast.Attribute)}
    if not names.issuperset(code.co_names):
        return False
    constants = [each.value for each in inside if isinstance(each, ast.Constant)]
    if len(constants) > 1:
        # The compiler may have folded them into a number that the source does not show.
        return True
    numbers = [each for each in code.co_consts if type(each) in (int, float)]
    return all(abs(number) in constants for number in numbers)


def names_read(node: ast.AST) -> list[str]:
    """The names that the code reads from outside itself, near enough.

    Their order is that of the script's definitions. `symtable` would list them scope by scope,
    and leaves out those in postponed annotations.
    """
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return _names_read_by_function(node)
    if isinstance(node, ast.Name):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in names_read(child)]


def _names_read_by_function(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    inside = list(ast.walk(node))
    names = [each for each in inside if isinstance(each, ast.Name)]
    local = {each.arg for each in inside if isinstance(each, ast.arg)}
    local |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
    local -= {name for each in inside if isinstance(each, ast.Global) for name in each.names}
    read = [each.id for each in names if each.id not in local]
    # Defaults and decorators are evaluated outside the function, where no local hides a name.
    for outside in [*node.args.defaults, *getattr(node, "decorator_list", [])]:
        read += names_read(outside)
    return read


def name_bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def names_changed(node: ast.AST) -> Iterator[str]:
    """The names that a top-level statement binds, or changes as `names.append(x)` does."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from map(name_bound_by, node.names)
    elif isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute | ast.Subscript | ast.Starred | ast.Expr):
        yield from names_changed(node.value)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        yield from names_changed(node.func)
    elif not _is_main_guard(node):
        for field, content in ast.iter_fields(node):
            if field in _BINDING_FIELDS:
                for child in content if isinstance(content, list) else [content]:
                    yield from names_changed(child)


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
