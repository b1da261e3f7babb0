"""Turns an output setting, as it was typed, into a path that can be written with no loss.

The plugin and the commands call this before they run anything, so that a bad destination does not
cost the run. Nothing is created here. An output replaces only an empty file, or an earlier output
of its own kind.
"""

from __future__ import annotations

import ast
import contextlib
import errno
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path

from pytest_dataloader.model.errors import UsageError

_OFF = ("false", "no", "off", "none")
#: What people type that is not meant as a name, and why. A leading `./` gets past those with `^`.
_MISTAKES = {
    r"^\s*$": "is empty. Give a path, or false for no output",
    r"^(true|yes|on|0|1)$": "is not a path. Say where to write, or false for no output",
    r"^-$": "is not a path. Standard output is /dev/stdout",
    r"^\[.*\]$|\n|\.(json|html?)[, ]": "is a list, but this output takes one path",
    r"^[\"'].*[\"']$": "has quotes that would become part of the name. Leave them out",
    r"[\x00-\x1f]": "has a control character",
}


class Kind(Enum):
    """What an output is, in the words of a message."""

    FOLDER = "a folder"
    JSON_REPORT = "a JSON report"
    SIZING_JSON = "a sizing's JSON"
    SCAN_JSON = "a scan's JSON"
    PROFILE_JSON = "a profile's JSON"
    MACHINE_JSON = "the JSON of doctor"
    COMPARISON_JSON = "a comparison's JSON"
    HTML_REPORT = "an HTML report"
    PROFILE_PAGE = "a profile's HTML report"
    SCAN_PAGE = "a scan's HTML report"
    SCAN_TABLE = "a scan's CSV report"
    JOURNAL = "a scan's journal"
    BAD_INDICES = "a list of bad indices"
    BAD_FILES = "a list of bad files"
    REPRODUCER = "a reproducer"
    BUG_REPORT = "a reproducer's bug report"


_PAGE = r"\s*<!doctype html>\s*<html lang=.en.>\s*<head>\s*(<meta [^>]*>\s*)+<title>{}</title>"
_DOCUMENT = r'\s*{\s*"schema": ?\d+,\s*"environment": ?{[^}]*"torch"[^}]*},\s*'
#: How each kind of output has begun in every release. The two lists have no header.
_BEGINNINGS = {
    Kind.JSON_REPORT: _DOCUMENT + '"runs"',
    # A sizing that meets a fault gives a report of that.
    Kind.SIZING_JSON: rf'\s*{{\s*"cell": ?{{[^}}]*}},\s*"backend"|{_DOCUMENT}"runs"',
    Kind.SCAN_JSON: _DOCUMENT + '"total"',
    Kind.PROFILE_JSON: _DOCUMENT + '"(?!runs|total)',
    Kind.MACHINE_JSON: r'\s*{\s*"platform": ?"[^"]*",\s*"python": ?"[^"]*",\s*"torch"',
    Kind.COMPARISON_JSON: r'(?s)\s*{\s*"columns": ?\[.*"rows": ?\[.*"(gaps|regression)"',
    Kind.HTML_REPORT: _PAGE.format("DataLoader report"),
    Kind.PROFILE_PAGE: _PAGE.format("Loader profile"),
    Kind.SCAN_PAGE: _PAGE.format("Dataset scan"),
    Kind.SCAN_TABLE: r"index,code,cause,files,id,record,loader\n",
    Kind.JOURNAL: r'\s*{"pytest-dataloader-journal":',
    Kind.REPRODUCER: r'"""[a-z0-9]+(-[a-z0-9]+)*: ',
    Kind.BUG_REPORT: r"# DataLoader fault: ",
}
#: A file is judged by this many characters at its start.
_HEAD = 2**16
#: A file of an earlier list may be gone by now, so its name is judged by its looks.
_FILE_NAME = r"[\w.-]+|(?!#!|\s*[{<]).*([/\\].*|\.\w{1,12})"


def output_path(value: object, option: str, base: Path, kind: Kind) -> Path | None:
    """The checked path, relative to `base`, or None if the output is off.

    `option` is the setting as the user spelled it.
    """
    folder = kind is Kind.FOLDER
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    # This also covers Python's None, and TOML's false.
    if str(value).lower() in _OFF:
        return None
    try:
        path = base / _expanded(_name(value, folder))
    except ValueError as error:
        raise UsageError(f"{option}: {value!r:.80} {error}") from None
    try:
        obstacle = _obstacle(path, folder)
        # A journal is appended to, and is judged when it is read.
        if not obstacle and kind is not Kind.JOURNAL:
            require_replaceable(path, kind)
    except FileExistsError as error:
        obstacle = error.strerror
    except OSError as error:
        obstacle = f"the system says: {error.strerror}"
    if obstacle:
        raise UsageError(f"{option}: cannot write to {_shortened(path)}, since {obstacle}")
    return path


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe, or the file that a standard stream is redirected to.

    An output is appended to these, and replaces nothing.
    """
    if not path.is_file():
        return path.exists() and not path.is_dir()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    return False


def require_replaceable(path: Path, kind: Kind) -> None:
    """Raises `FileExistsError` if the path holds anything but an earlier output of this kind.

    Writers call it again, since the user's own code may have made the file during the run.
    """
    if not path.is_file() or is_stream(path):
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(_HEAD)
    found = next((each for each, start in _BEGINNINGS.items() if re.match(start, head)), None)
    is_blank = not head.strip() and len(head) < _HEAD
    is_own = kind in _BEGINNINGS and re.match(_BEGINNINGS[kind], head)
    if is_own or is_blank or (found is None and _is_list(head, kind)):
        return
    what = f"it is {found.value}, and not" if found else "it exists, and is not"
    message = f"{what} {kind.value}. Name another file, or delete this one first"
    raise FileExistsError(errno.EEXIST, message, str(path))


def _is_list(head: str, kind: Kind) -> bool:
    lines = head.split("\n")
    if len(head) == _HEAD and len(lines) > 1:
        # The last line is cut off.
        lines.pop()
    if kind is Kind.BAD_INDICES:
        return all(map(_is_index, filter(None, lines)))
    return kind is Kind.BAD_FILES and all(map(_is_file_name, filter(None, lines)))


def _is_index(line: str) -> bool:
    """An index is written as a literal, and may follow its loader's name and a tab."""
    written = line.rpartition("\t")[2]
    try:
        return repr(ast.literal_eval(written)) == written
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return False


def _is_file_name(line: str) -> bool:
    is_text = line.isprintable() and "\N{REPLACEMENT CHARACTER}" not in line
    return is_text and (os.path.lexists(line) or bool(re.fullmatch(_FILE_NAME, line)))


def refuse_overlap(files: Mapping[str, Path | None], folders: Mapping[str, Path | None]) -> None:
    """Refuses outputs that would overwrite each other. The keys are the options as spelled."""
    outputs = {**files, **folders}
    real = {
        option: Path(os.path.realpath(path))
        for option, path in outputs.items()
        if path and not is_stream(path)
    }
    for (option, path), (other, other_path) in itertools.permutations(real.items(), 2):
        if option not in files:
            continue
        if path == other_path or is_same_file(path, other_path):
            raise UsageError(f"{option} and {other} both name {path}; give each its own path")
        if path in other_path.parents:
            raise UsageError(f"{option} writes the file {path}, which {other} needs as a folder")


def refuse_inputs(lists: Iterable[tuple[str, str]], inputs: Iterable[str]) -> None:
    """Refuses a list that would replace a file that the run read. Each comes after its option."""
    existing = [(option, path) for option, path in lists if os.path.isfile(path)]
    for file in inputs if existing else ():
        for option, path in existing:
            if is_same_file(file, path):
                raise UsageError(
                    f"{option}: cannot write to {path}, since the scan has read that file. Name "
                    "another file"
                )


def is_same_file(one: str | Path, other: str | Path) -> bool:
    """It sees through hard links and a file system that ignores case. Both must exist."""
    try:
        return os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


def _name(value: object, folder: bool) -> str:
    name = str(value)
    for pattern, reason in _MISTAKES.items():
        if re.search(pattern, name, re.IGNORECASE):
            raise ValueError(reason)
    if isinstance(value, dict):
        raise ValueError("is a table, but this output takes one path")
    if not folder and name.endswith(("/", os.sep)):
        raise ValueError("names a folder, but this output is a file")
    # In `--dl-json test_data.py`, the option has swallowed the argument that follows it.
    if name.endswith(".py"):
        raise ValueError("names a Python file. Is the output's own path missing before it?")
    return name


def _expanded(name: str) -> str:
    """No shell expands `~` or a variable in an ini file, and most leave `--option=~` alone."""
    expanded = os.path.expanduser(os.path.expandvars(name))
    if expanded.startswith("~"):
        raise ValueError("names an unknown user's home folder. Your own is ~/")
    if unset := re.search(r"\$\{\w+\}|(?<![^/])\$[A-Za-z_]\w*", expanded):
        raise ValueError(f"uses {unset[0]}, which is not set")
    return expanded


def _obstacle(path: Path, folder: bool) -> str | None:
    if path.is_symlink() and not path.exists():
        path = Path(os.path.realpath(path))
    existing = next(each for each in [path, *path.parents] if os.path.lexists(each))
    if not existing.exists():
        return f"{existing} is a broken link"
    if existing.is_dir() != (folder or existing != path):
        return f"{existing} is {'a folder' if existing.is_dir() else 'a file'}"
    longest, longest_path = _longest_in(existing)
    if any(len(os.fsencode(name)) > longest for name in path.relative_to(existing).parts):
        return f"a name in it is too long; the most is {longest} bytes"
    if len(os.fsencode(path)) >= longest_path:
        return "the path is too long"
    changed = [existing]
    if existing.is_file() and not is_stream(existing):
        # A file is replaced by a new one, which is made beside it.
        changed.append(existing.resolve().parent)
    for each in changed:
        if not os.access(each, os.W_OK):
            return f"there is no permission to write to {each}"
    return None


def _longest_in(folder: Path) -> tuple[int, int]:
    """The limits on a name and on a whole path."""
    if sys.platform == "win32":
        return 255, 32767
    return os.pathconf(folder, "PC_NAME_MAX"), os.pathconf(folder, "PC_PATH_MAX")


def _shortened(path: Path) -> str:
    text = str(path)
    return text if len(text) <= 200 else f"{text[:200]}..."
