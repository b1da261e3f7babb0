"""What a trainer writes for a reproducer, and in which styles."""

from __future__ import annotations

from dataclasses import dataclass

#: No more bytes of data than this are copied for one reproducer.
DATA_LIMIT = 100 * 2**20


@dataclass(frozen=True)
class Style:
    #: Copies the user's definitions, or else imports them.
    copy: bool
    #: Calls the source function, or else writes the objects' state.
    calls: bool
    constructors: bool = True
    new_folders: bool = False
    #: The folder that takes the values that are too long for source, as files.
    records: str | None = None


@dataclass(frozen=True)
class Draft:
    """After `statements`, there is a `dataset`; or, if `options` is None, a `loader`."""

    style: Style
    imports: frozenset[str]
    definitions: str
    names: frozenset[str]
    statements: tuple[str, ...]
    #: The loader's class, and expressions for its arguments.
    maker: str
    options: dict[str, str] | None
    #: The expression for the `DataLoader` inside `loader`.
    inner: str
    #: Expressions for the job's callbacks, by name.
    callbacks: dict[str, str]
    copied: dict[str, list[str]]
    paths: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    #: The files that were written to the style's `records`.
    records: tuple[str, ...] = ()
    #: Whether a new temporary folder stands in for one of the test's.
    has_new_folder: bool = False
