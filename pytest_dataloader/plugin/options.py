"""Options, ini keys and marker arguments, all derived from the declared settings.

Every pytest run imports this, so it imports nothing slow. A marker beats an option, and an option
beats an ini key.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import DECLARED, FLAGS, Settings, boolean, option_name

_OUTPUTS = {
    "json": ("FILE", "write every run to this JSON file"),
    "html": ("FILE", "write a self-contained HTML report"),
    "repro": ("DIR", "write a reduced reproducer and a bug report for each fault"),
}
_AUDIT = "check every DataLoader that the tests iterate"


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("dataloader", "PyTorch DataLoader checks")
    forms = {name: (about["form"], about["meaning"]) for name, about in DECLARED.items()}
    for name, (form, meaning) in {**forms, **_OUTPUTS, "audit": ("", _AUDIT)}.items():
        kind: dict[str, Any] = {"metavar": form}
        if name in (*FLAGS, "audit"):
            kind = {"action": "store_const", "const": True}
        group.addoption(option_name(name, "--dl-"), dest=f"dl_{name}", help=meaning, **kind)
        parser.addini(f"dl_{name}", meaning, default=None)


def _ini(config: pytest.Config, key: str) -> object:
    try:
        value = config.getini(key)
    except (TypeError, pytest.UsageError):
        # pytest 9 wants a string here, but a number or a list in TOML is as good.
        raw = (getattr(config, "_inicfg", None) or config.inicfg)[key]
        value = getattr(raw, "value", raw)
    return None if value == "" else value


class Configured(NamedTuple):
    """What the command line and the ini file say."""

    settings: Settings
    #: The settings that were given as options, as they were written.
    given: dict[str, object]
    outputs: dict[str, Path]
    audit: bool

    @classmethod
    def from_config(cls, config: pytest.Config) -> Configured:
        names = [*DECLARED, *_OUTPUTS, "audit"]
        ini = {n: value for n in names if (value := _ini(config, f"dl_{n}")) is not None}
        given = {n: value for n in names if (value := config.getoption(f"dl_{n}")) is not None}
        outputs = {n: config.rootpath / str(ini.pop(n)) for n in _OUTPUTS if n in ini}
        outputs |= {n: config.invocation_params.dir / given.pop(n) for n in _OUTPUTS if n in given}
        written = ini.pop("audit", False)
        try:
            audit = given.pop("audit", False) or boolean(written)
        except ValueError as error:
            raise pytest.UsageError(f"dl_audit: {written!r} {error}") from None
        try:
            settings = Settings().updated(ini, "dl_{}".format)
            settings = settings.updated(given, lambda name: option_name(name, "--dl-"))
            _refuse_the_impossible(settings, outputs)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        return cls(settings, given, outputs, audit)


def _refuse_the_impossible(settings: Settings, outputs: dict[str, Path]) -> None:
    if settings.shm_backend != "auto":
        from pytest_dataloader.system import shm

        shm.choose(settings.shm_backend)
    for name, path in outputs.items():
        from pytest_dataloader.model.output_paths import output_path

        output_path(path, f"--dl-{name}", path.parent, folder=name == "repro")


CONFIGURED = pytest.StashKey[Configured]()


def marker_values(node: Any) -> dict[str, object]:
    """For each setting, the value of the closest marker that gives it."""
    values: dict[str, object] = {}
    for mark in node.iter_markers("dataloader"):
        if mark.args:
            raise UsageError(
                f"the dataloader marker takes named settings, such as shm='256M', "
                f"not {mark.args[0]!r:.60}"
            )
        values = {**mark.kwargs, **values}
    return values


def settings_for(node: Any) -> Settings:
    configured: Configured = node.config.stash[CONFIGURED]
    return configured.settings.updated(marker_values(node), "marker argument {}".format)


def overrides(node: Any) -> list[str]:
    configured, settings = node.config.stash[CONFIGURED], settings_for(node)
    notes = []
    for name, value in marker_values(node).items():
        differs = getattr(settings, name) != getattr(configured.settings, name)
        if differs and name in configured.given:
            option = f"{option_name(name, '--dl-')}={configured.given[name]}"
            notes.append(f"the marker's {name}={value} overrides {option}")
    return notes


def uses_dl(item: pytest.Item) -> bool:
    return "_dl_cell" in getattr(item, "fixturenames", ())
