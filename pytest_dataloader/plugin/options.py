"""Options, ini keys and marker arguments, all derived from the declared settings.

Every pytest run imports this, so it imports nothing slow. A marker beats an option, and an option
beats an ini key.
"""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.setting_help import FLAGS, HELP, option_name

_QUOTED = r""""([^"]*)"|'([^']*)'"""
#: Quoted text is matched too, so that a mark inside it begins no comment.
_QUOTED_OR_COMMENT = rf"(?<![^\s\[,])(?:{_QUOTED})|(?<!\S)[#;]+(?P<comment>.*)"
_LIST_ITEM = rf"{_QUOTED}|([^,\s][^,\n]*)"


if TYPE_CHECKING:
    from pytest_dataloader.model.settings import Settings

_OUTPUTS = {
    "json": ("FILE", "write every run to this JSON file"),
    "html": ("FILE", "write a self-contained HTML report"),
    "repro": ("DIR", "write a reduced reproducer and a bug report for each fault"),
}
_AUDIT = "check every DataLoader that the tests iterate"
_NAMES = (*HELP, *_OUTPUTS, "audit")


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("dataloader", "PyTorch DataLoader checks")
    for name, (form, meaning) in {**HELP, **_OUTPUTS, "audit": ("", _AUDIT)}.items():
        kind: dict[str, Any] = {"metavar": form}
        if name in (*FLAGS, "audit"):
            kind = {"action": "store_const", "const": True}
        group.addoption(_as_option(name), dest=f"dl_{name}", help=meaning, **kind)
        parser.addini(_as_ini_key(name), meaning, default=None)


class Configured(NamedTuple):
    """What the command line and the ini file say."""

    #: None if they give no setting, which spares most pytest runs the import of `Settings`.
    chosen: Settings | None
    #: The settings that were given as options, as they were written.
    given: dict[str, object]
    outputs: dict[str, Path]
    audit: bool

    @property
    def settings(self) -> Settings:
        from pytest_dataloader.model.settings import Settings

        return self.chosen or Settings()

    @classmethod
    def from_config(cls, config: pytest.Config) -> Configured:
        try:
            in_file, given = _ini_keys(config), _options(config)
            chosen = _chosen(_settings_among(in_file), _settings_among(given))
            outputs = _outputs(config, in_file, given)
            audit = "audit" in given or _audit_in(in_file)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        return cls(chosen, _settings_among(given), outputs, audit)


def _as_ini_key(name: str) -> str:
    return f"dl_{name}"


def _as_option(name: str) -> str:
    return option_name(name, "--dl-")


def _ini_keys(config: pytest.Config) -> dict[str, object]:
    with warnings.catch_warnings():
        # pytest 9.2 warns of a TOML list, which `filterwarnings = error` would make fatal.
        warnings.simplefilter("ignore", pytest.PytestDeprecationWarning)
        values = {name: _ini_value(config, name) for name in _NAMES}
    return {name: value for name, value in values.items() if value is not None}


def _ini_value(config: pytest.Config, name: str) -> object:
    key = _as_ini_key(name)
    try:
        value = config.getini(key)
    except (TypeError, pytest.UsageError):
        # pytest 9 wants a string here, but a number or a list in TOML is as good.
        raw = (getattr(config, "_inicfg", None) or config.inicfg)[key]
        value = getattr(raw, "value", raw)
    is_toml = config.inipath is not None and config.inipath.suffix == ".toml"
    if isinstance(value, str) and not is_toml:
        value = meaning_of(value, key, is_path=name in _OUTPUTS)
    return None if value == "" else value


def _options(config: pytest.Config) -> dict[str, object]:
    values = {name: config.getoption(f"dl_{name}") for name in _NAMES}
    return {name: value for name, value in values.items() if value is not None}


def _settings_among(values: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if name in HELP}


def _audit_in(in_file: dict[str, object]) -> bool:
    if "audit" not in in_file:
        return False
    from pytest_dataloader.model.settings import boolean

    written = in_file["audit"]
    try:
        return boolean(written)
    except ValueError as error:
        raise UsageError(f"dl_audit: {written!r} {error}") from None


def _chosen(in_file: dict[str, object], given: dict[str, object]) -> Settings | None:
    if not (in_file or given):
        return None
    from pytest_dataloader.model.settings import Settings

    settings = Settings().updated(in_file, _as_ini_key).updated(given, _as_option)
    if settings.shm_backend != "auto":
        from pytest_dataloader.system import shm

        # This refuses a backend that cannot work here.
        shm.choose(settings.shm_backend)
    return settings


def _outputs(
    config: pytest.Config, in_file: dict[str, object], given: dict[str, object]
) -> dict[str, Path]:
    """An option is relative to the working folder, and an ini key to pytest's root folder."""
    asked = [name for name in _OUTPUTS if name in given or name in in_file]
    if not asked:
        return {}
    from pytest_dataloader.model.output_paths import Kind, output_path, refuse_overlap

    kinds = {"json": Kind.JSON_REPORT, "html": Kind.HTML_REPORT, "repro": Kind.FOLDER}
    outputs = {}
    files = _pytests_own_outputs(config)
    folders: dict[str, Path] = {}
    for name in asked:
        if name in given:
            value, spelled, base = given[name], _as_option(name), config.invocation_params.dir
        else:
            value, spelled, base = in_file[name], _as_ini_key(name), config.rootpath
        if path := output_path(value, spelled, base, kinds[name]):
            outputs[name] = path
            (folders if kinds[name] is Kind.FOLDER else files)[spelled] = path
    refuse_overlap(files, folders)
    return outputs


def _pytests_own_outputs(config: pytest.Config) -> dict[str, Path]:
    """The JUnit report, at the path where pytest will write it."""
    if not (typed := config.getoption("xmlpath", None)):
        return {}
    expanded = os.path.expanduser(os.path.expandvars(typed))
    return {"--junitxml": config.invocation_params.dir / expanded}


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
            option = f"{_as_option(name)}={configured.given[name]}"
            notes.append(f"the marker's {name}={value} overrides {option}")
    return notes


def uses_dl(item: pytest.Item) -> bool:
    return "_dl_cell" in getattr(item, "fixturenames", ())


# Reads an ini key's text as it was meant, so that it says the same as it would in TOML.
#
# pytest hands the text over as it stands, with any quotes, brackets and trailing comment.


def meaning_of(written: str, key: str, *, is_path: bool = False) -> str | list[str]:
    """A path may hold any character, so one that can be read in two ways is refused."""

    def unclear(reason: str) -> UsageError:
        return UsageError(f"{key}: {written!r:.80} {reason}. If it is one name, put it in quotes")

    def without_comment(match: re.Match[str]) -> str:
        if match["comment"] is None:
            return match[0]
        if is_path and match["comment"][:1].strip():
            raise unclear("may end in a comment, which needs a space after its mark")
        return ""

    text = re.sub(_QUOTED_OR_COMMENT, without_comment, written).strip()
    if quoted := re.fullmatch(_QUOTED, text):
        return _content(quoted)
    if text.startswith("[") and text.endswith("]"):
        return [_content(item).strip() for item in re.finditer(_LIST_ITEM, text[1:-1])]
    if is_path and ", " in text:
        raise unclear("is a list, but this output takes one path")
    if is_path and re.search(r"[#;] ", text):
        raise unclear("may end in a comment, which needs a space before its mark")
    return text


def _content(match: re.Match[str]) -> str:
    return "".join(match.groups(""))
