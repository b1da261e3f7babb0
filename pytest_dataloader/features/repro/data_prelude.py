"""The code with which a script finds its data. It runs before the user's definitions do.

The script works in a new folder that links to the files it needs. So it sees the same files whether
its data folder is a copy or the user's whole dataset, and what it makes lands in neither.
"""

from __future__ import annotations

import os
import sys

from pytest_dataloader.features.repro import layout
from pytest_dataloader.features.repro.data_files import Needs
from pytest_dataloader.features.repro.data_paths import is_within

if sys.platform == "win32":
    # Few users may make links there, and a process cannot remove the folder that it is in.
    IMPORTS = frozenset({"import os", "import shutil", "import tempfile"})
    _LINK, _FOLDER = "shutil.copyfile", "tempfile.TemporaryDirectory(ignore_cleanup_errors=True)"
else:
    IMPORTS = frozenset({"import os", "import tempfile"})
    _LINK, _FOLDER = "os.symlink", "tempfile.TemporaryDirectory()"
#: `main` only accepts the option, which has been read by then.
OPTION = 'parser.add_argument("--data", help="the folder that holds the data files")'

_CALL = """\
if __name__ == "__main__":
    working_folder = enter_working_folder()"""
_LACKING = """
def lacking(folder):
    return [name for name in needed if not os.path.isfile(os.path.join(folder, name))]
"""
_CHOICE = """\
parser = argparse.ArgumentParser(add_help=False)
parser.add_argument("--data", default=usual)
data = os.path.abspath(os.path.expanduser(parser.parse_known_args()[0].data))
if lacking(data):
    parser.error(f"{data} lacks these files: {', '.join(lacking(data))}")
"""
_LINKS = """\
for name in needed:
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    {link}(os.path.join(data, name), name)"""
_EMPTY_FILES = """\
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    open(name, "x").close()"""


def blocks(needs: Needs) -> list[str]:
    lines = ['"""Moves to a new folder, which holds only what the fault needs."""']
    if needs.contents:
        lines += _finding(needs)
    lines += [f"folder = {_FOLDER}", "os.chdir(folder.name)"]
    if needs.contents:
        lines.append(_LINKS.format(link=_LINK))
    lines += _blanks(needs)
    if (start := needs.name_of(needs.working_folder)) != os.curdir:
        lines += [f"os.makedirs({start!r}, exist_ok=True)", f"os.chdir({start!r})"]
    lines += [f"os.environ[{name!r}] = {way!r}" for name, way in needs.variables.items()]
    return [layout.function("enter_working_folder()", [*lines, "return folder"]), _CALL]


def _finding(needs: Needs) -> list[str]:
    lines = [
        layout.listing("needed", list(needs.contents)),
        _LACKING,
        f"usual = os.path.join(os.path.dirname(__file__), {needs.folder_name!r})",
    ]
    if needs.origin:
        lines += [
            f"original = {needs.origin!r}",
            "if lacking(usual) and not lacking(original):",
            "    usual = original",
        ]
    return [*lines, _CHOICE]


def _blanks(needs: Needs) -> list[str]:
    lines = []
    made = [*needs.files, *needs.blanks, needs.working_folder]
    folders = [path for path in needs.blanks if os.path.isdir(path)]
    files = sorted(set(needs.blanks).difference(folders, needs.files))
    for folder in sorted(set(folders) - {needs.working_folder}):
        if not any(path != folder and is_within(path, folder) for path in made):
            lines.append(f"os.makedirs({needs.name_of(folder)!r}, exist_ok=True)")
    if files:
        lines.append("# These are only listed, so their content does not matter.")
        lines.append(layout.listing("listed", [needs.name_of(path) for path in files]))
        lines += ["for name in listed:", _EMPTY_FILES]
    return lines
