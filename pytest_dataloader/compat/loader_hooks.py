"""Changes that loaders do not offer: wrapping their methods, and taking their workers away."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from pytest_dataloader import hookspecs
from pytest_dataloader.compat import patches, torch_internals
from pytest_dataloader.model import changes

__tracebackhide__ = True
#: Is given the loader and a function that makes the real call, and returns the call's result.
Around = Callable[[Any, Callable[[], Any]], Any]


@changes.tap(
    "Loaders of every class are noticed where a script, a test or a constructor iterates them.",
    test="test_every_subclass_is_seen",
)
def hooked(name: str, around: Around) -> contextlib.AbstractContextManager[None]:
    """Wraps a method in `DataLoader` and in its subclasses, also those that are defined later."""

    def hook(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loader = args[0] if args else kwargs.get("self")
        return around(loader, functools.partial(real, *args, **kwargs))

    return patches.hooked_below(DataLoader, name, hook, with_base=True)


@changes.tap(
    "Loaders of the classes that plugins name are noticed where a script or a test iterates them.",
    test="test_a_scripts_loader_of_a_named_class_is_checked",
    blind_spot="One that another thread iterates, or whose `__iter__` is the user's, is not seen.",
)
@contextlib.contextmanager
def hooked_foreign(name: str, around: Around) -> Iterator[None]:
    """As `hooked`, for loaders that are not torch's. Of a pipeline, only the last stage is seen."""
    answers = hookspecs.hooks().pytest_dataloader_loader_classes()
    classes = [each.partition(":")[::2] for answer in answers for each in answer]

    def hook(package: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(real, *args, **kwargs)
        return call() if _is_inner_stage(package) else around(args[0], call)

    def hook_classes_of(module: str) -> None:
        package = module.partition(".")[0]
        bases = (getattr(sys.modules[module], kind, None) for own, kind in classes if own == module)
        own_hook = functools.partial(hook, package)
        for base in filter(None, bases):
            # cloudpickle sends a script's own subclass by value, and could not send our hook.
            hooks.enter_context(patches.hooked_below(base, name, own_hook, True, package))

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(patches.after_imports(dict(classes).keys(), hook_classes_of))
        yield


def _is_inner_stage(package: str) -> bool:
    """Whether one of the library's own loaders or iterators is at work, and so is the caller."""
    return threading.current_thread() is not threading.main_thread() or any(
        frame.f_globals.get("__name__", "").partition(".")[0] == package
        and hasattr(type(frame.f_locals.get("self")), "__iter__")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class IteratorStandIn:
    """What a hook of `__iter__` returns in place of the real iterator, to see each batch."""

    _real: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask `isinstance` whether an iterator has workers to shut down."""
        return type(self._real)

    def __iter__(self) -> Any:
        return self

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def load_in_process(loader: Any) -> None:
    torch_internals.set_options(
        loader,
        num_workers=0,
        prefetch_factor=None,
        persistent_workers=False,
        timeout=0,
        multiprocessing_context=None,
    )


@contextlib.contextmanager
def in_process_for_now(loader: Any) -> Iterator[None]:
    before = dict(vars(loader))
    load_in_process(loader)
    changed = {name: old for name, old in before.items() if vars(loader)[name] is not old}
    try:
        yield
    finally:
        vars(loader).update(changed)
