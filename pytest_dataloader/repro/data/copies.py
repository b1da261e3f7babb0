"""Copies a script's data files: for a run that verifies it, and for its reader."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from pytest_dataloader.model.units import show_size
from pytest_dataloader.protocol.drafts import DATA_LIMIT
from pytest_dataloader.repro.data.needs import Needs

#: A copy cannot be redacted, so a file with such a name is never copied for a reader.
_SECRET_FILE = re.compile(
    r"^\.env|^\.netrc|^id_(rsa|ecdsa|ed25519)|\.(pem|key)$|credential|passw|secrets?(\b|_)"
    r"|(api|access|private)[_-]?key",
    re.I,
)


def copy(contents: Mapping[str, str], folder: Path) -> None:
    for name, path in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def link(contents: Mapping[str, str], folder: Path) -> None:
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
        copy({name: path for name, path in contents.items() if name not in secret}, new)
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
