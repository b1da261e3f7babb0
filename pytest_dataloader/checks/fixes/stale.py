"""What to do about persistent workers that never see an attribute change."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.protocol.samples import Shareable

#: With more attributes than this, the code for sharing them is longer than it is worth.
_MOST_SHARED = 4
#: How a value of each form is read back from the shared tensor.
_READERS = {
    "number": "{}.item()",
    "list": "{}.tolist()  # a copy: to change it, assign a whole list",
    "tuple": "tuple({}.tolist())",
    "array": "{}.numpy()  # an array, which may be changed in place",
    "tensor": "{}",
}


def for_attributes(paths: list[str], shareable: dict[str, Shareable]) -> list[str]:
    fix = "Fix: Set persistent_workers=False, so that each epoch's workers get a new copy."
    if any(path not in shareable for path in paths):
        return [f"{fix} Shared memory cannot carry this change: it holds numbers of a fixed shape."]
    if len(paths) > _MOST_SHARED:
        return [fix]
    parts = [f"{fix} Or keep what changes in shared memory, with a first value set in __init__."]
    for name, value in dict.fromkeys((path.rpartition(".")[2], shareable[path]) for path in paths):
        parts += [f"Add this to {value.holder_class}, or to a subclass:", _property(name, value)]
    return parts


def _property(name: str, value: Shareable) -> str:
    """A property leaves the code that reads and sets the attribute as it is."""
    shared = f"self._shared_{name}"
    source = "np.array(value)" if value.form == "array" else "value"
    dtype = ", dtype=torch.float64" if value.floats else ""
    return text.code(
        "@property",
        f"def {name}(self):",
        f"    return {_READERS[value.form].format(shared)}",
        "",
        f"@{name}.setter",
        f"def {name}(self, value):",
        f"    new = torch.as_tensor({source}{dtype})",
        f'    if not hasattr(self, "_shared_{name}"):',
        f"        {shared} = new.clone().share_memory_()",
        f"    old = {shared}",
        '    assert (new.shape, new.dtype) == (old.shape, old.dtype), "it no longer fits"',
        "    old.copy_(new)",
    )
