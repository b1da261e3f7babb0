"""The facts about this machine that a bug report needs. None names a user or a host."""

from __future__ import annotations

import multiprocessing
import os
import platform
import resource
import shutil
from pathlib import Path

import psutil

from pytest_dataloader.model.tables import aligned
from pytest_dataloader.model.units import show_size
from pytest_dataloader.report.data import Json
from pytest_dataloader.report.versions import installed
from pytest_dataloader.system import shm

_SIZES = ("shm_size", "shm_free", "memory", "memory_limit")


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest limit of this process's control group and those above it, in either version."""
    try:
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ]
    except OSError:
        return None
    limits = []
    for _, controllers, name in groups:
        if not controllers or "memory" in controllers.split(","):
            folder, file = (
                ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            )
            for group in [Path(name.lstrip("/")), *Path(name.lstrip("/")).parents]:
                path = root / "sys/fs/cgroup" / folder / group / file
                if os.access(path, os.R_OK) and (value := path.read_text().strip()).isdigit():
                    limits.append(int(value))
    # Version 1 writes "no limit" as a huge number.
    return min((limit for limit in limits if limit < 2**60), default=None)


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
        "memory_limit": memory_limit(),
        "shm_size": usage and usage.total,
        "shm_free": usage and usage.free,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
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
        [
            name.replace("shm_s", "/dev/shm s").replace("shm_f", "/dev/shm f").replace("_", " "),
            shown(name, value),
        ]
        for name, value in known.items()
        if value is not None or name == "memory_limit"
    ]
    return "\n".join(aligned(rows))
