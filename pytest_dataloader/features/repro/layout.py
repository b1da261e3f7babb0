"""Lays out pieces of Python source as a formatter would. For scripts, in the controller."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable

_WIDTH = 100
_INDENT = "    "
MAIN_GUARD = 'if __name__ == "__main__":\n    main()'


def indented(lines: Iterable[str]) -> list[str]:
    return [_INDENT + line for line in lines]


def module(header: Iterable[str], imports: Iterable[str], blocks: Iterable[str]) -> str:
    top = f"{docstring(header)}\n\n{_import_lines(imports)}"
    return "\n\n\n".join([top, *filter(None, blocks)]) + "\n"


def docstring(paragraphs: Iterable[str]) -> str:
    """The user's text stays text, whatever quotes and backslashes it has."""
    text = "\n\n".join(map(_wrapped, paragraphs))
    escaped = text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    return f'"""{escaped}\n"""'


def _wrapped(paragraph: str) -> str:
    wrapper = textwrap.TextWrapper(
        _WIDTH - len(_INDENT), break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, paragraph.splitlines()))


def _import_lines(imports: Iterable[str]) -> str:
    sections: dict[int, list[str]] = {}
    for line in _merged(imports):
        sections.setdefault(_section_of(line), []).append(line)
    return "\n\n".join("\n".join(sections[number]) for number in sorted(sections))


def _merged(imports: Iterable[str]) -> list[str]:
    """Sorts the plain imports first, and gives each module one `from` line."""
    lines = []
    members: dict[str, list[str]] = {}
    for line in sorted(imports):
        if match := re.fullmatch(r"from (\S+) import (.+)", line):
            members.setdefault(match[1], []).append(match[2])
        else:
            lines.append(line)
    for source, names in members.items():
        lines.append(f"from {source} import {', '.join(names)}")
    return lines


def _section_of(line: str) -> int:
    package = line.split()[1].partition(".")[0]
    if package == "__future__":
        return 0
    if package in sys.stdlib_module_names:
        return 1
    return 2


def function(signature: str, body: Iterable[str]) -> str:
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(body)).strip("\n")
    return f"def {signature}:\n{textwrap.indent(text, _INDENT)}"


def main_function(
    workers: int, start: str, body: Iterable[str], options: Iterable[str] = ()
) -> str:
    flags = [
        "parser = argparse.ArgumentParser()",
        f'parser.add_argument("--workers", type=int, default={workers})',
        f'parser.add_argument("--start", default="{start}")',
        *options,
        "args = parser.parse_args()",
        "multiprocessing.set_start_method(args.start, force=True)",
    ]
    return function("main()", [*flags, *body])


def call(head: str, arguments: list[str]) -> str:
    """A call in a function's body, on as few lines as fit."""
    room = _WIDTH - len(_INDENT)
    joined = ", ".join(arguments)
    one_line = f"{head}({joined})"
    if len(one_line) <= room:
        return one_line
    rows = [joined]
    if len(_INDENT + joined) > room:
        rows = [f"{argument}," for argument in arguments]
    return "\n".join([f"{head}(", *indented(rows), ")"])


def listing(variable: str, items: list[str]) -> str:
    """An assignment of a list of strings in a function's body."""
    one_line = f"{variable} = {items!r}"
    if len(_INDENT + one_line) <= _WIDTH:
        return one_line
    return "\n".join([f"{variable} = [", *indented(f"{item!r}," for item in items), "]"])


def keywords(options: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]
