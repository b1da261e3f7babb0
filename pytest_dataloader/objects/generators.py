"""Finds random generators, in the trainer and in workers, and reads and moves their state.

A generator may be of the user's own subclass, so only the base classes' methods are called.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import time
import types
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.graph import is_a, qualified, walk
from pytest_dataloader.protocol.samples import LOCAL, GeneratorHome

#: Moving a generator on skips this many draws. A prime is no multiple of a sample's draws.
_SKIPPED_DRAWS = 10_007
_MONAI_PIPELINE = "monai.transforms.compose.Compose"
_MONAI_RANDOM = "monai.transforms.transform.Randomizable"
_ALBUMENTATIONS = (
    "albumentations.core.composition.BaseCompose",
    "albumentations.core.transforms_interface.BasicTransform",
)


def _numpy_random() -> Any:
    return sys.modules.get("numpy.random")


def is_generator(value: Any) -> bool:
    numpy = _numpy_random()
    kinds = (numpy.Generator, numpy.RandomState) if numpy else ()
    return is_a(value, (random.Random, torch.Generator, *kinds))


def global_ones() -> dict[str, Any]:
    """The process-wide generators. Their names, unlike paths, begin with `<`."""
    found = {"<random>": random.random.__self__, "<torch>": torch.default_generator}  # type: ignore[attr-defined]
    if numpy := _numpy_random():
        found["<numpy.random>"] = numpy.mtrand._rand
    return found


def stored_in(roots: Mapping[str, Any]) -> dict[str, Any]:
    shared = {id(generator) for generator in global_ones().values()}
    return {
        path: value
        for path, value in walk(roots, code=True, stop=is_generator)
        if is_generator(value) and id(value) not in shared
    }


def local_to(stream: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """Those that only a variable of a suspended `__iter__` holds, or of what that yields from."""
    found, seen = {}, set(map(id, known.values()))
    while is_a(stream, types.GeneratorType) and stream.gi_frame:
        variables = stream.gi_frame.f_locals
        for name, value in variables.items():
            if is_generator(value) and id(value) not in seen:
                seen.add(id(value))
                found[f"{LOCAL}{name} of {stream.gi_code.co_name}"] = value
        if type(variables) is dict:
            # Before Python 3.13 this is a copy that the frame keeps, with all that it leads to.
            variables.clear()
        stream = stream.gi_yieldfrom
    return found


def _kind(generator: Any) -> str:
    if is_a(generator, random.Random):
        return "Random"
    if is_a(generator, torch.Generator):
        return "torch.Generator"
    return "numpy.Generator" if is_a(generator, _numpy_random().Generator) else "RandomState"


def _bits(generator: Any) -> Any:
    return _numpy_random().Generator.bit_generator.__get__(generator)


def state_of(generator: Any) -> bytes:
    if is_a(generator, random.SystemRandom):
        # It has no state and never repeats itself, so it must never compare equal.
        return str(time.time_ns()).encode()
    match _kind(generator):
        case "Random":
            return pickle.dumps(random.Random.getstate(generator))
        case "torch.Generator":
            return bytes(torch.Generator.get_state(generator).tolist())
        case "numpy.Generator":
            return pickle.dumps(_bits(generator).state)
        case _:
            return pickle.dumps(_numpy_random().RandomState.get_state(generator, legacy=False))


def digests(generators: Mapping[str, Any]) -> dict[str, int]:
    return {path: zlib.crc32(state_of(generator)) for path, generator in generators.items()}


def restore(generator: Any, state: bytes) -> None:
    # The same path may hold another kind of generator in this run.
    with contextlib.suppress(Exception):
        match _kind(generator):
            case "Random":
                random.Random.setstate(generator, pickle.loads(state))
            case "torch.Generator":
                torch.Generator.set_state(generator, torch.tensor(list(state), dtype=torch.uint8))
            case "numpy.Generator":
                _bits(generator).state = pickle.loads(state)
            case _:
                _numpy_random().RandomState.set_state(generator, pickle.loads(state))


def move_on(generator: Any) -> None:
    """Skips enough draws that what follows does not merely lag behind what would have."""
    match _kind(generator):
        case "Random":
            random.Random.getrandbits(generator, 32 * _SKIPPED_DRAWS)
        case "torch.Generator":
            device = torch.Generator.device.__get__(generator)
            torch.rand(_SKIPPED_DRAWS, generator=generator, device=device)
        case "numpy.Generator":
            _numpy_random().Generator.random(generator, _SKIPPED_DRAWS)
        case _:
            _numpy_random().RandomState.random_sample(generator, _SKIPPED_DRAWS)


@changes.condition(
    "`seed` makes a run repeat.",
    test="test_the_seed_makes_a_run_repeat",
)
def seed_globals(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def seed_globals_by_chance() -> None:
    """As they are in a new interpreter."""
    random.seed()
    torch.default_generator.seed()
    if numpy := _numpy_random():
        numpy.seed()


class Homes:
    """Learns where generators are kept, so that a finding can say how to seed them."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._told: set[str] = set()

    def of_new(self, generators: Mapping[str, Any]) -> dict[str, GeneratorHome]:
        """The homes of those that were not asked about before."""
        new = {path: each for path, each in generators.items() if path not in self._told}
        if not new:
            return {}
        self._told.update(new)
        is_stream = is_a(self._roots.get("dataset"), torch.utils.data.IterableDataset)
        objects = {}
        # The walk is costly, and says nothing about the global generators of a map-style dataset.
        if is_stream or not new.keys() <= global_ones().keys():
            objects = dict(walk(self._roots, code=True, stop=is_generator))
        stream_class = _first_stream_class(objects) if is_stream else None
        return {path: _home(path, each, objects, stream_class) for path, each in new.items()}


def _first_stream_class(objects: Mapping[str, Any]) -> str | None:
    for value in objects.values():
        if _is_users_stream(value):
            return type(value).__name__
    return None


def _home(
    path: str, generator: Any, objects: Mapping[str, Any], stream_class: str | None
) -> GeneratorHome:
    """`stream_class` names the stream that draws from the generators which no stream holds."""
    if path.startswith("<"):
        return GeneratorHome(path, _kind(generator), None, stream_class)
    prefixes = (path[:end] for end, character in enumerate(path) if character in ".[")
    holders = {prefix: objects[prefix] for prefix in prefixes if prefix in objects}
    owner, kind = _pipeline(holders) or (path, _kind(generator))
    for name, value in {**holders, path: generator}.items():
        if module := _module_of(name, value):
            return GeneratorHome(owner, kind, module, stream_class)
    for name, value in reversed(holders.items()):
        if stream_class and _is_users_stream(value):
            return GeneratorHome(owner, kind, None, type(value).__name__, name)
    return GeneratorHome(owner, kind)


def _pipeline(holders: dict[str, Any]) -> tuple[str, str] | None:
    """The outermost of a library's transforms that passes a seed down to the generator.

    Seeding that one also reaches the transforms that had not drawn yet when they were watched.
    """
    found = None
    for path, holder in reversed(holders.items()):
        bases = {qualified(kind) for kind in type(holder).__mro__}
        if bases.intersection(_ALBUMENTATIONS):
            found = path, "albumentations"
        elif _MONAI_PIPELINE in bases:
            found = path, "monai"
        elif _MONAI_RANDOM not in bases and not is_a(holder, (list, tuple)):
            break
    return found


def _module_of(path: str, value: Any) -> str | None:
    module, _, name = path.rpartition(".")
    is_global = module in sys.modules and vars(sys.modules[module]).get(name) is value
    return module if is_global else None


def _is_users_stream(value: Any) -> bool:
    if not is_a(value, torch.utils.data.IterableDataset):
        return False
    code = getattr(getattr(type(value), "__iter__", None), "__code__", None)
    return code is not None and origin_of(code.co_filename) == "user"
