"""Plays a user who copies the code out of a finding into their own module."""

import importlib
import itertools
import re
import sys
import textwrap

import pytest

PRELUDE = """\
import array, collections, functools, itertools, os, pathlib, pickle, random, threading, time, zlib
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info
from loaders import MIB, share
"""
_numbers = itertools.count()


def code_in(found):
    """The blocks of code that follow the first fix."""
    fixes = found.text[found.text.index("Fix:") :]
    blocks = re.findall(r"^    .*(?:\n+    .*)*", fixes, re.MULTILINE)
    return [textwrap.dedent(block) for block in blocks]


def prose_of(found):
    return " ".join(found.text.split())


def pasted(source, **blocks):
    """Puts each block in place of the comment that names it, as `fix` for `# FIX`."""
    for name, block in blocks.items():
        source, places = re.subn(
            rf"^( *)# {name.upper()}$",
            lambda match, block=block: textwrap.indent(block, match[1]),
            source,
            flags=re.MULTILINE,
        )
        assert places, f"the source has no place for {name}"
    return source


class Editor:
    """Saves sources as modules that spawned workers can import."""

    def __init__(self, folder):
        self.folder, self.names = folder, []

    def save(self, source, name=None, **blocks):
        """A module that is saved under its old name is imported afresh."""
        name = name or f"users_code_{next(_numbers)}"
        text = PRELUDE + pasted(textwrap.dedent(source), **blocks)
        (self.folder / f"{name}.py").write_text(text)
        self.names.append(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)


@pytest.fixture(name="editor")
def editor_fixture(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    made = Editor(tmp_path)
    yield made
    for name in made.names:
        sys.modules.pop(name, None)


def as_list(batch):
    return batch.tolist()


def values_of(result):
    """The samples of a run with `step=as_list`, which must have passed."""
    assert result.ok, "\n".join(each.text for each in result.findings)
    return [value for batch in result.steps for value in batch]


def assert_fresh_noise(result, length, epochs=2):
    """Each epoch has each index once, and the noise that is added to it never repeats."""
    values = values_of(result)
    for epoch in range(epochs):
        indices = sorted(int(value) for value in values[epoch * length : (epoch + 1) * length])
        assert indices == list(range(length))
    assert len({round(value % 1, 11) for value in values}) == len(values) == epochs * length
