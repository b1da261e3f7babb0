"""Finds random generators, in the trainer and in workers, and reads and moves their state."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import time
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .graph import is_a, walk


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


def state_of(generator: Any) -> bytes:
    if is_a(generator, random.SystemRandom):
        return str(time.time_ns()).encode()
    if is_a(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if is_a(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if hasattr(generator, "bit_generator"):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def digests(generators: Mapping[str, Any]) -> dict[str, int]:
    return {path: zlib.crc32(state_of(generator)) for path, generator in generators.items()}


def restore(generator: Any, state: bytes) -> None:
    # The same path may hold another kind of generator in this run.
    with contextlib.suppress(Exception):
        if is_a(generator, random.Random):
            generator.setstate(pickle.loads(state))
        elif is_a(generator, torch.Generator):
            generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
        elif hasattr(generator, "bit_generator"):
            generator.bit_generator.state = pickle.loads(state)
        else:
            generator.set_state(pickle.loads(state))


def move_on(generator: Any) -> None:
    """Skips enough draws that what follows does not merely lag behind what would have."""
    draws = 10_007
    if is_a(generator, random.Random):
        generator.getrandbits(32 * draws)
    elif is_a(generator, torch.Generator):
        torch.rand(draws, generator=generator, device=generator.device)
    else:
        generator.random(draws)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
