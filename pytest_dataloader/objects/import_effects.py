"""What the user's modules did to the process when they were imported.

A forked trainer does not import them again, and pytest discards the warning filters that an import
sets. So the modules' source is read for these two effects. The test process finds the candidates,
and the trainer keeps those that its source would have imported.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.graph import is_a, walk

_FILTERS = ("simplefilter", "filterwarnings")
_CHOICE = "set_start_method"


class Effects(NamedTuple):
    chooses_start: bool
    #: The calls by which it sets warning filters.
    filter_calls: list[ast.stmt]


def _called(node: ast.AST) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    is_main_guard = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    if not (is_main_guard or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _run_at_import(child)


def _statements_run(tree: ast.Module) -> list[ast.stmt]:
    """The module's own statements, with those of each of its functions that they call."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}

    def with_callees(body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            yield statement
            name = _called(statement.value) if isinstance(statement, ast.Expr) else None
            # Each is followed once, so that one which calls itself ends.
            if callee := functions.pop(name or "", None):
                yield from with_callees(callee.body)

    return list(with_callees(tree.body))


def _sets_filter(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and _called(statement.value) in _FILTERS


@functools.cache
def _effects_in(file: str) -> Effects | None:
    try:
        source = Path(file).read_bytes()
        if not any(name.encode() in source for name in (*_FILTERS, _CHOICE)):
            return None
        statements = _statements_run(ast.parse(source))
    except (OSError, SyntaxError, ValueError):
        return None
    nodes = (node for statement in statements for node in _run_at_import(statement))
    chooses_start = any(_called(node) == _CHOICE for node in nodes)
    filter_calls = list(filter(_sets_filter, statements))
    return Effects(chooses_start, filter_calls) if chooses_start or filter_calls else None


def _users_file(module: Any) -> str | None:
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    is_users = isinstance(file, str) and file.endswith(".py") and origin_of(file) == "user"
    return file if is_users else None


@functools.lru_cache(maxsize=1)
def _candidates(*state: object) -> dict[str, Effects]:
    files = {name: _users_file(module) for name, module in list(sys.modules.items())}
    return {name: found for name, file in files.items() if file and (found := _effects_in(file))}


def candidates() -> dict[str, Effects]:
    """The user's loaded modules that have such an effect. Kept until another is imported."""
    return _candidates(len(sys.modules), id(next(reversed(sys.modules.values()))))


def _home(value: Any) -> str:
    if is_a(value, types.ModuleType):
        return str(vars(value).get("__name__"))
    named = value if is_a(value, (type, types.FunctionType)) else type(value)
    return str(named.__module__)


@changes.repair(
    "pytest discards the warning filters that the user's modules set on import. A start method "
    "that they chose stands too.",
    test="test_what_a_module_does_on_import_stands",
)
def behind(source: Any, known: dict[str, Effects]) -> list[tuple[types.ModuleType, Effects]]:
    """Those of `known` that define the source's parts, or that such a module imports."""
    if not known:
        return []
    waiting = [_home(source), *(_home(value) for _, value in walk({"source": source}))]
    reached = set()
    while waiting:
        name = waiting.pop()
        if name not in reached and _users_file(sys.modules.get(name)):
            reached.add(name)
            waiting.append(name.rpartition(".")[0])
            waiting += map(_home, vars(sys.modules[name]).values())
    return [(sys.modules[name], effects) for name, effects in known.items() if name in reached]


def set_filters_again(module: types.ModuleType, effects: Effects) -> None:
    for call in effects.filter_calls:
        # The call may use a function's argument, or a name that the module has since deleted.
        with contextlib.suppress(NameError):
            exec(compile(ast.Module([call], []), str(module.__file__), "exec"), vars(module))
