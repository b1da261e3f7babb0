"""Lets a scan's reader begin to trace only when a read has raised.

Tracing makes Python code several times slower, and a `try` block that raises nothing costs nothing.
So each function with a likely handler is compiled again, as if it were written like this:

    try:
        try:
            image = read(path)
        except BaseException:
            tripped()
            raise
    except OSError:
        ...

Its lines and names stay the same. Only readers do this, and they end with the scan.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import linecache
import sys
import types
import warnings
from collections.abc import Callable, Collection
from typing import cast

from pytest_dataloader.model import changes
from pytest_dataloader.objects import handlers

#: This constant is compiled into the code, and is then replaced by the function.
_PLACEHOLDER = "<tripped>"
_WIRE = f"try: pass\nexcept:\n    {_PLACEHOLDER!r}.__call__()\n    raise"

_listeners: list[Callable[[types.FrameType], None]] = []


def _tripped() -> None:
    for listener in _listeners:
        listener(sys._getframe(1))


@changes.experiment(
    "A scan's reader compiles the dataset's `try` blocks again, with a call that starts the "
    "tracing when one of them raises. So a sound read is not slowed down.",
    test="test_a_scan_traces_only_a_read_that_has_raised",
)
def install(files: Collection[str], listener: Callable[[types.FrameType], None]) -> bool:
    """False if some function could not be given its wire, so that every read must be traced."""
    _listeners[:] = [listener]
    is_complete = True
    for function in _all_functions():
        code = function.__code__
        is_wanted = code.co_filename in files or handlers.is_pipeline_stage(code)
        if is_wanted and any(map(handlers.handlers_in, handlers.with_nested(code))):
            # Code that was not compiled from this very source is not found, as when pytest has
            # rewritten its assertions.
            if wired := _wired_codes(code.co_filename).get(code):
                function.__code__ = wired
            else:
                is_complete = False
    return is_complete


def _all_functions() -> list[types.FunctionType]:
    """Also the frozen ones. Among those is the test's garbage, so nothing may be collected."""
    was_enabled = gc.isenabled()
    gc.disable()
    gc.unfreeze()
    everything = gc.get_objects()
    gc.freeze()
    if was_enabled:
        gc.enable()
    return [each for each in everything if type(each) is types.FunctionType]


@functools.cache
def _wired_codes(file: str) -> dict[types.CodeType, types.CodeType]:
    """Each code object of the file, and the same with wires."""
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, RecursionError):
        warnings.simplefilter("ignore")
        tree = ast.parse("".join(linecache.getlines(file)))
        plain = compile(tree, file, "exec", dont_inherit=True)
        _add_wires(tree, file)
        wired = _with_function(compile(tree, file, "exec", dont_inherit=True))
        by_place = {_place(code): code for code in handlers.with_nested(wired)}
        return {code: by_place[_place(code)] for code in handlers.with_nested(plain)}
    return {}


def _place(code: types.CodeType) -> tuple[int, str]:
    return code.co_firstlineno, code.co_name


def _add_wires(tree: ast.AST, file: str) -> None:
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        # numba compiles a function's bytecode, and could not compile the wire.
        if any("jit" in ast.unparse(each) for each in function.decorator_list):
            continue
        blocks = [node for node in ast.walk(function) if isinstance(node, ast.Try | ast.With)]
        if blocks:
            lines = {each.tried.start for each in handlers.handlers_at(file, function.lineno)}
            for block in blocks:
                if block.lineno in lines:
                    block.body = [_wire_around(block)]


def _wire_around(block: ast.Try | ast.With) -> ast.stmt:
    wire = cast(ast.Try, ast.parse(_WIRE).body[0])
    for node in ast.walk(wire):
        if hasattr(node, "lineno"):
            vars(node).update(
                lineno=block.lineno, end_lineno=block.lineno, col_offset=0, end_col_offset=0
            )
    wire.body = block.body
    return wire


def _with_function(code: types.CodeType) -> types.CodeType:
    constants = list(code.co_consts)
    for position, constant in enumerate(constants):
        if isinstance(constant, types.CodeType):
            constants[position] = _with_function(constant)
        elif isinstance(constant, str) and constant == _PLACEHOLDER:
            constants[position] = _tripped
    return code.replace(co_consts=tuple(constants))
