"""The type, default and parser of each setting. `setting_help.py` has its option's help."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from pytest_dataloader.model.codes import known_code
from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.model.units import KIB, parse_size

T = TypeVar("T")
Parser = Callable[[object], T]

START_METHODS = ("main", "fork", "spawn", "forkserver")
_FORKSERVER_IS_DEFAULT = sys.version_info >= (3, 14) and sys.platform == "linux"
#: Each rank is a real process with workers of its own, all on this machine.
_MOST_RANKS = 64
_MOST_WORKERS = 256
#: A run that is to be resumed stops after this many batches, unless `resume` says otherwise.
USUAL_STOP = 3
#: This may be one number with its digits in groups, or a list. No list has a number such as 050.
_ZERO_GROUP = r"(?<!\d)\d{1,3},0\d\d(?!\d)"
_THOUSANDS = rf"(?<![\d,])[1-9]\d{{0,2}}(,\d{{3}}){{1,6}}(?!,?\d)|{_ZERO_GROUP}"
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def _word(value: object) -> str:
    return str(value).strip().lower()


def choice(noun: str, known: Iterable[str]) -> Parser[str]:
    def parse(value: object) -> str:
        if _word(value) not in known:
            raise ValueError(f"is not {noun}; {suggest(_word(value), known)}")
        return _word(value)

    return parse


def _whole(least: int, most: int = 2**63 - 1, hint: str = "") -> Parser[int]:
    def parse(value: object) -> int:
        text = _word(value).replace("_", "")
        if text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most:
            return int(text)
        span = f"from {least} to {most}" if most < 2**63 - 1 else f"of {least} or more"
        raise ValueError(f"is not a whole number {span}{hint}")

    return parse


def boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise ValueError("is neither true nor false")
    return _BOOLEANS[_word(value)]


def _seconds(value: object) -> float:
    try:
        seconds = float(_word(value).removesuffix("s"))
    except ValueError:
        seconds = 0
    if not (seconds > 0 and math.isfinite(seconds)):
        raise ValueError("is not a number of seconds above zero, such as 30 or 2.5")
    return seconds


def _limit(value: object) -> int:
    size = parse_size(value)
    # Memory is given out in pages, so a bare number below one page has lost its unit.
    if size < 4 * KIB and not _word(value)[-1].isalpha():
        raise ValueError(
            f"has no unit, so it means {size} bytes. Write {size}M, {size}G or {size}B"
        )
    return size


def _cuda_mode(value: object) -> str:
    # An ini file gives the text "false" where TOML and markers give False.
    if not value or _BOOLEANS.get(_word(value)) is False:
        return "off"
    return choice("a CUDA mode", ("auto", "simulate", "off"))(value)


def _module(value: object) -> str:
    name = str(value).strip()
    is_dotted_name = all(part.isidentifier() for part in name.split("."))
    if not is_dotted_name or _word(name) in ("true", "false", "none"):
        raise ValueError("is not a module name, such as pandas or PIL.Image")
    return name


def _or_none(parse: Parser[T], word: str = "none") -> Parser[T | None]:
    return lambda value: None if value is None or _word(value) == word else parse(value)


def _list_of(
    parse: Parser[T], *, may_be_empty: bool = False, ambiguous: str = _THOUSANDS
) -> Parser[tuple[T, ...]]:
    def parse_all(value: object) -> tuple[T, ...]:
        items = value if isinstance(value, list | tuple | range) else [value]
        if isinstance(value, set | frozenset):
            items = sorted(value, key=str)
        for item in items:
            if grouped := re.search(ambiguous, str(item)):
                whole = grouped[0].replace(",", "")
                listed = ", ".join(str(int(group)) for group in grouped[0].split(","))
                raise ValueError(
                    f"is ambiguous. Write {whole} for one number, or '{listed}' for a list"
                )
        words = [word for item in items for word in str(item).replace(",", " ").split()]
        if may_be_empty and [_word(word) for word in words] in ([], ["none"], ["false"]):
            return ()
        if not words:
            raise ValueError("is empty. Give one value, or several with commas between them")
        parsed = []
        for word in words:
            try:
                parsed.append(parse(word))
            except ValueError as error:
                raise ValueError(f"has {word!r}, which {error}" if words[1:] else error) from None
        return tuple(dict.fromkeys(parsed))

    return parse_all


def _stops(value: object) -> tuple[int, ...]:
    if _word(value) == "off":
        return ()
    # Stops in the hundreds are usual, so 3,100 is a list.
    stop = _whole(1, hint=": give the batches to stop after")
    return _list_of(stop, may_be_empty=True, ambiguous=_ZERO_GROUP)(value)


def _setting(default: T, parse: Parser[Any]) -> T:
    return field(default=default, metadata={"parse": parse})


_SIZE = _or_none(_limit)


@dataclass(frozen=True)
class Settings:
    """The value of every setting, after parsing. `docs/settings.md` describes them."""

    start: tuple[str, ...] = _setting(
        START_METHODS if _FORKSERVER_IS_DEFAULT else START_METHODS[:3],
        _list_of(choice("a start method", START_METHODS)),
    )
    workers: tuple[int, ...] | None = _setting(None, _or_none(_list_of(_whole(0, _MOST_WORKERS))))
    prefetch: tuple[int, ...] | None = _setting(None, _or_none(_list_of(_whole(1))))
    persistent: tuple[bool, ...] | None = _setting(None, _or_none(_list_of(boolean)))
    shm: int | None = _setting(None, _SIZE)
    ranks: int = _setting(1, _whole(1))
    world_size: int = _setting(1, _whole(1, _MOST_RANKS))
    shm_backend: str = _setting(
        "auto", choice("a backend", ("auto", "tmpfs", "emulated", "estimated"))
    )
    spawn: str = _setting("auto", choice("a kind of spawn", ("auto", "cold", "warm")))
    preload: tuple[str, ...] = _setting((), _list_of(_module, may_be_empty=True))
    trainer: str = _setting("auto", choice("a kind of trainer", ("auto", "fork", "fresh")))
    confirm: bool = _setting(False, boolean)
    held: int = _setting(2, _whole(1, 1024))
    epochs: int = _setting(1, _whole(1))
    batches: int | None = _setting(1000, _or_none(_whole(1, hint=", or 'all'"), "all"))
    resume: tuple[int, ...] = _setting((), _stops)
    resume_workers: int | None = _setting(None, _or_none(_whole(0, _MOST_WORKERS)))
    resume_world_size: int | None = _setting(None, _or_none(_whole(1, _MOST_RANKS)))
    writes: str = _setting("discard", choice("a fate for a script's files", ("discard", "keep")))
    stall: float = _setting(30.0, _seconds)
    memory: int | None = _setting(None, _SIZE)
    worker_memory: int | None = _setting(None, _SIZE)
    open_files: int | None = _setting(None, _or_none(_whole(16)))
    cuda: str = _setting("auto", _cuda_mode)
    seed: int = _setting(0, _whole(0))
    ignore: tuple[str, ...] = _setting((), _list_of(known_code, may_be_empty=True))
    strict: bool = _setting(False, boolean)
    repro_budget: float = _setting(60.0, _seconds)
    repro_data: bool = _setting(False, boolean)
    #: Whether `start` was given. Only then does it overrule a choice that the user's code makes.
    start_is_given: bool = False
    #: Of the settings that a look stands in for, those that were not given.
    unset: tuple[str, ...] = ("epochs", "world_size", "resume")
    #: A single trainer gets a process group too, since its source needs one.
    group_of_one: bool = False
    #: Whether the datasets of loaders with no workers have workers of their own. Unless a run has
    #: shown that, it is judged by what they hold.
    datasets_own_workers: bool | None = None

    def updated(self, values: Mapping[str, object], spell: Callable[[str], str] = str) -> Settings:
        """These settings with raw values laid over them. `spell` names a key as the user did."""
        parsed = {}
        for name, value in values.items():
            if name not in DECLARED:
                raise UsageError(f"{spell(name)} is not a setting; {suggest(name, DECLARED)}")
            try:
                parsed[name] = DECLARED[name](value)
            except ValueError as error:
                raise UsageError(f"{spell(name)}: {value!r:.80} {error}") from None
        made = replace(self, **parsed, start_is_given=self.start_is_given or "start" in parsed)
        made = replace(made, unset=tuple(name for name in made.unset if name not in parsed))
        if "resume" in made.unset:
            is_asked_for = (made.resume_workers, made.resume_world_size) != (None, None)
            made = replace(made, resume=(USUAL_STOP,) if is_asked_for else ())
        if made.ranks > 1 and made.world_size > 1:
            raise UsageError(
                f"{spell('ranks')} and {spell('world_size')} are both set. The first runs one "
                "trainer with a share of the limits, and the second runs them all: keep one"
            )
        return made

    def share(self, limit: int | None) -> int | None:
        """One rank's part of a limit on the container."""
        return None if limit is None else max(1, limit // self.ranks)

    @property
    def spawns_warm(self) -> bool:
        """Warm workers are forks, so without fork the setting has no effect."""
        if self.spawn == "auto":
            # macOS's own libraries abort in a fork. And a fork's memory is not quite its own.
            return sys.platform == "linux" and not (self.memory or self.worker_memory)
        return self.spawn == "warm" and CAN_FORK


#: The parser of each setting.
DECLARED: dict[str, Parser[Any]] = {
    each.name: each.metadata["parse"] for each in fields(Settings) if each.metadata
}
