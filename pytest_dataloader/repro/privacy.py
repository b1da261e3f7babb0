"""Takes credentials and the home directory out of files that get posted in public."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator

REDACTED = "REDACTED"
_SECRET_NAME = re.compile(
    r"passw|pwd$|secret|credential|authorization|bearer|cookie|signature"
    r"|(api|access|private|auth|account|license|session)[_-]?key"
    r"|(?<!pad_)(?<!unk_)(?<!bos_)(?<!eos_)(?<!sep_)(?<!cls_)(?<!mask_)token$",
    re.I,
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s@'\"]+(?=@)"  # a user and password in an address
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza)[\w-]{16,}"
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
    r"|(?<![\w/+])(?=[A-Za-z0-9+]*\d)(?=[\d+a-z]*[A-Z])(?=[\d+A-Z]*[a-z])[A-Za-z0-9+]{32,}={0,2}"
)
_IN_A_QUERY = re.compile(
    r"(?i)(\b\w*(?:password|passwd|secret|token|key|signature|sig)=)[^&\s'\";,(){}]{6,}"
)


def _home() -> re.Pattern[str]:
    home = os.path.expanduser("~").rstrip(os.sep)
    return re.compile(rf"(?<![\w./]){re.escape(home)}(?![\w.-])" if home else "(?!)")


def _environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if (
            len(value) >= 6
            and name not in ("PWD", "OLDPWD")
            and (_SECRET_NAME.search(name) or name.endswith("_KEY"))
        ):
            yield value


def clean_text(text: str, secrets: frozenset[str] = frozenset()) -> str:
    for secret in sorted({*secrets, *_environment()}, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _IN_A_QUERY.sub(rf"\1{REDACTED}", _SECRET_TEXT.sub(REDACTED, text))
    return _home().sub("~", text)


def _named_values(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from ((ast.unparse(target).rstrip("]'\""), node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target), node.value
        elif isinstance(node, ast.keyword):
            yield node.arg or "", node.value
        elif isinstance(node, ast.Dict):
            yield from (
                (str(getattr(k, "value", "")), v)
                for k, v in zip(node.keys, node.values, strict=True)
            )
        elif isinstance(node, ast.arguments):
            names = [each.arg for each in reversed([*node.posonlyargs, *node.args])]
            yield from zip(names, reversed(node.defaults), strict=False)
            yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        elif isinstance(node, ast.Call) and len(node.args) == 2:  # such as getenv(name, default)
            yield str(getattr(node.args[0], "value", "")), node.args[1]


def secrets_in(source: str) -> frozenset[str]:
    """The strings that the code keeps under a name such as `password`."""
    return frozenset(
        value.value if isinstance(value.value, str) else value.value.decode("latin-1")
        for name, value in _named_values(ast.parse(source))
        if _SECRET_NAME.search(name)
        and isinstance(value, ast.Constant)
        and isinstance(value.value, str | bytes)
        and len(value.value) >= 4
    )


def clean_source(source: str, secrets: frozenset[str] = frozenset()) -> str:
    """Changes only strings and comments, and keeps paths below the home directory working."""
    secrets |= secrets_in(source)
    tree = ast.parse(source)
    lines = source.encode().splitlines(keepends=True)
    inside = {
        id(part)
        for node in ast.walk(tree)
        if isinstance(node, ast.JoinedStr)
        for part in ast.walk(node)
    }
    strings = [
        n
        for n in ast.walk(tree)
        if isinstance(n, ast.Constant) and isinstance(n.value, str) and id(n) not in inside
    ]
    for node in ast.walk(tree):
        if id(node) in inside and isinstance(node, ast.Constant):
            secrets |= {each[0].partition("=")[2] for each in _IN_A_QUERY.finditer(str(node.value))}
    expands = False
    for node in sorted(strings, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        value = str(node.value)
        if (cleaned := clean_text(value, secrets)) != value:
            written = repr(cleaned)
            if cleaned.startswith("~") and not value.startswith("~"):
                written, expands = f"os.path.expanduser({written})", True
            last = (node.end_lineno or node.lineno) - 1
            line = (
                lines[node.lineno - 1][: node.col_offset]
                + written.encode()
                + lines[last][node.end_col_offset :]
            )
            lines[node.lineno - 1 : last + 1] = [line]
    text = b"".join(lines).decode()
    if expands and "\nimport os\n" not in text:
        text = text.replace(
            "\nimport multiprocessing\n", "\nimport multiprocessing\nimport os\n", 1
        )
    # What is left is in comments, bytes and f-strings. A short secret may equal a name there.
    for secret in {*_environment(), *secrets}:
        is_wordlike = secret.isidentifier() and len(secret) < 12
        text = re.sub(re.escape(secret) + "(?=['\"&])" * is_wordlike, REDACTED, text)
    return _home().sub("~", _SECRET_TEXT.sub(REDACTED, text))
