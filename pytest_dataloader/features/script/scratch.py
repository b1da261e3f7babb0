"""The scratch layer that takes a checked script's writes, from run to run. Runs in the controller.

A checked script is cut short and run several times. So what it writes is of no worth, and what it
would overwrite may be of great worth. For each run a layer is made, and dropped
afterwards. Only the new files that the script finished before its first batch are carried over, so
that a download is made once and no run resumes from another's checkpoint.

When the layer turns out not to serve the script, it is changed and the run is made again.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_dataloader.features.script.confinement import Confinement, is_within, landlock_version
from pytest_dataloader.features.script.shadow import Shadow
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.units import GIB, show_size
from pytest_dataloader.protocol.job import Script
from pytest_dataloader.protocol.scripts import LoadingBegan
from pytest_dataloader.runner import folders
from pytest_dataloader.runner.launchers.sweeping import swept_if_killed
from pytest_dataloader.system.files import entries_below, remove_tree
from pytest_dataloader.system.shm import tmpfs

#: The layer takes this much, or half of the temporary folder's free space if that is less.
_MOST_BYTES = 32 * GIB
#: A command makes its layer wider at most this often, since each time costs a run.
_MOST_WIDENINGS = 8
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")
#: The scratch layer of the command or test that is in progress, by its controller's pid.
_in_use: dict[int, Scratch] = {}


@dataclass(frozen=True)
class Overflow:
    """The script wrote more than the layer takes."""

    largest_file: str
    limit: str


@contextlib.contextmanager
def shared_by_runs(script: Script, settings: Settings) -> Iterator[Scratch | None]:
    """The runs within the outermost of these blocks share one `Scratch`, if they need any."""
    pid = os.getpid()
    if settings.writes == "keep":
        yield None
        return
    if pid in _in_use:
        yield _in_use[pid]
        return
    if tmpfs.obstacle() and not landlock_version():
        raise _cannot_protect()
    with contextlib.ExitStack() as stack:
        # A shadow's path can get into samples, so it is the same for all runs that are compared.
        folder = folders.lasting_folder()
        stack.callback(remove_tree, folder)
        stack.enter_context(swept_if_killed(glob.escape(folder)))
        _in_use[pid] = Scratch(script, os.path.realpath(folder), stack)
        stack.callback(_in_use.pop, pid)
        yield _in_use[pid]


def _cannot_protect() -> UsageError:
    return UsageError(
        "this system cannot keep a script from changing your files, which takes mount namespaces "
        "or Landlock, on Linux 5.13 or later. Work on a copy of your project, and set writes=keep"
    )


class Scratch:
    def __init__(self, script: Script, folder: str, clean_up: contextlib.ExitStack) -> None:
        own = [os.getcwd()] if script.is_module else [os.getcwd(), os.path.dirname(script.path)]
        self._project = {os.path.realpath(each) for each in own}
        others = map(os.path.realpath, [os.path.expanduser("~"), tempfile.gettempdir()])
        #: The other folders, and the files, that the script is known or likely to write to.
        self._opened = {each for each in others if _may_write(each)}
        caches = _cache_folders([*self._project, *self._opened], clean_up)
        self.confinement = Confinement(folder, caches, may_mount=not tmpfs.obstacle())
        self._is_thorough = self._has_linked_data = self._had_finished_files = False
        self._widenings = 0
        #: The new files and folders that are carried over. None until a run has begun to load.
        self._finished: list[str] | None = None
        #: What the layer held before the run, by `_signature`.
        self._before: dict[str, tuple[int, ...]] = {}
        self._free = shutil.disk_usage(folder).free
        self._limit = min(_MOST_BYTES, self._free // 2)
        self._choose_layer()

    def _choose_layer(self) -> None:
        """Overlays if the project's folders can have them, and else a shadow."""
        wanted = sorted(filter(_may_write, {*self._project, *self._opened}), key=len)
        if self.confinement.may_mount and "/" not in self._project:
            if self._try_overlays(wanted):
                return
            # Under a user namespace, a folder with a mount beneath it cannot have one.
            for folder in wanted:
                self._try_overlays([folder])
            if not any(map(self.confinement.denies, filter(_may_write, self._project))):
                if self.confinement.overlaid:
                    return
        self._use_shadow()

    def _try_overlays(self, wanted: list[str]) -> bool:
        wider = self.confinement
        for folder in wanted:
            if folder != "/" and wider.denies(folder):
                wider = replace(wider, overlaid=(*wider.overlaid, folder))
        wider.make_folders(wider.overlaid)
        works = bool(wider.overlaid) and wider.works()
        self._empty_layer()
        if works:
            self.confinement = wider
        return works

    def _use_shadow(self) -> None:
        self.confinement = replace(self.confinement, overlaid=())
        if self.confinement.may_mount and not self.confinement.works():
            if not landlock_version():
                raise _cannot_protect()
            self.confinement = replace(self.confinement, may_mount=False)

    def open_up(self, path: str | None) -> bool:
        """After a write to this real path was denied, or with None after one that no overlay takes.

        Returns whether the layer has changed, so that another run may get further.
        """
        self._widenings += 1
        if self._widenings > _MOST_WIDENINGS:
            return False
        known = len(self._opened)
        if path:
            folder = path if os.path.isdir(path) else os.path.dirname(path)
            self._opened |= {folder, path} if os.path.isfile(path) else {folder}
            if self.confinement.overlaid and self._try_overlays([folder]):
                if not self.confinement.denies(path):
                    return True
        if self.confinement.overlaid:
            self._use_shadow()
            return True
        return len(self._opened) > known

    def rule_itself_out(self) -> bool:
        """After a run that loaded nothing: undoes a likely cause, and says if there was one."""
        if self._had_finished_files:
            # A script may refuse an output folder that is there already.
            self._finished = []
            return True
        if self._has_linked_data and not self._is_thorough:
            self._is_thorough = True
            return True
        return False

    def begin_run(self) -> None:
        confinement = self.confinement
        if confinement.overlaid:
            wanted = filter(os.path.isdir, {*self._project, *self._opened, *confinement.overlaid})
            confinement.make_folders(each for each in wanted if not confinement.denies(each))
        else:
            shadow = Shadow(confinement, self._project, self._opened, self._is_thorough)
            shadow.build()
            self._has_linked_data = shadow.has_linked_data
        self._before = {path: _signature(found) for path, found in self._files()}
        for number, path in enumerate(self._finished or ()):
            self._carry_over(f"{confinement.scratch}/finished-{number}", path)

    def _carry_over(self, saved: str, path: str) -> None:
        layer = self.confinement.layer
        folder = os.path.dirname(layer + path)
        # A shadow may have a link where an overlay had a folder, and that leads to real files.
        if is_within(os.path.realpath(folder), [layer]) and not os.path.lexists(layer + path):
            os.makedirs(folder, exist_ok=True)
            os.rename(saved, layer + path)

    def overflow(self) -> Overflow | None:
        """Is asked often, so the files are added up only when the disk has lost that much room."""
        scratch = self.confinement.scratch
        free = shutil.disk_usage(scratch).free
        if self._free - free <= self._limit:
            return None
        sizes = [(found.st_blocks * 512, path) for path, found in entries_below(scratch)]
        used = sum(size for size, _ in sizes)
        if used <= self._limit:
            # Another program took the room.
            self._free = free + used
            return None
        return Overflow(max(sizes)[1].removeprefix(self.confinement.layer), show_size(self._limit))

    def end_run(self, began: LoadingBegan | None) -> list[str]:
        """Empties the layer. Returns the real paths of the files that were written or removed."""
        now = dict(self._files())
        before = self._before
        written = {path: each for path, each in now.items() if _signature(each) != before.get(path)}
        changed = [*written, *(path for path in before if path not in now)]
        self._had_finished_files = bool(self._finished)
        if began:
            self._set_finished_aside(written, began)
        elif self._finished:
            self._finished = []
        self._empty_layer()
        return sorted(path for path in changed if "/__pycache__/" not in path)

    def _set_finished_aside(self, written: dict[str, os.stat_result], began: LoadingBegan) -> None:
        """A new folder is finished only if all of it is, since it may be a half-built cache."""
        layer, scratch = self.confinement.layer, self.confinement.scratch
        is_finished: dict[str, bool] = {}
        for path, found in written.items():
            if "/__pycache__/" in path or not (top := _topmost_new(path)):
                continue
            is_open = not began.open_files.isdisjoint({path, layer + path})
            is_early = found.st_ctime_ns < began.time
            is_finished[top] = is_finished.get(top, True) and is_early and not is_open
        allowed = is_finished if self._finished is None else self._finished
        self._finished = [top for top in allowed if is_finished.get(top)]
        for number, path in enumerate(self._finished):
            remove_tree(f"{scratch}/finished-{number}")
            os.rename(layer + path, f"{scratch}/finished-{number}")

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """By their real paths. An overlay marks a removal with a device, which is among them."""
        layer = self.confinement.layer
        for path, found in entries_below(layer):
            if not (stat.S_ISDIR(found.st_mode) or stat.S_ISSOCK(found.st_mode)):
                yield path.removeprefix(layer), found

    def _empty_layer(self) -> None:
        for folder in glob.glob(f"{glob.escape(self.confinement.layer)}*"):
            remove_tree(folder)


def _signature(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def _topmost_new(path: str) -> str | None:
    """The file itself, or the highest of its folders that does not really exist."""
    top = None
    while not os.path.lexists(path):
        top, path = path, os.path.dirname(path)
    return top


def _may_write(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _cache_folders(protected: list[str], clean_up: contextlib.ExitStack) -> tuple[str, ...]:
    """Libraries fill these safely, so they stay writable. One that is missing is made for now."""
    named = ["~/.cache", *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    found = set()
    for folder in map(os.path.expanduser, named):
        with contextlib.suppress(OSError):
            os.mkdir(folder)
            clean_up.callback(_remove_if_empty, os.path.abspath(folder))
        # Where a home folder is small, the large caches in it are links to another disk.
        links = filter(os.path.islink, glob.glob(f"{glob.escape(folder)}/*"))
        found |= {os.path.realpath(each) for each in (folder, *links) if _may_write(each)}
    # A variable such as TORCH_HOME=. does not make a cache of the project.
    return tuple(each for each in found if not any(is_within(own, [each]) for own in protected))


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
