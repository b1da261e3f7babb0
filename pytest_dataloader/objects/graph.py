"""Walks the user's objects without running their code, naming each by an expression.

Any process may call it, also in the middle of the user's loading. Looking must change nothing, so
objects are read through their base classes, past any property or overridden method. The one
exception is `safe_repr`, which calls `__repr__`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import reprlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_dataloader.model.origins import origin_of

#: Transforms and sub-datasets sit in short containers. A long one holds data.
_MOST_ITEMS = 64
#: These bound a walk's time, since a dataset may lead to a whole model or framework.
_MOST_OBJECTS = 5000
_DEEPEST = 14
ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
_NOT_WALKED = (*ATOMS, type, types.ModuleType)
#: An object, after its expression or the last step of that.
Edge = tuple[str, Any]


def is_a(value: Any, kind: type | tuple[type, ...]) -> bool:
    """`isinstance` that a proxy's `__class__` cannot fool, and that runs none of its code."""
    return issubclass(type(value), kind)


def is_tensor(value: Any) -> bool:
    return is_a(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, (numpy.ndarray, numpy.generic))


def safe_repr(value: Any, limit: int = 60) -> str:
    """At most `limit` characters. A repr that fits is given exactly."""
    try:
        text = BoundedRepr(limit).repr(value)
    except Exception:
        text = f"<{type(value).__name__}>"
    if len(text) <= limit:
        return text
    return text[: limit - len("...")] + "..."


def type_name(value: Any) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else qualified(kind)


def qualified(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def attributes(value: Any) -> dict[str, Any]:
    """The instance's own attributes, from its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found[name] = member.__get__(value)
    return {name: item for name, item in found.items() if isinstance(name, str)}


def edges(value: Any, items: int | None = _MOST_ITEMS) -> Iterator[Edge]:
    """What the value holds, each with the text to append to the value's expression."""
    if is_a(value, _NOT_WALKED):
        return
    if is_a(value, types.MethodType):
        yield ".__self__", value.__self__
        return
    if is_a(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    if is_a(value, collections.defaultdict):
        yield ".default_factory", value.default_factory
    if is_a(value, dict):
        for key, item in itertools.islice(dict.items(value), items):
            yield f"[{safe_repr(key)}]", item
    for kind in (list, tuple, collections.deque):
        if is_a(value, kind):
            for position, item in enumerate(itertools.islice(kind.__iter__(value), items)):
                yield f"[{position}]", item
    own = attributes(value)
    if is_a(value, sys.modules["torch"].nn.Module):
        # torch keeps a module's children apart, but users reach them as attributes or by index.
        for name, child in own.pop("_modules", {}).items():
            yield f"[{name}]" if name.isdigit() else f".{name}", child
    yield from ((f".{name}", item) for name, item in own.items())


@functools.lru_cache(maxsize=512)
def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file) and origin_of(str(file)) == "user"


def functions_of(value: Any) -> list[types.FunctionType]:
    """The value itself if it is a function, and the methods that the user's classes give it."""
    found = [value]
    for kind in type(value).__mro__[:-1]:
        if is_users(kind):
            found += vars(kind).values()
    wrappers = (types.MethodType, staticmethod, classmethod)
    found = [each.__func__ if type(each) in wrappers else each for each in found]
    return [each for each in found if is_a(each, types.FunctionType)]


def _used_by_code(path: str, value: Any) -> Iterator[Edge]:
    """Class attributes, closures and globals: state that is the user's but no instance's."""
    functions = [value.__func__ if is_a(value, types.MethodType) else value]
    for kind in type(value).__mro__[:-1]:
        is_own = is_users(kind)
        for name, member in vars(kind).items():
            if is_a(member, types.FunctionType):
                if is_own:
                    functions.append(member)
            # A library may keep a generator on its class, as MONAI does.
            elif is_own or "Random" in type(member).__name__:
                if not name.startswith("_") and name not in attributes(value):
                    yield f"{path}.{name}", member
    for function in functions:
        if is_a(function, types.FunctionType):
            yield from _used_by_function(function)


def _used_by_function(function: types.FunctionType) -> Iterator[Edge]:
    code = function.__code__
    if origin_of(code.co_filename) != "user":
        return
    for name in code.co_names:
        if name in function.__globals__:
            yield f"{function.__module__}.{name}", function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        # The cell is empty if its variable has not been assigned.
        with contextlib.suppress(ValueError):
            yield f"{name} (in {function.__qualname__})", cell.cell_contents


def walk(
    roots: Mapping[str, Any], *, code: bool = False, stop: Callable[[Any], bool] = lambda _: False
) -> Iterator[Edge]:
    """Each object once, nearest first, within bounds. `stop` marks objects not to look inside."""
    queue = collections.deque((path, value, 0) for path, value in roots.items())
    # The objects are kept alive, so that no id is used twice.
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, depth = queue.popleft()
        if id(value) in seen or is_a(value, _NOT_WALKED):
            continue
        seen[id(value)] = value
        yield path, value
        if depth >= _DEEPEST or stop(value) or is_tensor(value) or is_array(value):
            continue
        queue.extend((path + step, item, depth + 1) for step, item in edges(value))
        if code and type(value) not in (dict, list, tuple):
            queue.extend((name, item, depth + 1) for name, item in _used_by_code(path, value))


# The start of a container's repr, at a cost that does not grow with the container.
#
# A short repr must come out exactly as `repr` gives it,
# because it becomes part of paths such as `sample['x']`.


class BoundedRepr(reprlib.Repr):
    """Agrees with `repr` in at least the first `length` characters. Each is good for one use."""

    def __init__(self, length: int) -> None:
        super().__init__()
        # Each value takes a character or more, so those beyond this many would be cut off anyway.
        self._values_left = length
        self.maxlevel = self.maxlist = self.maxtuple = self.maxdict = self.maxset = length

    def repr1(self, x: Any, level: int) -> str:
        if self._values_left <= 0:
            return "..."
        self._values_left -= 1
        # reprlib goes by the type's name, and cuts the middle out of what is not a container.
        if type(x) in (list, tuple, dict, set, frozenset) and x:
            return super().repr1(x, level)
        return repr(x)

    # reprlib's own three would sort the whole container, which also runs the items' `__lt__`.

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        pairs = [
            f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}"
            for key, item in itertools.islice(x.items(), self.maxdict)
        ]
        return "{" + ", ".join(pairs) + "}"

    def repr_set(self, x: set[Any] | frozenset[Any], level: int) -> str:
        items = [self.repr1(item, level - 1) for item in itertools.islice(x, self.maxset)]
        return "{" + ", ".join(items) + "}"

    def repr_frozenset(self, x: frozenset[Any], level: int) -> str:
        return f"frozenset({self.repr_set(x, level)})"
