"""What a script needs of the user's disk, and the names that those files have in its data folder.

The data folder mirrors the nearest folder that holds all of it, which is usually the project's. So
relative paths work as they are, and absolute ones are rewritten as relative ones.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_dataloader.features.repro.data_paths import DataPath, is_within
from pytest_dataloader.features.repro.messages import DATA_LIMIT
from pytest_dataloader.model.units import show_size

#: The data folder has the records, which were in memory, under this name.
_RECORDS = "from_memory"
#: It stands for the home directory's own name, which tells who the user is.
_ANYONE = "user"
#: A copy cannot be redacted, so a file with such a name is never copied for a reader.
_SECRET_FILE = re.compile(
    r"^\.env|^\.netrc|^id_(rsa|ecdsa|ed25519)|\.(pem|key)$|credential|passw|secrets?(\b|_)"
    r"|(api|access|private)[_-]?key",
    re.I,
)
#: A sentence names this many files, and counts the rest.
_LISTED_FILES = 5
_NO_FILES = "Reads no data file."


@dataclass(frozen=True)
class Needs:
    #: The name of the data folder beside the script.
    folder_name: str
    places: tuple[DataPath, ...] = ()
    files: tuple[str, ...] = ()
    #: Files and folders of which only the name matters. The script makes them, empty.
    blanks: tuple[str, ...] = ()
    #: Files that a trainer wrote for this script, all in one temporary folder.
    records: tuple[str, ...] = ()
    #: Whether the script reaches data by a relative path.
    uses_cwd: bool = False

    @property
    def moves(self) -> bool:
        """Whether the script must set up a folder to work in."""
        return bool(self.files or self.blanks or self.records or self._absolute_places)

    @property
    def spans_drives(self) -> bool:
        """No one folder can then mirror all of it. Only Windows has drives."""
        paths = [*self.files, *self.blanks, *(place.path for place in self._absolute_places)]
        paths += [os.getcwd()] if self.uses_cwd else []
        return len({os.path.splitdrive(path)[0].lower() for path in paths}) > 1

    @property
    def contents(self) -> dict[str, str]:
        """The path of each file of the data folder, by its name there."""
        named = {self.name_of(path): path for path in sorted(self.files)}
        return named | {self.name_of(path): path for path in self.records}

    @property
    def size(self) -> int:
        return sum(map(os.path.getsize, self.contents.values()))

    @property
    def origin(self) -> str | None:
        """A folder of this machine that can serve as the data folder."""
        if self.records or any(self._masked(path) != path for path in self.files):
            return None
        return self._root

    @property
    def working_folder(self) -> str:
        """The folder of this machine for which the script's working folder stands."""
        return os.getcwd() if self.uses_cwd else self._root

    @property
    def variables(self) -> dict[str, str]:
        """The new values of the environment variables that lead to data."""
        return {each.variable: self._way_to(each.path) for each in self.places if each.variable}

    @property
    def _absolute_places(self) -> list[DataPath]:
        return [place for place in self.places if not place.is_relative]

    @functools.cached_property
    def _root(self) -> str:
        here = os.getcwd()
        paths = [*self.files, *self.blanks, *(place.path for place in self._absolute_places)]
        if all(is_within(path, here) for path in paths):
            return here
        # A folder keeps its own name, which may be a label.
        folders = [os.path.dirname(path) for path in paths]
        return os.path.commonpath([here, *folders] if self.uses_cwd else folders)

    def name_of(self, path: str) -> str:
        if path in self.records:
            return f"{_RECORDS}/{os.path.basename(path)}"
        return _relative(self._masked(path), self._root)

    def _masked(self, path: str) -> str:
        home = os.path.expanduser("~")
        if is_within(self._root, home) or not is_within(path, home):
            return path
        return os.path.join(os.path.dirname(home), _ANYONE) + path.removeprefix(home)

    def _way_to(self, path: str) -> str:
        return _relative(self.name_of(path), self.name_of(self.working_folder))

    def relocated(self, code: str) -> str:
        """The code, with its absolute paths leading into the script's working folder."""
        ways = {path: self._way_to(path) for path in self.records}
        ways |= {
            each.written: self._way_to(each.path) for each in self._absolute_places if each.written
        }
        # The longest goes first, since it may begin with another.
        for written in sorted(ways, key=len, reverse=True):
            for old, new in zip(_spellings(written), _spellings(ways[written]), strict=True):
                pattern = rf"""(?<=["']){re.escape(old)}(?=["'/{re.escape(os.sep)}])"""
                code = re.sub(pattern, new.replace("\\", r"\\"), code)
        return code


def _relative(path: str, start: str) -> str:
    """With slashes, so that a script from Windows runs on any system."""
    return os.path.relpath(path, start).replace(os.sep, "/")


def _spellings(text: str) -> list[str]:
    """The forms that it may have between the quotes of a string."""
    # With both kinds of quote in it, a text has its single ones escaped.
    escaped = [write(f'"{text}')[2:-1] for write in (repr, ascii)]
    return [text, *escaped, *(each.replace("\\'", "'") for each in escaped)]


def copy_files(contents: Mapping[str, str], folder: Path) -> None:
    for name, path in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def link_files(contents: Mapping[str, str], folder: Path) -> None:
    for name, path in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path)


def publish(needs: Needs, folder: Path, draft: Path) -> str | None:
    """Makes `folder` whole in `draft` first. Returns what its reader must know, if anything."""
    if needs.size > DATA_LIMIT:
        sizes = f"{show_size(needs.size)}, and the limit is {show_size(DATA_LIMIT)}"
        return f"its data was not copied: that takes {sizes}"
    contents = needs.contents
    secret = [name for name in contents if _SECRET_FILE.search(os.path.basename(name))]
    new = draft / "new"
    try:
        new.mkdir(parents=True)
        copy_files({name: path for name, path in contents.items() if name not in secret}, new)
        if os.path.lexists(folder):
            folder.rename(draft / "old")
        new.rename(folder)
    except OSError as error:
        return f"its data was not copied: {error}"
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if secret:
        return f"{', '.join(secret)} may hold credentials, and was not copied"
    return None


def describe_needs(needs: Needs) -> str:
    if not needs.contents:
        return _NO_FILES
    return (
        f"Reads {listed(list(needs.contents))} from the folder that --data names, which by default "
        f"is {needs.folder_name} beside this script."
    )


def describe_reads_in_place(files: Sequence[str]) -> str:
    reads = f"Reads {listed(from_here(files))} in place." if files else _NO_FILES
    return f"{reads} Run it from the project's folder."


def from_here(paths: Sequence[str]) -> list[str]:
    return [path.removeprefix(os.getcwd() + os.sep) for path in paths]


def listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:_LISTED_FILES])
    if len(names) > _LISTED_FILES:
        text += f", and {len(names) - _LISTED_FILES:,} more"
    return text
