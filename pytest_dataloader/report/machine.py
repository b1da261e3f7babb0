"""The facts about this machine, for `doctor` and for a reproducer's bug report.

Both get posted in public, so no fact names a user or a host.
"""

from __future__ import annotations

import multiprocessing
import os
import platform
import shutil

import psutil

from pytest_dataloader.model.units import show_size
from pytest_dataloader.report.data import Json
from pytest_dataloader.report.tables import aligned
from pytest_dataloader.report.versions import installed
from pytest_dataloader.system import cgroups, descriptors, shm

_SIZES = ("shm_size", "shm_free", "memory", "memory_limit")
_LABELS = {"shm_size": "/dev/shm size", "shm_free": "/dev/shm free"}


def facts() -> Json:
    backend, why = shm.choose("auto")
    usage = shutil.disk_usage(shm.SHM) if os.path.isdir(shm.SHM) else None
    methods = multiprocessing.get_all_start_methods()
    return {
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: installed(name) for name in ("torch", "numpy", "pytest", "pytest-dataloader")},
        "cpus": os.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "memory_limit": cgroups.memory_limit(),
        "shm_size": usage and usage.total,
        "shm_free": usage and usage.free,
        "open_files": descriptors.current_limit(),
        "start_methods": methods,
        "default_start_method": methods[0],
        "shm_backend": backend,
        "shm_backend_reason": why,
    }


def describe(known: Json) -> str:
    def shown(name: str, value: object) -> str:
        if isinstance(value, list):
            return ", ".join(value)
        if value is None:
            return "none"
        return show_size(value) if name in _SIZES and isinstance(value, int) else str(value)

    rows = [
        [_LABELS.get(name, name.replace("_", " ")), shown(name, value)]
        for name, value in known.items()
        if value is not None or name == "memory_limit"
    ]
    return "\n".join(aligned(rows))
