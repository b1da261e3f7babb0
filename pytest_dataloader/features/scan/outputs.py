"""A scan's result as JSON, as HTML, and as lists that a `Subset` or a shell can use.

A key of the JSON may be added but never renamed or removed, since users store it.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from dataclasses import asdict

from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.model.redaction import printable, redactor
from pytest_dataloader.report import data, html

SCHEMA = 1
#: A spreadsheet would run a cell that begins with one of these.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def document(scan: Scan) -> data.Json:
    return {
        "schema": SCHEMA,
        "environment": data.environment(),
        "total": scan.total,
        "read": scan.read,
        "complete": scan.complete,
        "read_from": scan.read_from,
        "read_until": scan.read_until,
        "caveats": scan.caveats,
        "bad": [asdict(sample) for sample in scan.bad],
    }


def page(scan: Scan) -> str:
    return (
        html.templates()
        .get_template("features/scan/page.html")
        .render(scan=scan, about=data.environment())
    )


def _lines(lines: Iterable[object]) -> str:
    redact = redactor()
    return "".join(f"{redact(str(line))}\n" for line in lines)


def indices(scan: Scan) -> str:
    """Where the source gives several loaders, each index follows its loader's name and a tab."""
    return _lines(
        f"{sample.loader}\t{sample.index!r}" if sample.loader else repr(sample.index)
        for sample in scan.bad
    )


def fits_a_line(file: str) -> bool:
    return file.isprintable()


def _as_argument(file: str) -> str:
    """So that neither a command takes it for an option, nor a spreadsheet for a formula."""
    return f"./{file}" if file.startswith(_FORMULA) else file


def files(scan: Scan) -> str:
    return _lines(map(_as_argument, filter(fits_a_line, scan.files)))


def table(scan: Scan) -> str:
    """CSV, with a row for each bad sample. Its files are on separate lines of one cell."""
    redact = redactor()

    def cell(value: object) -> object:
        if value is None or isinstance(value, int | float):
            return value
        text = printable(redact(str(value)))
        return f"'{text}" if text.startswith(_FORMULA) else text

    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(["index", "code", "cause", "files", "id", "record", "loader"])
    for sample in scan.bad:
        listed = "\n".join(map(_as_argument, sample.files))
        row = [
            sample.index,
            sample.code,
            sample.cause,
            listed,
            sample.id,
            sample.record,
            sample.loader,
        ]
        writer.writerow(map(cell, row))
    return output.getvalue()
