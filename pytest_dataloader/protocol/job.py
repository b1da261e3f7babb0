"""The user's side of a run: the source and its callbacks."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from pytest_dataloader.model.settings import Settings

#: The fields of a `Job` that hold a function of the user's.
CALLBACKS = ("before_epoch", "step", "sample_id", "each_sample")


@dataclass(frozen=True)
class ScriptLimits:
    """How far a script's loaders run."""

    batches: int | None
    epochs: int
    #: Whether `len(loader)` tells of the cut.
    shortens_lengths: bool = True


@dataclass(frozen=True)
class Script(abc.ABC):
    """A source that is a whole training script. `features/script/source.py` says how it runs."""

    #: Of its file, or the name of its module.
    path: str
    args: tuple[str, ...] = ()
    #: None takes them from the settings. An extra run must go the way that the first one went.
    limits: ScriptLimits | None = None
    is_module: bool = False
    #: With a number, torchrun starts that many of it.
    nproc_per_node: int | None = None
    #: Names `only_loader` where several processes have loaders, and number them differently.
    only_key: str | None = None

    @abc.abstractmethod
    def launched_as(self, settings: Settings) -> Script:
        """Refuses a script that cannot run with these settings, and settles what starts it."""

    @abc.abstractmethod
    def shared_by_runs(self, settings: Settings) -> contextlib.AbstractContextManager[object]: ...

    @abc.abstractmethod
    def supervise(self, job: Job, plan: Any, launcher: Any, caller: Any) -> Any:
        """Makes one run and returns its trace, as the supervisor does for any other source."""

    @abc.abstractmethod
    def enter(self) -> None:
        """Is the first thing that the script's first process does."""

    @abc.abstractmethod
    def start(self, job: Job, setup: Any) -> None:
        """Runs the script itself, in that process, once it is a trainer."""


class Reduction(Protocol):
    def apply_to(self, outer: Any, inner: Any) -> tuple[Any, Any]:
        """Returns a loader and the `DataLoader` inside it, with parts taken away."""


@dataclass(frozen=True)
class Target:
    """A source that only the trainer imports, as a command names it."""

    module: str
    attribute: str
    #: The keyword arguments that it is called with.
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Surroundings:
    """What the trainer must know of the process that the source comes from."""

    #: Files of the modules that a new interpreter cannot import by name, such as test modules.
    module_files: Mapping[str, str] = field(default_factory=dict)
    #: Conftests that lost their name to another, by a new one. Only a fork gets these.
    renamed_modules: Mapping[str, ModuleType] = field(default_factory=dict)
    #: The start method that the test chose before it handed the source over.
    chosen_start: str | None = None


@dataclass(frozen=True)
class Job:
    source: Any
    loader_args: Mapping[str, Any] = field(default_factory=dict)
    before_epoch: Callable[[Any, int], object] | None = None
    step: Callable[[Any], object] | None = None
    keep: int = 0
    #: Each is a function of one sample, or a `Target` that names one.
    sample_id: Any = None
    each_sample: Any = None
    surroundings: Surroundings = field(default_factory=Surroundings)
    #: Of the loaders of a source or a script, run only the one with this number.
    only_loader: int | None = None
    #: What is taken away from that loader, in the search for a small reproducer.
    reduced_to: Reduction | None = None

    @property
    def script(self) -> Script | None:
        return self.source if isinstance(self.source, Script) else None

    def shared_by_runs(self, settings: Settings) -> contextlib.AbstractContextManager[object]:
        """The runs within this block may share what they have made, such as a download."""
        return self.script.shared_by_runs(settings) if self.script else contextlib.nullcontext()
