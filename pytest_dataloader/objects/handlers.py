"""Finds the `except` blocks that could hide a failed read, from the source alone.

Any process may call it. Healthy code catches errors too, as on a miss in a cache. So a block counts
only if it takes any error, or goes on to another try, another record or a stand-in.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.graph import functions_of, walk

_BROAD = {"Exception", "BaseException"}
#: A block that names one of these reads another record, or makes up a blank one.
_STAND_INS = {"__getitem__", "zeros", "zeros_like", "ones", "empty", "full", "new"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
#: Every function that has an `except` block has this instruction.
_POP_EXCEPT = dis.opmap["POP_EXCEPT"]


class Handler(NamedTuple):
    #: The line of the `except`, and those of its block.
    line: int
    block: range


def handlers_in(code: types.CodeType) -> tuple[Handler, ...]:
    if _POP_EXCEPT not in code.co_code[::2]:
        return ()
    return handlers_at(code.co_filename, code.co_firstlineno)


def handlers_at(file: str, line: int) -> tuple[Handler, ...]:
    """Those of the innermost function that the line is part of."""
    if origin_of(file) not in ("user", "library"):
        return ()
    functions = _functions_in("".join(linecache.getlines(file)))
    around = [lines for lines in functions if line in lines]
    return functions[min(around, key=len)] if around else ()


def may_hide_errors(roots: Mapping[str, Any]) -> bool:
    """Whether any of the user's own functions that these objects lead to has such a block."""
    codes = {each.__code__ for _, value in walk(roots, code=True) for each in functions_of(value)}
    own = (code for code in codes if origin_of(code.co_filename) == "user")
    return any(handlers_in(each) for code in own for each in _with_nested(code))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> dict[range, tuple[Handler, ...]]:
    try:
        # Python has given its warnings about this source already, when it imported it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
        return {
            _lines_of([*node.decorator_list, node]): tuple(_hiding(node, is_retried=False))
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
    except (SyntaxError, ValueError, RecursionError):
        # The file has changed since it was imported, or is nested too deeply.
        return {}


def _lines_of(nodes: list[Any]) -> range:
    return range(nodes[0].lineno, nodes[-1].end_lineno + 1)


def _hiding(parent: ast.AST, is_retried: bool) -> Iterator[Handler]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ExceptHandler) and _hides(node, is_retried):
            yield Handler(node.lineno, _lines_of(node.body))
        if not isinstance(node, _SCOPES):
            yield from _hiding(node, is_retried or _retries(node))


def _retries(node: ast.AST) -> bool:
    """A loop that its own `try` leaves as soon as that succeeds."""
    if not isinstance(node, ast.For | ast.While):
        return False
    tries = [each for each in node.body if isinstance(each, ast.Try)]
    endings = [part[-1] for each in tries for part in (each.body, each.orelse) if part]
    return any(isinstance(each, ast.Return | ast.Break) for each in endings)


def _hides(handler: ast.ExceptHandler, is_retried: bool) -> bool:
    if isinstance(handler.body[-1], ast.Raise):
        return False
    if is_retried or handler.type is None or _BROAD & _names_in(handler.type):
        return True
    nodes = [node for statement in handler.body for node in ast.walk(statement)]
    return any(map(_gives_up, nodes))


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _gives_up(node: ast.AST) -> bool:
    match node:
        case ast.Continue() | ast.Return(value=None | ast.Constant(value=None)):
            return True
        case ast.Subscript(value=ast.Name(id="self")):
            return True
        case ast.Attribute(attr=name):
            return name in _STAND_INS
    return False
