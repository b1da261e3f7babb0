"""The user's side of a run: the source and its callbacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Script:
    """A source that is a whole training script."""

    path: str
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """A source that only the trainer imports, as a command names it."""

    module: str
    attribute: str


@dataclass(frozen=True)
class Job:
    """The user's side of a run."""

    source: Any
    loader_args: Mapping[str, Any] = field(default_factory=dict)
    before_epoch: Callable[[Any, int], object] | None = None
    step: Callable[[Any], object] | None = None
    keep: int = 0
    #: Of the loaders of a source or a script, run only the one with this number.
    focus: int | None = None
    #: The start method that the test chose before it handed the source over.
    chosen_start: str | None = None
    #: Files of the modules that a new interpreter cannot import by name, such as test modules.
    modules: Mapping[str, str] = field(default_factory=dict)
    #: Runs in the trainer before the source is called.
    prepare: Callable[[], object] | None = None
    #: Runs in the trainer, and exchanges what the loop iterates and the loader inside that.
    adapt: Callable[[Any, Any], tuple[Any, Any]] | None = None
    #: Runs on the loader in place of the loop. What it returns comes back as `Trace.answer`.
    visit: Callable[[Any], object] | None = None
