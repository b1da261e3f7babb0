"""What the families of values share while they write one draft. Runs in the trainer."""

from __future__ import annotations

import abc
from typing import Any

from pytest_dataloader.features.repro.child.definitions import Definitions
from pytest_dataloader.features.repro.messages import Style


class ValueWriter(abc.ABC):
    def __init__(self, definitions: Definitions, style: Style) -> None:
        self.definitions = definitions
        self.style = style
        #: What must run before the expressions are used.
        self.statements: list[str] = []
        #: The files and folders that the written values name.
        self.paths: list[str] = []
        #: The files that hold the values that are too long for source.
        self.records: list[str] = []
        self.has_new_folder = False
        #: The script's variable for each object, by id, so that a shared object stays shared.
        self.variables: dict[int, str] = {}

    @abc.abstractmethod
    def write(self, value: Any, hint: str = "value") -> str:
        """An expression for the value. `hint` names it in errors, and if it needs a variable."""

    def assign(self, name: str, value: Any) -> None:
        expression = self.write(value, name)
        if expression != name:
            self.statements.append(f"{name} = {expression}")
            self.variables[id(value)] = name

    def imported(self, module: str, name: str | None = None, alias: str | None = None) -> str:
        """Adds the import to the script, and returns the name that it binds."""
        return self.definitions.add_import(module, name, alias)
