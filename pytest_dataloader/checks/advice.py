"""Code that several fixes print, and the names by which it must call the user's objects."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from pytest_dataloader.checks import text

_AS_BEFORE = "...  # make it again, as it was made at first"
ROOTS = ("dataset", "collate_fn", "worker_init_fn")
#: The rest of the holders are mended in the same way, so their code would only bury the evidence.
_MOST_HOLDERS = 4
_SUBSCRIPTS = r"""(?:\[(?:'[^']*'|"[^"]*"|[^]'"])*\])*"""
_LAST_ATTRIBUTE = re.compile(rf"(.+?)\.(\w+)({_SUBSCRIPTS})")
#: A variable of a closure is named as in `rng (in make.<locals>.collate)`.
_CLOSURE = re.compile(r" \(in [^)]*\)")


def by_holder(culprits: Sequence[str]) -> dict[str, list[Attribute]]:
    """The attributes that lead to these objects. An object that has none is left out."""
    holders: dict[str, list[Attribute]] = {}
    for attribute in filter(None, map(last_attribute, culprits)):
        holders.setdefault(attribute.holder, []).append(attribute)
    return holders


def left_out_of_pickle(makers: dict[str, str]) -> str:
    """Methods that drop these attributes from a pickle, and make each again on first use."""
    lines = []
    for name, maker in makers.items():
        lines += ["@functools.cached_property", f"def {name}(self):", f"    return {maker}", ""]
    return text.code(
        *lines,
        "def __getstate__(self):",
        f"    left_out = {list(makers)}",
        "    return {name: value for name, value in vars(self).items() if name not in left_out}",
    )


def made_again(names: Sequence[str]) -> str:
    return left_out_of_pickle(dict.fromkeys(names, _AS_BEFORE))


def made_in_worker(culprits: Sequence[str]) -> str:
    parts = [
        "Leave it out of the pickle, and make it again in the worker on first use. If the "
        "class named here is a library's, do this for the attribute of yours that leads to it."
    ]
    holders = by_holder(culprits)
    for holder, attributes in list(holders.items())[:_MOST_HOLDERS]:
        whole = dict.fromkeys(each.name for each in attributes if each.subscripts)
        note = f", where all of {', '.join(whole)} must be made again" if whole else ""
        parts.append(f"Add this to the class of {holder}{note}:")
        parts.append(made_again([each.name for each in attributes]))
    if len(holders) > _MOST_HOLDERS:
        parts.append("Do the same in the other classes.")
    return text.fix(*parts)


def opened_in_each_process(targets: Sequence[str]) -> str:
    return text.code(
        'if getattr(self, "opened_in", None) != os.getpid():',
        *(f"    {target} = {_AS_BEFORE}" for target in targets),
        "    self.opened_in = os.getpid()",
    )


def reopened(files: Sequence[str]) -> list[str]:
    """The fix for files that were open before the fork."""
    parts = []
    for holder, attributes in by_holder(files).items():
        targets = [local_name(f"{holder}.{each.name}{each.subscripts}") for each in attributes]
        if is_module_global(attributes[0]):
            names = ", ".join(dict.fromkeys(each.name for each in attributes))
            parts += [
                text.fix(
                    f"Open it again in each worker. Put this in {holder}, and pass it as "
                    "worker_init_fn:",
                    text.code(
                        "def reopen(worker_id):",
                        f"    global {names}",
                        *(f"    {target} = {_AS_BEFORE}" for target in targets),
                    ),
                ),
            ]
        else:
            parts += [
                text.fix(
                    f"Open it again in each worker. Put this before the read, in the class of "
                    f"{holder}. If that is a library's, open that whole object again instead:",
                    opened_in_each_process(targets),
                ),
            ]
    return parts or ["Open the file inside the function that reads it."]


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
