"""Turns a culprit's path, such as `dataset.reader.cache`, into what a fix must call it."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

ROOTS = ("dataset", "collate_fn", "worker_init_fn")

_SUBSCRIPTS = r"""(?:\[(?:'[^']*'|"[^"]*"|[^]'"])*\])*"""
_LAST_ATTRIBUTE = re.compile(rf"(.+?)\.(\w+)({_SUBSCRIPTS})")
#: A variable of a closure is named as in `rng (in make.<locals>.collate)`.
_CLOSURE = re.compile(r" \(in [^)]*\)")


class Attribute(NamedTuple):
    holder: str
    name: str
    #: What leads from the attribute to the culprit, as in `[1]['lock']`.
    subscripts: str


def last_attribute(path: str) -> Attribute | None:
    match = _LAST_ATTRIBUTE.fullmatch(path)
    return Attribute(*match.groups()) if match else None


def root_of(path: str) -> str:
    return re.split(r"[.[]", path)[0]


def in_closure(path: str) -> bool:
    return bool(_CLOSURE.search(path))


def is_module_global(attribute: Attribute) -> bool:
    module = sys.modules.get(attribute.holder)
    if root_of(attribute.holder) in ROOTS:
        # Many projects have a module that is called `dataset`.
        return module is not None and attribute.name in vars(module)
    return module is not None or "." not in attribute.holder


def local_name(path: str) -> str:
    """The expression for it in the code that uses it."""
    if in_closure(path):
        return _CLOSURE.sub("", path)
    attribute = last_attribute(path)
    if not attribute:
        return path
    prefix = "" if is_module_global(attribute) else "self."
    return f"{prefix}{attribute.name}{attribute.subscripts}"
