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
_HANDS_OVER = (ast.Return, ast.Yield, ast.YieldFrom)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
#: Every function that has an `except` or a `with` has this instruction.
_POP_EXCEPT = dis.opmap["POP_EXCEPT"]


class Handler(NamedTuple):
    #: The line of the `except`, and those of its block.
    line: int
    block: range
    #: For `with suppress(...)` instead: the names of the classes that it is given.
    suppressed: frozenset[str] = frozenset()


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
            _lines_of([*node.decorator_list, node]): tuple(_hiding(node))
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
    except (SyntaxError, ValueError, RecursionError):
        # The file has changed since it was imported, or is nested too deeply.
        return {}


def _lines_of(nodes: list[Any]) -> range:
    return range(nodes[0].lineno, nodes[-1].end_lineno + 1)


def _hiding(parent: ast.AST) -> Iterator[Handler]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Try):
            is_final = _is_final(node, parent)
            for each in node.handlers:
                if _hides(each, _is_retried(node, parent), is_final):
                    yield Handler(each.lineno, _lines_of(each.body))
        elif isinstance(node, ast.With) and (names := _suppressed_by(node)):
            if names & _BROAD or _is_retried(node, parent) or _is_final(node, parent):
                yield Handler(node.lineno, _lines_of(node.body), frozenset(names))
        if not isinstance(node, _SCOPES):
            yield from _hiding(node)


def _suppressed_by(node: ast.With) -> set[str]:
    match node.items[0].context_expr:
        case ast.Call(func=ast.Name("suppress") | ast.Attribute(attr="suppress"), args=kinds):
            return {ast.unparse(kind).rpartition(".")[2] for kind in kinds}
    return set()


def _is_retried(node: ast.Try | ast.With, parent: ast.AST) -> bool:
    """Whether it is in a loop, which it leaves as soon as it succeeds."""
    last = (getattr(node, "orelse", None) or node.body)[-1]
    if isinstance(parent, ast.While) and isinstance(last, ast.Assign):
        # As in `while not done:` or `while sample is None:`.
        return any(_names_in(target) & _names_in(parent.test) for target in last.targets)
    return isinstance(parent, ast.For | ast.While) and isinstance(last, ast.Return | ast.Break)


def _is_final(node: ast.Try | ast.With, parent: ast.AST) -> bool:
    """Whether it is there to hand something over, and nothing after it could do so instead."""
    if not isinstance(parent, ast.For | ast.While | ast.FunctionDef) or parent.body[-1] is not node:
        return False
    return _holds([*node.body, *getattr(node, "orelse", ())], _HANDS_OVER)


def _holds(statements: list[ast.stmt], kinds: tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for each in statements for node in ast.walk(each))


def _hides(handler: ast.ExceptHandler, is_retried: bool, is_final: bool) -> bool:
    if isinstance(handler.body[-1], ast.Raise):
        return False
    if is_retried or handler.type is None or _BROAD & _names_in(handler.type):
        return True
    if is_final and not _holds(handler.body, _HANDS_OVER):
        return True
    return any(_gives_up(node) for each in handler.body for node in ast.walk(each))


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
