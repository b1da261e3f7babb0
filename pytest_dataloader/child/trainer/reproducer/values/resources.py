"""Writes random generators, locks, open files and patterns as source. Runs in the trainer.

The script makes a new one of the same kind. A fault comes from holding such a thing, and seldom
from the state that it is in.
"""

from __future__ import annotations

import io
import os
import random
import re
import threading
from pathlib import PurePath
from typing import Any

import torch

from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.graph import is_a

#: `threading.Lock` and `threading.RLock` may be functions, so the types come from instances.
_LOCKS: dict[type, str] = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


def write_resource(writer: ValueWriter, value: Any) -> str | None:
    if generators.is_generator(value):
        return _generator(writer, value)
    if type(value) in _LOCKS:
        return f"{writer.imported('threading')}.{_LOCKS[type(value)]}()"
    if is_a(value, io.IOBase) and is_a(getattr(value, "name", None), (str, PurePath)):
        return _open_file(writer, value)
    if is_a(value, re.Pattern):
        return f"{writer.imported('re')}.compile({writer.write(value.pattern)}, {value.flags})"
    return None


def _generator(writer: ValueWriter, generator: Any) -> str:
    if is_a(generator, torch.Generator):
        return "torch.Generator()"
    if is_a(generator, random.Random):
        return f"{writer.imported('random')}.Random(0)"
    numpy = writer.imported("numpy", alias="np")
    if hasattr(generator, "bit_generator"):
        return f"{numpy}.random.default_rng(0)"
    return f"{numpy}.random.RandomState(0)"


def _open_file(writer: ValueWriter, file: Any) -> str:
    # Opening a file for writing again could empty it.
    if file.closed or file.writable():
        raise Unwritable("a file that is closed, or open for writing")
    arguments = [writer.write(os.path.abspath(file.name)), repr(file.mode)]
    if is_a(file, io.FileIO):
        arguments.append("buffering=0")
    return f"open({', '.join(arguments)})"
