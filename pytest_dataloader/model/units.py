"""Sizes in bytes, read and written in binary units as Docker and tmpfs do."""

from __future__ import annotations

import mmap
import re

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAGE = mmap.PAGESIZE

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])i?)?b?", re.I | re.A)


def parse_size(value: object) -> int:
    """Bytes from `256M`, `256 MiB`, `0.25g` or a plain number."""
    match = None if isinstance(value, bool) else _SIZE.fullmatch(str(value).strip())
    if match:
        # Every process of a run imports this module, and few give a size.
        from decimal import Decimal

        number, unit = Decimal(match[1]), match[2]
        size = int(number * 1024 ** (" kmgt".index(unit.lower()) if unit else 0))
        # A fraction with no unit is a forgotten unit, not a number of bytes.
        if 0 < size < 2**62 and (unit or number == size):
            return size
    raise ValueError("is not a size. Write one above zero, such as 256M, 1.5G or 268435456")


def show_size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            digits = 1 if abs(size) >= 100 * unit else 2
            return f"{size / unit:.{digits}f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{int(size)} B"


def whole_pages(size: int) -> int:
    """What a file of this size takes in a tmpfs."""
    return -(-size // PAGE) * PAGE


def whole_mib(size: float) -> int:
    return max(1, -int(-size // MIB))


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
