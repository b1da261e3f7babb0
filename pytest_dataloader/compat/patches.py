"""Puts stand-ins in place of functions of torch and Python, and contains the taps that fail.

A stand-in takes whatever arguments the original takes, has its name and signature, and pickles as
the original did. In a cell, a tap that raises fails the run. In a command that is only watched, the
first such error makes every tap of the process let go, and the call ends as it would without them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

__tracebackhide__ = True

#: Is given the real function and the call's arguments, and returns the call's result.
Around = Callable[..., Any]

_on_failure: Callable[[Exception], None] | None = None
#: An interpreter that is being taken apart sets this to None, which turns the taps off too.
_is_on = True


def let_go_on_failure(on_failure: Callable[[Exception], None]) -> None:
    """`on_failure` hears of the first error of a tap. It must not raise."""
    global _on_failure
    _on_failure = on_failure


def replace(owner: Any, name: str, value: Any) -> contextlib.ExitStack:
    """Every patch is made here. To undo it, close the result or use that in a `with` statement."""
    undo = contextlib.ExitStack()
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
    return undo


def wrap(owner: Any, name: str, around: Around) -> contextlib.ExitStack:
    """Replaces a function of a module, a class or an object. One that is missing is left out."""
    real = getattr(owner, name, None)
    if real is None:
        return contextlib.ExitStack()
    hook = stand_in(real, around)
    if isinstance(owner, types.ModuleType):
        # pickle looks a function up by these names, and the original may be defined elsewhere.
        hook.__module__, hook.__qualname__ = owner.__name__, name
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    return replace(
        owner, name, staticmethod(hook) if is_static and isinstance(owner, type) else hook
    )


@contextlib.contextmanager
def hooked_below(
    base: type, name: str, around: Around, with_base: bool = False, package: str | None = None
) -> Iterator[None]:
    """Wraps a method in the subclasses of `base`, also in those that are defined later.

    With `package`, the subclasses of any other are left alone.
    """
    hooks: list[Any] = []

    def wrap(kind: type) -> None:
        real = inspect.getattr_static(kind, name, None)
        is_wanted = package in (None, kind.__module__.partition(".")[0])
        if is_wanted and inspect.isfunction(real) and real not in hooks:
            hooks.append(stand_in(real, around))
            undo.enter_context(replace(kind, name, hooks[-1]))

    earlier = vars(base).get("__init_subclass__")

    def on_subclass(kind: type, /, *args: Any, **kwargs: Any) -> None:
        inherited: Any = super(base, kind)
        (earlier.__get__(None, kind) if earlier else inherited.__init_subclass__)(*args, **kwargs)
        attempt(wrap, kind)

    with contextlib.ExitStack() as undo:
        if with_base:
            wrap(base)
        for kind in _subclasses(base):
            wrap(kind)
        undo.enter_context(replace(base, "__init_subclass__", classmethod(on_subclass)))
        yield


def _subclasses(kind: Any) -> Iterator[type]:
    for below in kind.__subclasses__():
        yield below
        yield from _subclasses(below)


@contextlib.contextmanager
def after_imports(modules: Collection[str], act: Callable[[str], object]) -> Iterator[None]:
    """Calls `act` for each module that has been imported, and for the others as they are."""
    for name in modules:
        if name in sys.modules:
            act(name)
    finder: Any = _ImportListener(modules, act)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


class _ImportListener:
    """An import finder that leaves the finding to those behind it."""

    def __init__(self, modules: Collection[str], act: Callable[[str], object]) -> None:
        self._modules, self._act = modules, act

    def find_spec(self, name: str, *args: Any) -> Any:
        if name not in self._modules:
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in behind if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, *args) for each in finders)), None)
        if spec and spec.loader:

            def execute(real: Callable[..., Any], /, module: Any) -> None:
                undo.close()
                real(module)
                self._act(name)

            undo = wrap(spec.loader, "exec_module", execute)
        return spec


def stand_in(real: Callable[..., Any], around: Around) -> Any:
    # Bound now, since a finalizer may call the stand-in after this module has been cleared.
    through = functools.partial(call, around, real)

    def hook(*args: Any, **kwargs: Any) -> Any:
        return through(*args, **kwargs)

    is_builtin = isinstance(real, types.BuiltinFunctionType | _Builtin)
    return functools.update_wrapper(_Builtin(hook) if is_builtin else hook, real)


class _Builtin(functools.partial[Any]):
    """Unlike a Python function, a builtin does not become a method when a class holds it."""

    __qualname__: str

    def __get__(self, instance: Any, owner: type | None = None) -> _Builtin:
        return self

    def __reduce__(self) -> str:
        return self.__qualname__


def call(around: Around, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call through a tap. The real function runs once, whenever the tap fails."""
    if not _is_on:
        return real(*args, **kwargs)
    if _on_failure is None:
        return around(real, *args, **kwargs)
    outcome: dict[str, Any] = {}

    def noting(*args: Any, **kwargs: Any) -> Any:
        try:
            outcome["result"] = real(*args, **kwargs)
        except BaseException as error:
            outcome["error"] = error
            raise
        return outcome["result"]

    try:
        try:
            return around(noting, *args, **kwargs)
        except Exception as error:
            if error is outcome.get("error") or not _let_go(error):
                raise
        if "error" in outcome:
            raise outcome["error"]
        return outcome["result"] if outcome else real(*args, **kwargs)
    finally:
        # An error's traceback holds this frame, so the two would form a cycle.
        outcome.clear()


def attempt(tap: Callable[..., object], /, *args: Any) -> None:
    """Runs a tap that stands in for no call."""
    if not _is_on:
        return
    try:
        tap(*args)
    except Exception as error:
        if not _let_go(error):
            raise


def _let_go(error: Exception) -> bool:
    """False for an error that the caller must see."""
    global _is_on
    if _on_failure is None or _is_from_signal_handler(error):
        return False
    was_on, _is_on = _is_on, False
    # The last finalizers of a process can import nothing, and by then all has been reported.
    if was_on and not sys.is_finalizing():
        _on_failure(error)
    return True


def _is_from_signal_handler(error: Exception) -> bool:
    """A job's handler may raise in the middle of a tap. Its mark is the frame that it is given."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for interrupted, frame in itertools.pairwise(frames):
        code, variables = frame.f_code, frame.f_locals
        # One more name than the arguments takes in `*args`.
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]:
            value = variables.get(name)
            if any(each is interrupted for each in (value if type(value) is tuple else [value])):
                return True
    return False
