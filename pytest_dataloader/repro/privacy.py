"""Takes credentials and the home directory out of files that get posted in public.

Every script and bug report passes through here, in the controller, before it is written. A cleaned
script must still compile, and its paths must still work for the user who made it.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator

REDACTED = "REDACTED"
#: A shorter value would be replaced wherever it turns up by chance.
_SHORTEST_IN_ENVIRONMENT = 6
_SHORTEST_IN_CODE = 4
#: A secret that is a shorter word than this may also be a name in the code.
_SHORTEST_UNMISTAKABLE = 12
#: A tokenizer's `pad_token` and its like are no secrets.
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
    if not home:
        # The home directory is the root, so this pattern matches nothing.
        return re.compile("(?!)")
    return re.compile(rf"(?<![\w./]){re.escape(home)}(?![\w.-])")


def _environment_secrets() -> Iterator[str]:
    for name, value in os.environ.items():
        if len(value) < _SHORTEST_IN_ENVIRONMENT or name in ("PWD", "OLDPWD"):
            continue
        if _SECRET_NAME.search(name) or name.endswith("_KEY"):
            yield value


def clean_text(text: str, secrets: frozenset[str] = frozenset()) -> str:
    # The longest goes first, since it may contain another.
    for secret in sorted({*secrets, *_environment_secrets()}, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _SECRET_TEXT.sub(REDACTED, text)
    text = _IN_A_QUERY.sub(rf"\1{REDACTED}", text)
    return _home().sub("~", text)


def _named_values(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                # In `config["token"]`, the key must come last to be recognised.
                yield ast.unparse(target).rstrip("]'\""), node.value
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target), node.value
        elif isinstance(node, ast.keyword):
            yield node.arg or "", node.value
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                yield str(getattr(key, "value", "")), value
        elif isinstance(node, ast.arguments):
            names = [each.arg for each in reversed([*node.posonlyargs, *node.args])]
            yield from zip(names, reversed(node.defaults), strict=False)
            yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        elif isinstance(node, ast.Call) and len(node.args) == 2:
            # It may be a call such as `getenv(name, default)`.
            yield str(getattr(node.args[0], "value", "")), node.args[1]


def secrets_in(source: str) -> frozenset[str]:
    """The strings that the code keeps under a name such as `password`."""
    secrets = set()
    for name, node in _named_values(ast.parse(source)):
        if not (_SECRET_NAME.search(name) and isinstance(node, ast.Constant)):
            continue
        value = node.value
        if isinstance(value, bytes):
            value = value.decode("latin-1")
        if isinstance(value, str) and len(value) >= _SHORTEST_IN_CODE:
            secrets.add(value)
    return frozenset(secrets)


def clean_source(source: str, secrets: frozenset[str] = frozenset()) -> str:
    """Changes only strings and comments, and keeps paths below the home directory working."""
    secrets |= secrets_in(source)
    strings, formatted = _constants_of(ast.parse(source))
    for part in formatted:
        secrets |= {match[0].partition("=")[2] for match in _IN_A_QUERY.finditer(str(part.value))}
    text = _clean_strings(source, strings, secrets)
    # What is left is in comments, bytes and f-strings.
    for secret in {*_environment_secrets(), *secrets}:
        pattern = re.escape(secret)
        if secret.isidentifier() and len(secret) < _SHORTEST_UNMISTAKABLE:
            # It is replaced only where it ends a string, or a part of a query.
            pattern += "(?=['\"&])"
        text = re.sub(pattern, REDACTED, text)
    return _home().sub("~", _SECRET_TEXT.sub(REDACTED, text))


def _constants_of(tree: ast.AST) -> tuple[list[ast.Constant], list[ast.Constant]]:
    """The plain strings, and the constants within f-strings, which cannot be replaced whole."""
    in_f_strings: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            in_f_strings.update(ast.walk(node))
    constants = [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    plain = [node for node in constants if isinstance(node.value, str) and node not in in_f_strings]
    return plain, [node for node in constants if node in in_f_strings]


def _clean_strings(source: str, strings: list[ast.Constant], secrets: frozenset[str]) -> str:
    # A node's columns count bytes. Working from the end keeps the earlier positions true.
    lines = source.encode().splitlines(keepends=True)
    needs_os = False
    for node in sorted(strings, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        value = str(node.value)
        cleaned = clean_text(value, secrets)
        if cleaned == value:
            continue
        expression = repr(cleaned)
        if cleaned.startswith("~") and not value.startswith("~"):
            expression = f"os.path.expanduser({expression})"
            needs_os = True
        _replace_node(lines, node, expression)
    text = b"".join(lines).decode()
    if needs_os and "\nimport os\n" not in text:
        # Every script has this line, and `os` sorts after it.
        neighbour = "\nimport multiprocessing\n"
        text = text.replace(neighbour, f"{neighbour}import os\n", 1)
    return text


def _replace_node(lines: list[bytes], node: ast.expr, expression: str) -> None:
    first = node.lineno - 1
    last = (node.end_lineno or node.lineno) - 1
    before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
    lines[first : last + 1] = [before + expression.encode() + after]
