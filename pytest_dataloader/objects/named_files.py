"""Finds the files that an error points to, by its own words and by the values in its frames.

It is called in the process where the error was raised, and runs none of the user's code. The
failing functions' source says which values matter: `self.paths[index]` is looked up as Python
would, so that one file of a long list is named and the others are not.
"""

from __future__ import annotations

import ast
import inspect
import io
import operator
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pytest_dataloader.compat.opened_files import as_path
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.graph import attributes, is_a, is_array
from pytest_dataloader.objects.handlers import is_store, lines_of, syntax_at

_READS = re.compile("read|load|open|decode|file", re.IGNORECASE)
#: OpenCV gives None for a missing file, where other readers raise an error that names it.
_IS_SILENT_IF_MISSING = "imread"
#: A word with an extension, which is how a file stands in a message.
_FILE_NAME = re.compile(r"""[^\s'"`=,;()<>\[\]{}]*\.\w+""")
#: These bound the work for one error.
_MOST_WORDS, _MOST_FRAMES, _MOST_CAUSES, _LARGEST_RECORD = 16, 24, 4, 64


class Named(NamedTuple):
    #: The error's own words or fields name these.
    said: list[str]
    #: The failing functions have given these to a reader.
    read: list[str]
    #: Their variables hold these.
    held: list[str]
    #: The dataset itself holds these, for all its records.
    shared: list[str]


def named_by(error: BaseException, variables: Mapping[str, Any] | None, opened: list[str]) -> Named:
    """`variables` stand for those of the traceback's first frame."""
    named = Named([], [], [], [])
    for each in _chain(error):
        frames = list(traceback.walk_tb(each.__traceback__))
        for frame, line in frames[-_MOST_FRAMES:]:
            # Reading the variables of our own frames would tie the error into a cycle with them.
            if origin_of(frame.f_code.co_filename) == "plugin":
                continue
            is_first = error.__traceback__ and frame is error.__traceback__.tb_frame
            own = variables if variables and is_first else frame.f_locals
            if own is not frame.f_globals:
                _add_from_frame(named, syntax_at(frame.f_code.co_filename, line or 0), line, own)
    known = [*opened, *named.read, *named.held, *_existing(named.shared)]
    for each in _chain(error):
        named.said.extend(_said_by(each, known))
    return named


def consumer_of_generator() -> Frame | None:
    """The line that has resumed the innermost of the running generators."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_flags & inspect.CO_GENERATOR and (caller := frame.f_back):
            return Frame(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
    return None


def is_in_loop(error: BaseException, head: Frame) -> bool:
    """Whether it was raised for the item that the `for` loop at this line has just been given."""
    syntax = syntax_at(head.file, head.line)
    loops = (node for node in ast.walk(syntax) if isinstance(node, ast.For)) if syntax else ()
    loop = next((each for each in loops if each.iter.lineno == head.line), None)
    if loop is None:
        return False
    # A loop that buffers its items, or draws from several sources, mixes their files.
    source = ast.unparse(loop)
    if f".append({ast.unparse(loop.target)})" in source or "zip(" in ast.unparse(loop.iter):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    body = lines_of(loop.body)
    return any(frame.f_code.co_filename == head.file and line in body for frame, line in frames)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error that was only being handled meanwhile may be about any other file."""
    for _ in range(_MOST_CAUSES):
        if error is not None:
            yield error
            # A group's members are separate faults, and the first is the one that is named.
            members = getattr(error, "exceptions", None) if _is_group(error) else None
            error = members[0] if members else error.__cause__


def _is_group(error: BaseException) -> bool:
    return any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)


def _said_by(error: BaseException, known: list[str]) -> list[str]:
    if isinstance(error, OSError) and (path := as_path(error.filename)):
        return [path]
    message = " ".join(filter(None, (e if type(e) is str else as_path(e) for e in error.args)))
    words = _FILE_NAME.findall(message[:4096])[:_MOST_WORDS]
    # A name with a space in it is several words, and a message may leave out the folder.
    quoted = [file for file in known if " " in file and file in message]
    by_name = [file for file in known if os.path.basename(file) in words]
    return _existing(words) + quoted or by_name


def _add_from_frame(
    named: Named, syntax: ast.FunctionDef | None, line: int, variables: Mapping[str, Any]
) -> None:
    nodes: list[Any] = list(ast.walk(syntax)) if syntax else []
    # What a finished loop has left in its variables belongs to its last turn, which went well.
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    finished = (node for loop in loops if lines_of([loop]).stop <= line for node in ast.walk(loop))
    stale = {node.id for node in finished if is_store(node)}
    variables = {name: value for name, value in variables.items() if name not in stale}
    for node in nodes:
        if isinstance(node, ast.Call) and node.lineno <= line and node.args:
            _add_argument(named, node, variables)
        elif isinstance(node, ast.Subscript) and node.lineno <= line:
            named.held.extend(_existing([_value_of(node, variables)]))
    for value in variables.values():
        # A dict with one file describes a record, and one with several may be a table of all.
        is_record = type(value) is dict and len(value) <= _LARGEST_RECORD
        files = set(_existing(value.values() if is_record else [value]))
        if len(files) == 1:
            named.held.extend(files)
    named.shared.extend(filter(None, map(_path_of, attributes(variables.get("self")).values())))


def _add_argument(named: Named, call: ast.Call, variables: Mapping[str, Any]) -> None:
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    argument = call.args[0]
    is_shared = isinstance(argument, ast.Attribute) and ast.unparse(argument.value) == "self"
    if is_shared or isinstance(argument, ast.Constant) or not _READS.search(function):
        return
    path = _path_of(_value_of(argument, variables))
    if path and (function == _IS_SILENT_IF_MISSING or os.path.isfile(path)):
        named.read.append(path)


def _path_of(value: Any) -> str | None:
    if type(value) in (io.TextIOWrapper, io.BufferedReader, io.FileIO):
        try:
            value = None if value.closed else value.name
        except (AttributeError, ValueError):
            # It wraps a stream that has no name, or it has been detached.
            return None
    return as_path(value)


def _existing(values: Iterable[Any]) -> list[str]:
    return [path for path in map(_path_of, values) if path and os.path.isfile(path)]


def _value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """None where that would take more than looking into builtin containers and joining paths."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(owner, name):
            return attributes(_value_of(owner, variables)).get(name)
        case ast.Subscript(container, key):
            return _item_of(_value_of(container, variables), _value_of(key, variables))
        case ast.Call(ast.Name("str") | ast.Attribute(attr="fspath"), [inner]):
            return as_path(_value_of(inner, variables))
        case ast.Call(ast.Attribute(ast.Attribute(attr="path"), "join"), parts) if parts:
            return _joined(parts, variables)
        case ast.BinOp(folder, ast.Div(), name):
            return _joined([folder, name], variables)
    return None


def _joined(parts: list[ast.expr], variables: Mapping[str, Any]) -> str | None:
    paths: list[Any] = [as_path(_value_of(part, variables)) for part in parts]
    return None if None in paths else os.path.join(*paths)


def _item_of(container: Any, key: Any) -> Any:
    if is_array(key) and key.shape == () and key.dtype.kind in "iu":
        key = operator.index(key)
    if is_a(container, dict) and type(key) in (int, str):
        return dict.get(container, key)
    if type(container) in (list, tuple) and type(key) is int:
        return container[key] if -len(container) <= key < len(container) else None
    return None
