"""The top of a script: the user's definitions, with all that they name, and the imports.

`extract.py` makes one `Definitions` for each draft, in the trainer. The user's modules are merged
into the script's one namespace, so a name must mean the same object in all of them. A definition
always comes after those that it needs.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import sys
import types
from typing import Any

from pytest_dataloader.features.repro.child import syntax
from pytest_dataloader.features.repro.child.syntax import Namespace, Unwritable

#: A script must run where neither pytest nor this plugin is installed.
_NOT_FOR_SCRIPTS = ("pytest", "_pytest", "pytest_dataloader")
#: Test files import pytest, so their code is copied in every style.
_TEST_FILE = re.compile(r"test_|conftest|.*_test\.py")
_POSTPONED_ANNOTATIONS = "from __future__ import annotations"


class Definitions:
    """With `copy` off, the user's modules are imported where they can be."""

    def __init__(self, copy: bool) -> None:
        self._copy = copy
        self.imports: set[str] = set()
        #: The copied names, by file.
        self.copied: dict[str, list[str]] = {}
        #: The folders that the imports need on the path.
        self.folders: set[str] = set()
        self._blocks: list[str] = []
        #: The id of the object that each of the script's names stands for.
        self._owners: dict[str, int] = {}
        #: The file and line of each statement that has been copied.
        self._copied_statements: set[tuple[str, int]] = set()

    @property
    def names(self) -> set[str]:
        return set(self._owners)

    def text(self) -> str:
        """Puts two blank lines around definitions, and none between assignments."""
        text, was_definition = "", False
        for block in self._blocks:
            is_definition = block.startswith(("def ", "async ", "class ", "@"))
            if is_definition or was_definition:
                text += "\n\n"
            text += f"\n{block}"
            was_definition = is_definition
        return text.strip()

    def add_import(self, module: str, name: str | None = None, alias: str | None = None) -> str:
        """Returns the name that the import binds."""
        if module.partition(".")[0] in _NOT_FOR_SCRIPTS:
            raise Unwritable(f"code that uses {module}")
        line = f"from {module} import {name}" if name else f"import {module}"
        if alias and alias != name:
            line += f" as {alias}"
        self.imports.add(line)
        return alias or name or module

    def need(self, namespace: Namespace, name: str) -> None:
        """Makes a module's global available under its own name."""
        if name not in namespace or name.startswith("__"):
            return
        if not self._claim(name, namespace[name]):
            return
        if self._arrange_import(namespace):
            self.add_import(namespace["__name__"], name)
        else:
            self._copy_global(namespace, name)

    def adopt(
        self, node: ast.AST, text: str, namespace: Namespace, local: tuple[str, ...] = ()
    ) -> str:
        """Brings in what this code names, and returns its text for the script."""
        for name in dict.fromkeys(syntax.names_read(node)):
            if name in local:
                continue
            value = namespace.get(name)
            if name == "__file__":
                text = self._with_own_file(text, namespace[name])
            elif isinstance(value, types.ModuleType) and not self._arrange_import(vars(value)):
                text = self._copy_members(value, name, text)
            else:
                self.need(namespace, name)
        return text

    def _with_own_file(self, text: str, file: str) -> str:
        """Code that finds its data beside its own file must not look beside the script."""
        # The other kind of quote may enclose an f-string that holds the name.
        quote = '"' if re.search(r"f'[^'\n]*__file__", text) else "'"
        escaped = ascii(file)[1:-1].replace("\\'", "'").replace(quote, f"\\{quote}")
        path = f"{self.add_import('os')}.path.abspath({quote}{escaped}{quote})"
        return re.sub(r"(?<![\w.\"'])__file__\b", lambda _: path, text)

    def _claim(self, name: str, value: Any) -> bool:
        """False if the script has the name already."""
        if name not in self._owners:
            self._owners[name] = id(value)
            return True
        if self._owners[name] != id(value):
            raise Unwritable(f"two things called {name}")
        return False

    def _arrange_import(self, namespace: Namespace) -> bool:
        """Notes the folder that importing this module needs. False if it must be copied."""
        file = syntax.users_file(namespace)
        if not file:
            return True
        module = namespace.get("__name__", "__main__")
        if self._copy or module == "__main__" or _TEST_FILE.match(os.path.basename(file)):
            return False
        self.folders.add(_import_root(module, file))
        return True

    def _copy_global(self, namespace: Namespace, name: str) -> None:
        file = namespace["__file__"]
        body = syntax.tree_of(file).body
        # Only a docstring can come before this import.
        if any(ast.unparse(node) == _POSTPONED_ANNOTATIONS for node in body[:2]):
            self.imports.add(_POSTPONED_ANNOTATIONS)
        statements = [node for node in body if name in syntax.names_changed(node)]
        imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
        if imports:
            for node in imports:
                self._follow_import(node, name, namespace)
        elif statements:
            for statement in statements:
                self._copy_statement(statement, file, namespace)
            self.copied.setdefault(os.path.basename(file), []).append(name)
        else:
            self._follow_star_import(name, namespace)

    def _copy_statement(self, node: ast.stmt, file: str, namespace: Namespace) -> None:
        if (file, node.lineno) in self._copied_statements:
            return
        self._copied_statements.add((file, node.lineno))
        text = self.adopt(node, syntax.source_of(node, file), namespace)
        self._blocks.append(text)

    def _copy_members(self, module: types.ModuleType, name: str, text: str) -> str:
        """Copies the members that the text uses, and turns `module.member` into `member`."""
        pattern = rf"(?<![\w.]){name}\.(\w+)"
        for member in re.findall(pattern, text):
            self.need(vars(module), member)
        text = re.sub(pattern, r"\1", text)
        if name in syntax.names_read(ast.parse(text)):
            raise Unwritable(f"the module {name}, used as a whole")
        return text

    def _follow_import(
        self, node: ast.Import | ast.ImportFrom, name: str, namespace: Namespace
    ) -> None:
        for alias in node.names:
            if syntax.name_bound_by(alias) != name:
                continue
            if isinstance(node, ast.ImportFrom):
                module, member = _module_of(node, namespace), alias.name
            else:
                module, member = alias.name, None
            home = vars(sys.modules[module])
            if self._arrange_import(home):
                self.add_import(module, member, alias.asname)
                continue
            if not member or isinstance(namespace[name], types.ModuleType):
                raise Unwritable(f"the module {name}, used as a whole")
            # The module that defines it must be free to claim the name.
            del self._owners[name]
            self.need(home, member)
            if alias.asname and self._claim(name, namespace[name]):
                self._blocks.append(f"{name} = {member}")

    def _follow_star_import(self, name: str, namespace: Namespace) -> None:
        for node in syntax.tree_of(namespace["__file__"]).body:
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                home = vars(sys.modules[_module_of(node, namespace)])
                if name in home and home[name] is namespace[name]:
                    del self._owners[name]
                    self.need(home, name)
                    return
        raise Unwritable(f"{name} in {os.path.basename(namespace['__file__'])}")


def _module_of(node: ast.ImportFrom, namespace: Namespace) -> str:
    relative = "." * node.level + (node.module or "")
    return importlib.util.resolve_name(relative, namespace.get("__package__"))


def _import_root(module: str, file: str) -> str:
    """The folder that must be on the path for the module to be found in this file."""
    levels = len(module.split("."))
    if file.endswith("__init__.py"):
        levels += 1
    return os.sep.join(file.split(os.sep)[:-levels])
