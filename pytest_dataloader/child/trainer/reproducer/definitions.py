"""Copies the user's definitions as source, with all that they name. Runs in the trainer."""

from __future__ import annotations

import ast
import functools
import importlib.util
import linecache
import os
import re
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.model.origins import origin_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NOT_FOR_SCRIPTS = ("pytest", "_pytest", "pytest_dataloader")
Namespace = dict[str, Any]


class Unwritable(Exception):
    """Something has no form as readable source. The message says what."""


@functools.cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        raise Unwritable(f"the source of {os.path.basename(file)}") from None


def _first_line(node: ast.AST) -> int:
    return int(min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]))  # type: ignore[union-attr]


def source_of(node: ast.stmt, file: str) -> str:
    lines = linecache.getlines(file)[_first_line(node) - 1 : node.end_lineno]
    text = textwrap.dedent("".join(lines)).rstrip()
    # A statement that shares a line, or a string that defeats dedenting.
    return text if not text[0].isspace() and ";" not in lines[0] else ast.unparse(node)


def file_of(namespace: Namespace) -> str | None:
    """None unless the module is the user's own."""
    file = namespace.get("__file__")
    return (
        file
        if isinstance(file, str) and file.endswith(".py") and origin_of(file) == "user"
        else None
    )


def namespace_of(value: Any) -> Namespace:
    if isinstance(value, types.FunctionType):
        return value.__globals__
    return vars(sys.modules.get(getattr(value, "__module__", ""), sys))


def local_definition(value: Any) -> tuple[ast.AST, str]:
    """The node and the file of a lambda, a nested function or a nested class."""
    file = file_of(namespace_of(value))
    code = getattr(value, "__code__", None)
    for node in ast.walk(_tree(file)) if file else ():
        if code and isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            # Several may share a line.
            words = {
                getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)
            }
            constants = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
            numbers = [
                c for c in code.co_consts if type(c) in (int, float) and abs(c) not in constants
            ]
            arguments = [each.arg for each in node.args.args] == list(
                code.co_varnames[: code.co_argcount]
            )
            found = node.lineno == code.co_firstlineno and arguments and set(code.co_names) <= words
            found = found and (not numbers or len(constants) > 1)
        else:
            found = isinstance(node, _DEFINITIONS) and node.name == value.__name__
            found = found and (not code or _first_line(node) == code.co_firstlineno)
        if found and file:
            return node, file
    raise Unwritable(f"the source of {value.__qualname__}")


def names_in(node: ast.AST) -> list[str]:
    """The names that the code reads from outside itself, near enough."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        inside = list(ast.walk(node))
        own = {each.arg for each in inside if isinstance(each, ast.arg)}
        own |= {e.id for e in inside if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
        own -= {name for each in inside if isinstance(each, ast.Global) for name in each.names}
        outside = [*node.args.defaults, *getattr(node, "decorator_list", [])]
        free = [each.id for each in inside if isinstance(each, ast.Name) and each.id not in own]
        return [*free, *(name for each in outside for name in names_in(each))]
    if isinstance(node, ast.Name):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in names_in(child)]


def _targets(node: ast.AST) -> Iterator[str]:
    """The names that a top-level statement binds or changes."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute | ast.Subscript | ast.Starred | ast.Expr):
        yield from _targets(node.value)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        yield from _targets(node.func)
    elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
        for field in ("targets", "target", "elts", "body", "orelse"):
            children = getattr(node, field, [])
            for child in children if isinstance(children, list) else [children]:
                yield from _targets(child)


def _module_of(node: ast.ImportFrom, namespace: Namespace) -> str:
    relative = "." * node.level + (node.module or "")
    return importlib.util.resolve_name(relative, namespace.get("__package__"))


class Definitions:
    """The top of a script. With `copy` off, the user's modules are imported where they can be."""

    def __init__(self, copy: bool) -> None:
        self._copy = copy
        self.imports: set[str] = set()
        #: The copied names, by file.
        self.copied: dict[str, list[str]] = {}
        #: The folders that the imports need on the path.
        self.folders: set[str] = set()
        self._blocks: list[str] = []
        self._owners: dict[str, int] = {}
        self._done: set[tuple[str, int]] = set()

    @property
    def names(self) -> set[str]:
        return set(self._owners)

    def text(self) -> str:
        """Two blank lines around definitions, and none between assignments."""
        joined, was_big = "", False
        for block in self._blocks:
            is_big = block.startswith(("def ", "async ", "class ", "@"))
            joined += ("\n\n\n" if is_big or was_big else "\n") + block
            was_big = is_big
        return joined.strip()

    def add_import(self, module: str, name: str | None = None, alias: str | None = None) -> str:
        if module.partition(".")[0] in _NOT_FOR_SCRIPTS:
            raise Unwritable(f"code that uses {module}")
        line = f"from {module} import {name}" if name else f"import {module}"
        self.imports.add(f"{line} as {alias}" if alias and alias != name else line)
        return alias or name or module

    def _claim(self, name: str, value: Any) -> bool:
        """False if the name is already there."""
        if name in self._owners and self._owners[name] != id(value):
            raise Unwritable(f"two things called {name}")
        is_new, self._owners[name] = name not in self._owners, id(value)
        return is_new

    def _imports_instead(self, namespace: Namespace) -> bool:
        file, name = file_of(namespace), namespace.get("__name__", "__main__")
        if not file:
            return True
        is_test = re.match(r"test_|conftest|.*_test\.py", os.path.basename(file))
        if self._copy or is_test or name == "__main__":
            return False
        levels = name.count(".") + 1 + file.endswith("__init__.py")
        self.folders.add(os.sep.join(file.split(os.sep)[:-levels]))
        return True

    def need(self, namespace: Namespace, name: str) -> None:
        """Makes a module's global available under its own name."""
        if name not in namespace or name.startswith("__") or not self._claim(name, namespace[name]):
            return
        if self._imports_instead(namespace):
            self.add_import(namespace["__name__"], name)
            return
        file = namespace["__file__"]
        statements = [node for node in _tree(file).body if name in _targets(node)]
        if any(
            ast.unparse(node) == "from __future__ import annotations"
            for node in _tree(file).body[:2]
        ):
            self.imports.add("from __future__ import annotations")
        imported = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
        for each in imported:
            self._follow(each, name, namespace)
        if not statements:
            self._follow_star(name, namespace)
            return
        for node in statements if not imported else ():
            if (file, node.lineno) not in self._done:
                self._done.add((file, node.lineno))
                self._blocks.append(self.adopt(node, source_of(node, file), namespace))
        if not imported:
            self.copied.setdefault(os.path.basename(file), []).append(name)

    def _follow_star(self, name: str, namespace: Namespace) -> None:
        for node in _tree(namespace["__file__"]).body:
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                home = vars(sys.modules[_module_of(node, namespace)])
                if name in home and home[name] is namespace[name]:
                    del self._owners[name]
                    self.need(home, name)
                    return
        raise Unwritable(f"{name} in {os.path.basename(namespace['__file__'])}")

    def _follow(self, node: ast.Import | ast.ImportFrom, name: str, namespace: Namespace) -> None:
        for alias in node.names:
            if name != (alias.asname or alias.name.partition(".")[0]):
                continue
            module = _module_of(node, namespace) if isinstance(node, ast.ImportFrom) else alias.name
            home = vars(sys.modules[module])
            if self._imports_instead(home):
                self.add_import(
                    module, alias.name if isinstance(node, ast.ImportFrom) else None, alias.asname
                )
            elif isinstance(node, ast.Import) or isinstance(namespace[name], types.ModuleType):
                raise Unwritable(f"the module {name}, used as a whole")
            else:
                self._owners.pop(name)
                self.need(home, alias.name)
                if alias.asname and self._claim(name, namespace[name]):
                    self._blocks.append(f"{name} = {alias.name}")

    def adopt(
        self, node: ast.AST, text: str, namespace: Namespace, local: tuple[str, ...] = ()
    ) -> str:
        """Brings in what this code names, and returns its text for the script."""
        for name in dict.fromkeys(names_in(node)):
            value = None if name in local else namespace.get(name)
            if isinstance(value, types.ModuleType) and not self._imports_instead(vars(value)):
                # The module's members are copied, so `module.member` becomes `member`.
                pattern = rf"(?<![\w.]){name}\.(\w+)"
                for member in re.findall(pattern, text):
                    self.need(vars(value), member)
                text = re.sub(pattern, r"\1", text)
                if name in names_in(ast.parse(text)):
                    raise Unwritable(f"the module {name}, used as a whole")
            elif name not in local:
                self.need(namespace, name)
        return text
