"""Keeps the user's text and home directory out of scripts, which get posted in public.

No pattern knows every secret, so a script keeps a text only if the fault needs it. `Texts` finds
the candidates in a script's source, and its `search` learns by trials which of them can go. It runs
in the controller. A cleaned script must still compile, and its paths must still work for its maker.
"""

from __future__ import annotations

import ast
import io
import os
import re
import string
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from pytest_dataloader.features.repro import data_paths
from pytest_dataloader.model.redaction import REDACTED, is_secret, random_parts, redact, redactor

#: What stands in for each text that is taken out. Bytes are held as Latin-1.
Withheld = Mapping[str, str]

#: A shorter text, such as a file's mode or a separator, goes only if its name is a secret's.
_SHORTEST_TRIED = 5
_SHORTEST_SECRET = 4
#: A key of this form names a field, as an attribute's name does.
_FIELD_NAME = re.compile(r"[a-z_]{1,24}")
_PLAIN_PATH = re.compile(r"[a-z_.]*/[a-z_./]*")
#: A word of a sentence, or something too short to be a secret.
_WORD = re.compile(r"\(?[A-Za-z][a-z'-]*[,.:;!?)]*|.{,4}")
_PYTHONS_WORDS = {"ascii", "latin-1", "utf-8", "spawn", "forkserver", "file_system"}
#: The parts of a URL, a connection string or a header.
_PART = re.compile(r"[^\s:=;,&/@?'\"]{6,}")
#: With another host or bucket, a trial would call on a stranger.
_ADDRESS = re.compile(r"(?<=[/@])[\w.-]+\.[a-z]{2,}|(?<=://)[\w.-]+(?=/|$)|\b[\w-]+(\.[\w-]+){2,}")
_LOOK_ALIKE = str.maketrans(string.ascii_letters + string.digits, "a" * 26 + "A" * 26 + "0" * 10)
_READ_VARIABLES = ("getenv", "environ.get")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Texts:
    """The user's strings and bytes in one script."""

    #: Those that are kept under a name such as `password`. They go whatever the fault needs.
    secrets: tuple[str, ...] = ()
    #: Those that go unless the fault needs them.
    doubtful: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: str, frame: str) -> Texts:
        """`frame` is the same script without any of the user's code or values."""
        tree = ast.parse(source)
        secrets = dict.fromkeys(
            text
            for name, node in _named_values(tree)
            if len(text := _text_of(node)) >= _SHORTEST_SECRET and is_secret(name, text)
        )
        public = {*_texts_in(ast.parse(frame)), *_wording_of(tree), *_PYTHONS_WORDS, *vars(torch)}
        paths = [place.written for place in data_paths.named_in(source) if place.written]

        def is_doubtful(text: str) -> bool:
            if text in public or text in secrets or _PLAIN_PATH.fullmatch(text):
                return False
            is_data = any(data_paths.is_within(text, path) for path in paths)
            return len(text.strip()) >= _SHORTEST_TRIED and not is_data

        return cls(tuple(secrets), tuple(filter(is_doubtful, dict.fromkeys(_texts_in(tree)))))

    def without(self, texts: Iterable[str] = ()) -> dict[str, str]:
        """Takes out the secrets and these. Texts that differed still differ."""
        gone = enumerate([*self.secrets, *texts], 1)
        return {text: f"{REDACTED}_{number}" if number > 1 else REDACTED for number, text in gone}

    def search(
        self, shows_fault: Callable[[Withheld], bool], is_spent: Callable[[], bool]
    ) -> tuple[Withheld, bool]:
        """What to take out, and whether the fault was seen without it.

        A text stays only if the fault went when that one text did, so an untried one is taken out.
        Then the parts of those that stay are tried, each with a stand-in of the same form.
        """
        gone, needed = _sift(self.doubtful, lambda some: shows_fault(self.without(some)), is_spent)
        if len(gone) + len(needed) < len(self.doubtful):
            return self.without(text for text in self.doubtful if text not in needed), False
        whole = self.without(gone)

        def with_look_alikes(parts: list[str]) -> Withheld:
            return whole | {part: part.translate(_LOOK_ALIKE) for part in parts}

        parts = list(dict.fromkeys(part for text in needed for part in _parts_of(text)))
        gone, _ = _sift(parts, lambda some: shows_fault(with_look_alikes(some)), is_spent)
        return with_look_alikes(gone), True


def _sift(
    items: Iterable[str], can_go: Callable[[list[str]], bool], is_spent: Callable[[], bool]
) -> tuple[list[str], list[str]]:
    """Those that can go together, and those that cannot. Any others were not reached in time."""
    gone: list[str] = []
    needed: list[str] = []
    #: Each group comes with the size that `gone` has if all before it in its half went. The group
    #: then holds what made their parent fail, and needs no trial of its own.
    waiting: list[tuple[list[str], int | None]] = [(list(items), None)]
    while waiting:
        group, blamed_at = waiting.pop()
        if not group:
            continue
        if len(gone) != blamed_at:
            if is_spent():
                break
            if can_go([*gone, *group]):
                gone += group
                continue
        if len(group) == 1:
            needed += group
        else:
            half = len(group) // 2
            waiting += [(group[half:], len(gone) + half), (group[:half], None)]
    return gone, needed


def _parts_of(text: str) -> list[str]:
    if " " in text or (text.isalpha() and text.islower()):
        text = " ".join(each for each in text.split() if not _WORD.fullmatch(each))
    parts = _PART.findall(_ADDRESS.sub(" ", text))
    return [part for part in parts if part.translate(_LOOK_ALIKE) != part]


def _text_of(node: ast.AST | None) -> str:
    value = node.value if isinstance(node, ast.Constant) else ""
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return value if isinstance(value, str) else ""


def _texts_in(tree: ast.AST) -> list[str]:
    return [text for node in ast.walk(tree) if (text := _text_of(node))]


def _wording_of(tree: ast.AST) -> Iterator[str]:
    """The texts that are code and no values: names, annotations, formats and errors' sentences."""
    for node in ast.walk(tree):
        yield from (getattr(node, field, None) or "" for field in ("id", "attr", "arg", "name"))
        for field in ("annotation", "returns", "format_spec"):
            if part := getattr(node, field, None):
                yield from _texts_in(part)
        if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("environ"):
            yield _text_of(node.slice)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_READ_VARIABLES):
            yield from map(_text_of, node.args[:1])
        elif isinstance(node, ast.Subscript | ast.Dict):
            keys = node.keys if isinstance(node, ast.Dict) else [node.slice]
            yield from filter(_FIELD_NAME.fullmatch, map(_text_of, keys))
        elif message := getattr(node, "exc", None) or getattr(node, "msg", None):
            yield from (text for text in _texts_in(message) if _is_prose(text))


def _is_prose(text: str) -> bool:
    return all(map(_WORD.fullmatch, text.split()))


def _named_values(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield ast.unparse(target), node.value
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target), node.value
        elif isinstance(node, ast.keyword):
            yield node.arg or "", node.value
        elif isinstance(node, ast.Dict):
            yield from zip(map(_text_of, node.keys), node.values, strict=True)
        elif isinstance(node, ast.arguments):
            names = [each.arg for each in reversed([*node.posonlyargs, *node.args])]
            yield from zip(names, reversed(node.defaults), strict=False)
            yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        elif isinstance(node, ast.Call) and len(node.args) == 2:
            # It may be a call such as `getenv(name, default)`.
            yield _text_of(node.args[0]), node.args[1]


def without_remarks(source: str) -> str:
    """No fault needs a comment or a docstring, and either may hold a secret."""
    # Code that does not compile must raise the parser's error, and not the tokenizer's.
    ast.parse(source)
    lines = io.StringIO(source).readlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            code = lines[row - 1][:column].rstrip()
            lines[row - 1] = f"{code}\n" if code else ""
    source = "".join(lines)
    encoded = source.encode().splitlines(keepends=True)
    owners = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _DOCUMENTED)]
    documented = [owner for owner in owners if ast.get_docstring(owner) is not None]
    for owner in sorted(documented, key=lambda each: each.body[0].lineno, reverse=True):
        docstring, *rest = owner.body
        if rest and rest[0].lineno > (docstring.end_lineno or 0):
            first = docstring.lineno - 1
            del encoded[first : docstring.end_lineno]
            if not encoded[first].strip():
                del encoded[first]
        else:
            _replace_node(encoded, docstring, "pass")
    return b"".join(encoded).decode().rstrip("\n")


def _without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip(os.sep)
    if not home:
        return text
    return re.sub(rf"(?<![\w./]){re.escape(home)}(?![\w.-])", "~", text)


def clean_text(text: str, withheld: Iterable[str] = ()) -> str:
    """For prose, which may quote all or a part of what its script goes without."""
    parts = [part for each in withheld for part in (each, *random_parts(each))]
    return _without_home(redact(text, parts))


def clean_signs(signs: Iterable[str], withheld: Iterable[str]) -> list[str]:
    """A sign that quotes an error's first words ends before any word that is taken out."""
    gone = "|".join(re.escape(re.escape(text)) for text in [REDACTED, *withheld])
    return [re.sub(rf"(?<=\\ )['\"]?(?:{gone})(?![A-Za-z]).*", "", sign) for sign in signs]


def clean_source(source: str, withheld: Withheld) -> str:
    """Changes only strings and bytes, and keeps paths below the home directory working."""
    clean = _cleaner(withheld)
    # A node's columns count bytes. Working from the end keeps the earlier positions true.
    lines = source.encode().splitlines(keepends=True)
    needs_os = False
    tree = ast.parse(source)
    # The header was cleaned as prose, so that it keeps its layout.
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    literals = [literal for statement in body for literal in _literals_in(statement)]
    for node in sorted(literals, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        before = _texts_in(node)
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and (text := _text_of(part)):
                is_bytes = isinstance(part.value, bytes)
                part.value = clean(text).encode("latin-1") if is_bytes else clean(text)
        if _texts_in(node) == before:
            continue
        expression = ast.unparse(node)
        if _texts_in(node)[0].startswith("~") and not before[0].startswith("~"):
            expression = f"os.path.expanduser({expression})"
            needs_os = True
        _replace_node(lines, node, expression)
    text = b"".join(lines).decode()
    if needs_os and "\nimport os\n" not in text:
        # Every script has this line, and `os` sorts after it.
        neighbour = "\nimport multiprocessing\n"
        text = text.replace(neighbour, f"{neighbour}import os\n", 1)
    return text


def _cleaner(withheld: Withheld) -> Callable[[str], str]:
    redact_text = redactor(withheld)

    def clean(text: str) -> str:
        if text in withheld:
            return withheld[text]
        text = _PART.sub(lambda part: withheld.get(part[0], part[0]), text)
        return _without_home(redact_text(text))

    return clean


def _literals_in(node: ast.AST) -> Iterator[ast.expr]:
    """An f-string counts as one, since before Python 3.12 its parts have no true positions."""
    if isinstance(node, ast.Constant | ast.JoinedStr | getattr(ast, "TemplateStr", ast.JoinedStr)):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _literals_in(child)


def _replace_node(lines: list[bytes], node: ast.expr | ast.stmt, expression: str) -> None:
    first = node.lineno - 1
    last = (node.end_lineno or node.lineno) - 1
    before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
    lines[first : last + 1] = [before + expression.encode() + after]
