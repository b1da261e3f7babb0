"""Stores real runs as JSON, and plays them back to the checks with no process started.

The JSON follows the dataclasses' annotations. A field that has its default is left out, so a
recording stays valid when a field is added.
"""

import dataclasses
import enum
import functools
import importlib
import json
import re
import sysconfig
import types
import typing
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest_dataloader
from pytest_dataloader.checks import registry
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Program, Replay

FOLDER = Path(__file__).parent / "recorded"

#: `origin_of` knows these folders by where they are, so they are put back when a file is read.
_MOVABLE = {
    "<plugin>": str(Path(pytest_dataloader.__file__).parent),
    "<python>": sysconfig.get_path("stdlib"),
}
_SITE_PACKAGES = re.compile(r"""/[^\s"'\\]*/(?:site|dist)-packages/""")
#: A fingerprint is a list that begins with its digest and its kind.
_DIGEST = re.compile(r"""(?<=\[)-?\d+(?=,"(?:number|text|array|opaque)")""")
_DIGESTS_OF_ROWS = re.compile(r"""(?<="digests":\[)[\d,]+""")
_LONG_FRACTION = re.compile(r"(\.\d{4})\d+(?=[],}])")
#: Names the class of a program.
_CLASS = "class"
_EVENTS = dict[type, list[typing.Any]]


@dataclass
class Recording:
    trace: Trace
    #: The runs that the comparing checks asked for. Each one's plan says what was asked.
    extra_runs: list[Trace] = field(default_factory=list)
    has_before_epoch: bool = False
    is_built: bool = True


class NotRecorded(Exception):
    """A check asked for a run that it did not ask for when the recording was made."""


class PlayedBack:
    """Stands in for `evidence.ExtraRuns`. It gives each recorded run once, to the same request."""

    def __init__(self, recording):
        self.has_before_epoch = recording.has_before_epoch
        self.is_built = recording.is_built
        self.known, self.looks = {}, []
        self.unused = list(recording.extra_runs)
        self._usual_workers = recording.trace.loader.any_workers

    def run(self, passes, record, experiment, *, start="main", workers=None, batches=None):
        workers = 0 if start == "main" else workers or self._usual_workers
        asked = (Replay(tuple(passes), record, experiment), start, workers, batches)
        for position, run in enumerate(self.unused):
            plan = run.plan
            if asked == (plan.program, plan.cell.start, plan.cell.workers, plan.settings.batches):
                return self.unused.pop(position)
        raise NotRecorded(f"record this case again with tests/checks/record.py: {asked}")

    def run_group(self, replay, *, start="main", batches=None, alone=False, fresh=False):
        for position, run in enumerate(self.unused):
            plan = run.plan
            recorded = (
                plan.program,
                plan.cell.start,
                plan.settings.batches,
                plan.settings.group_of_one,
            )
            if recorded == (replay, start, batches, alone) and fresh == (run.trainer == "fresh"):
                return self.unused.pop(position)
        raise NotRecorded(f"record this case again with tests/checks/record.py: {replay}")

    def run_cell(self, program, *, seed, batches, workers=None, world_size=None):
        for position, run in enumerate(self.unused):
            plan, settings = run.plan, run.plan.settings
            is_alike = (program, seed, batches) == (plan.program, settings.seed, settings.batches)
            has_numbers = workers in (None, run.loader.workers)
            if is_alike and has_numbers and world_size in (None, settings.world_size):
                return self.unused.pop(position)
        raise NotRecorded(f"record this case again with tests/checks/record.py: {program}")


def verdict(recording, extra_runs):
    """The first finding, or None, from the checks in the order that a cell asks them."""
    trace = recording.trace
    return registry.cause(trace) or next(registry.silent_faults(trace, extra_runs, []), None)


def save(name, recording, scratch):
    """`scratch` is the folder of the files that the run made."""
    text = json.dumps(encode(recording, Recording), separators=(",", ":"))
    text = _shorten_numbers(text)
    # A site-packages folder may lie inside Python's own, so it goes before that.
    text = text.replace(_MOVABLE["<plugin>"], "<plugin>")
    text = _SITE_PACKAGES.sub("/env/site-packages/", text)
    text = text.replace(_MOVABLE["<python>"], "<python>")
    for folder in (Path(__file__).parents[1], scratch):
        text = text.replace(str(folder), "/project")
    (FOLDER / f"{name}.json").write_text(text + "\n")


def _shorten_numbers(text):
    """Digests are only compared, so small numbers can stand for them."""
    # In the ledger, 1 stands for a field that is absent.
    digests = {"0": 0, "1": 1}

    def shorten(match):
        numbers = match[0].split(",")
        return ",".join(str(digests.setdefault(each, len(digests))) for each in numbers)

    text = _DIGESTS_OF_ROWS.sub(shorten, _DIGEST.sub(shorten, text))
    return _LONG_FRACTION.sub(r"\1", text)


def load(name):
    text = (FOLDER / f"{name}.json").read_text()
    for mark, folder in _MOVABLE.items():
        text = text.replace(mark, json.dumps(folder)[1:-1])
    return decode(json.loads(text), Recording)


def encode(value, annotation):
    if value is None or annotation is typing.Any:
        return value
    if annotation is Program:
        return {_CLASS: type(value).__name__, **_encode_fields(value)}
    if annotation == _EVENTS:
        return {kind.__name__: list(map(_encode_fields, events)) for kind, events in value.items()}
    if choices := _choices(annotation):
        return encode(value, *choices)
    if dataclasses.is_dataclass(value):
        return _encode_fields(value)
    if isinstance(value, Mapping):
        return {key: encode(item, _value_type(annotation)) for key, item in value.items()}
    if isinstance(value, tuple | MutableSequence):
        return list(map(encode, value, _item_types(annotation, len(value))))
    if isinstance(value, bytes):
        # These are pickles, such as a generator's state. Checks pass them on unread.
        return ""
    return value


def _encode_fields(value):
    return {
        each.name: encode(getattr(value, each.name), _hints(type(value))[each.name])
        for each in dataclasses.fields(value)
        if getattr(value, each.name) != _default(each)
    }


def decode(data, annotation):
    if data is None or annotation is typing.Any:
        return data
    if annotation is Program:
        return decode(data, _message_classes()[data.pop(_CLASS)])
    if annotation == _EVENTS:
        kinds = {_message_classes()[name]: events for name, events in data.items()}
        return {kind: decode(events, list[kind]) for kind, events in kinds.items()}
    if choices := _choices(annotation):
        return decode(data, *choices)
    kind = typing.get_origin(annotation) or annotation
    kind = list if kind is MutableSequence else kind
    if dataclasses.is_dataclass(kind):
        return kind(**{name: decode(item, _hints(kind)[name]) for name, item in data.items()})
    if isinstance(data, dict):
        key_type, value_type = typing.get_args(annotation)[0], _value_type(annotation)
        items = {key_type(key): decode(item, value_type) for key, item in data.items()}
        return items if kind is Mapping else kind(items)
    if isinstance(data, list):
        items = map(decode, data, _item_types(annotation, len(data)))
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is bytes:
        return b""
    return kind(data) if isinstance(kind, enum.EnumMeta) else data


_hints = functools.cache(typing.get_type_hints)


@functools.cache
def _message_classes():
    """The programs and events of the core and of the features, by name."""
    package = Path(pytest_dataloader.__file__).parent
    files = [*package.glob("protocol/*.py"), *package.glob("features/*/messages.py")]
    names = [".".join(file.relative_to(package.parent).with_suffix("").parts) for file in files]
    return {
        kind.__name__: kind
        for name in names
        for kind in vars(importlib.import_module(name)).values()
        if isinstance(kind, type) and kind.__module__ == name
    }


def _choices(annotation):
    """The members of a union, without None. Any other annotation has none."""
    if typing.get_origin(annotation) not in (types.UnionType, typing.Union):
        return []
    return [each for each in typing.get_args(annotation) if each is not types.NoneType]


def _default(declared):
    if declared.default_factory is dataclasses.MISSING:
        return declared.default
    return declared.default_factory()


def _value_type(mapping):
    """A Counter's annotation names only its keys."""
    return (*typing.get_args(mapping), int)[1]


def _item_types(sequence, length):
    if hasattr(sequence, "_fields"):
        return list(_hints(sequence).values())
    arguments = typing.get_args(sequence)
    if len(arguments) == 1 or arguments[-1] is Ellipsis:
        return [arguments[0]] * length
    return arguments
