"""The code that gives each worker its own file, connection or lock."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import paths

_AS_BEFORE = "...  # make it again, as it was made at first"


def by_holder(culprits: Sequence[str]) -> dict[str, list[paths.Attribute]]:
    """The attributes that lead to these objects. An object that has none is left out."""
    holders: dict[str, list[paths.Attribute]] = {}
    for attribute in filter(None, map(paths.last_attribute, culprits)):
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


def opened_in_each_process(targets: Sequence[str] = ("self.connection",)) -> str:
    return text.code(
        'if getattr(self, "opened_in", None) != os.getpid():',
        *(f"    {target} = {_AS_BEFORE}" for target in targets),
        "    self.opened_in = os.getpid()",
    )


def reopened(files: Sequence[str]) -> list[str]:
    """The fix for files that were open before the fork."""
    parts = []
    for holder, attributes in by_holder(files).items():
        targets = [
            paths.local_name(f"{holder}.{each.name}{each.subscripts}") for each in attributes
        ]
        if paths.is_module_global(attributes[0]):
            names = ", ".join(dict.fromkeys(each.name for each in attributes))
            parts += [
                f"Fix: Open it again in each worker. Put this in {holder}, and pass it as "
                "worker_init_fn:",
                text.code(
                    "def reopen(worker_id):",
                    f"    global {names}",
                    *(f"    {target} = {_AS_BEFORE}" for target in targets),
                ),
            ]
        else:
            parts += [
                f"Fix: Open it again in each worker. Put this before the read, in the class of "
                f"{holder}. If that is a library's, open that whole object again instead:",
                opened_in_each_process(targets),
            ]
    return parts or ["Fix: Open the file inside the function that reads it."]
