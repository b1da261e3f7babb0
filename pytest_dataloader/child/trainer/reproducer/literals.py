"""Writes objects as the Python that makes them. `extract.py` calls it, in the trainer.

The result is for a person to read, so nothing is pickled into it. A value with no short form as
source raises `Unwritable`, and the controller then tries a draft in another style.
"""

from __future__ import annotations

from typing import Any

from pytest_dataloader.child.trainer.reproducer.definitions import Definitions
from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values import callables, data, instances, resources
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter
from pytest_dataloader.protocol.drafts import Style

#: Deeper state would be unreadable. This also stops at a container that holds itself.
_DEEPEST = 12


class Literals(ValueWriter):
    def __init__(self, definitions: Definitions, style: Style) -> None:
        super().__init__(definitions, style)
        self._depth = 0

    def write(self, value: Any, hint: str = "value") -> str:
        if atom := data.write_atom(self, value, hint):
            return atom
        if id(value) in self.variables:
            return self.variables[id(value)]
        if self._depth > _DEEPEST:
            raise Unwritable("state that is nested too deeply")
        self._depth += 1
        try:
            return (
                data.write_container(self, value, hint)
                or data.write_numeric(self, value, hint)
                or callables.write_callable(self, value)
                or resources.write_resource(self, value)
                or instances.write_instance(self, value, hint)
            )
        finally:
            self._depth -= 1
