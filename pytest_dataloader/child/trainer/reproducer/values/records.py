"""Writes values that are too long for source to files, which the script reads. In the trainer.

Nothing is pickled but a plain tensor, so the script's reader need not trust the files.
"""

from __future__ import annotations

import ast
import contextlib
import io
import os
import re
from pathlib import Path
from typing import Any

import torch

from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter
from pytest_dataloader.model.units import show_size
from pytest_dataloader.protocol.drafts import DATA_LIMIT

#: Reading back a longer container would take minutes.
_MOST_ITEMS = 100_000
_LONGEST_NAME = 40


def write_text(writer: ValueWriter, text: str | bytes, hint: str) -> str:
    if isinstance(text, bytes):
        return f"{_saved(writer, text, hint, '.bin')}.read_bytes()"
    # Reading the file as text would change its line endings.
    file = _saved(writer, text.encode(errors="surrogatepass"), hint, ".txt")
    return f'{file}.read_bytes().decode(errors="surrogatepass")'


def write_container(writer: ValueWriter, value: Any, hint: str) -> str | None:
    """None unless it holds only what Python can write as a literal."""
    if len(value) <= _MOST_ITEMS:
        with contextlib.suppress(ValueError, SyntaxError):
            literal = ascii(value)
            if ast.literal_eval(literal) == value:
                file = _saved(writer, literal.encode(), hint, ".txt")
                return f"{writer.imported('ast')}.literal_eval({file}.read_text())"
    return None


def write_tensor(writer: ValueWriter, tensor: Any, hint: str) -> str:
    _check_size(writer, tensor.numel() * tensor.element_size(), hint)
    content = io.BytesIO()
    # A view would take all of its storage along.
    torch.save(tensor.detach().clone().requires_grad_(tensor.requires_grad), content)
    return f"torch.load({_saved(writer, content.getvalue(), hint, '.pt')}, weights_only=True)"


def write_array(writer: ValueWriter, array: Any, hint: str) -> str:
    import numpy

    _check_size(writer, array.nbytes, hint)
    content = io.BytesIO()
    numpy.save(content, array, allow_pickle=False)
    file = _saved(writer, content.getvalue(), hint, ".npy")
    return f"{writer.imported('numpy', alias='np')}.load({file})"


def _check_size(writer: ValueWriter, size: int, hint: str) -> None:
    if size + sum(map(os.path.getsize, writer.records)) > DATA_LIMIT:
        raise Unwritable(f"{hint}, which takes the data over {show_size(DATA_LIMIT)},")


def _saved(writer: ValueWriter, content: bytes, hint: str, suffix: str) -> str:
    """Saves the content, and returns an expression for its path."""
    assert writer.style.records
    _check_size(writer, len(content), hint)
    words = re.sub(r"\W+", "_", hint)[:_LONGEST_NAME]
    path = Path(writer.style.records, f"{words}_{len(writer.records)}{suffix}")
    path.write_bytes(content)
    writer.records.append(str(path))
    return f"{writer.imported('pathlib')}.Path({str(path)!r})"
