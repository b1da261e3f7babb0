"""Takes credentials out of what is stored or sent. Any process may use it.

A secret is known in two ways. Its surroundings may give it away, as in `https://bob:...@host` or
`--password ...`. Or it is the value of a secret-like variable or argument of this process, and
then it is replaced wherever it turns up, such as in the message of an error.

Every pattern bounds what it may scan twice, so the cost is linear in the text.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "REDACTED"
#: A shorter value would be replaced wherever it turns up by chance.
_SHORTEST_SECRET = 4
#: A shorter value may be a word or a number, and so may be part of a longer one.
_SHORTEST_RANDOM = 8

#: These match a name whose words are in lower case and joined by underscores.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|(^|_)secrets?(_|$)|secret$|credentials?$"
    r"|(^|_)(pass|pwd|pw|auth|authorization|bearer|cookie|signature|sig)$"
    r"|(api|access|secret|private|auth|account|license|session|signing|encryption)_?key(_id)?$"
)
_TOKEN_NAME = re.compile(r"token(_\d+)?$")
_TOKENIZERS_NAME = re.compile(r"(^|_)(pad|unk|bos|eos|sep|cls|mask|start|end|special)_token$")
#: Such a name is only about a secret, as `password_file` is.
_HARMLESS_NAME = re.compile(r"_(file|path|dir|name|length|env|stdin)$|^(no|use|ask)_")
_SWITCH = re.compile(r"|true|false|none|null|yes|no|on|off|auto|\d{1,3}", re.I)

_URL_USER = re.compile(
    # A password may hold a slash, but digits before a slash are a port.
    r"(?<=://)(?:[^/\s'\"?#]{1,2000}|[\w.%+-]{0,200}:(?!\d*/|\\)[^\s@'\"]{1,200})(?=@)"
)
_KNOWN_FORM = re.compile(
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?<![\w-])(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza)"
    r"(?=[\w-]{0,60}[A-Za-z0-9]{16})[\w-]+"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
    r"|(?:(?<=Bearer )|(?<=Basic )|(?<=Token ))(?![A-Za-z]?[a-z-]+\b)[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)
#: `name=value`, `'name': 'value'`, `Name: value` or `--name value`. The value is only looked at,
#: so that the search goes on inside a harmless one.
_NAMED = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{2,100})(?P<link>['\"]?\]? ?[=:] ?| )"
    r"(?=b?(?P<quote>['\"])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\\n]){1,2000})"
    r"|(?P<bare>[^\s&;,'\"(){}<>\[\]=][^\s&;,'\"(){}<>\[\]]{0,2000}))"
)
#: Every name of a secret holds one of these, and most text holds none.
_HINT = re.compile(r"pass|pw|secret|cred|auth|bearer|cookie|sig|key|token", re.I)
#: In a line of code, this is where a secret comes from and not the secret.
_EXPRESSION = re.compile(r"(self|args|cfg|config|os)\.")

_remembered: set[str] = set()
#: Control characters, and the lone surrogates that no encoding can write.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """So that the user's text cannot drive a terminal, or break a file that holds it."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def remember(arguments: Iterable[str]) -> None:
    """Notes the secrets of a command line, or of `NAME=VALUE` words, for this process and forks.

    The environment and `sys.argv` need no such call.
    """
    _remembered.update(_secrets_of_arguments(tuple(arguments)))


def redactor(also: Iterable[str] = ()) -> Callable[[str], str]:
    """For many texts, since it reads the environment once. `also` holds more values to take out."""
    return functools.partial(_redact, known=_pattern_of(_known_secrets().union(also)))


def redact(text: str, also: Iterable[str] = ()) -> str:
    return redactor(also)(text)


def redact_data(data: Any) -> Any:
    """A copy of JSON-like data, with each string redacted. The keys of a dict stay as they are."""
    redact_text = redactor()

    def copy(value: Any) -> Any:
        if isinstance(value, str):
            return redact_text(value)
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item) for item in value]
        if isinstance(value, tuple):
            return tuple(copy(item) for item in value)
        return value

    return copy(data)


def redact_command(words: Sequence[str]) -> str:
    """The words as a shell would take them. Their secrets are remembered too."""
    remember(words)
    shown = list(words)
    for position, value in _secret_arguments(words):
        shown[position] = words[position].removesuffix(value) + REDACTED
    return shlex.join(redact_data(shown))


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, an argument or an attribute of this name and value is a credential."""
    if not _HINT.search(name) or _SWITCH.fullmatch(value) or value == REDACTED:
        return False
    is_variable = name.isupper()
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()
    is_path = os.path.isabs(value) if name == "pwd" else "." in value and os.path.exists(value)
    if is_path or _HARMLESS_NAME.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    if _TOKEN_NAME.search(name):
        # A tokenizer's tokens are short words, or marks such as <|endoftext|>.
        is_word = len(value) < _SHORTEST_RANDOM and value.isalpha()
        return not (is_word or value.startswith(("<", "[")) or _TOKENIZERS_NAME.search(name))
    # `label_key` names a column, and `wandb_key` holds a credential. Only the value can tell.
    is_column = len(value) < _SHORTEST_RANDOM or re.fullmatch(r"[a-z_./]+\d{0,2}", value)
    return name.endswith("_key") and not is_column and (is_variable or bool(random_parts(value)))


def random_parts(text: str) -> list[str]:
    """The long runs of letters and digits together, which words and numbers are not."""
    runs = re.findall(rf"[A-Za-z0-9]{{{_SHORTEST_RANDOM},}}", text)
    return [run for run in runs if not (run.isalpha() or run.isdigit())]


def _secret_arguments(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The position of each word that ends in a secret, and that secret."""
    for position, (before, word) in enumerate(itertools.pairwise(["", *words])):
        name, _, value = word.removeprefix("--arg=").partition("=")
        if re.fullmatch(r"-[\w.-]+", before) and word[:2] != "--" and is_secret(before, word):
            yield position, word
        elif re.fullmatch(r"[\w.+-]+", name) and is_secret(name, value):
            yield position, value


@functools.lru_cache(maxsize=8)
def _secrets_of_arguments(words: tuple[str, ...]) -> frozenset[str]:
    secrets = {value for _, value in _secret_arguments(words)}
    # A harmless name may hold a URL, or a whole command line, with a secret inside.
    for word in words:
        for match in _URL_USER.finditer(word):
            password = match[0].partition(":")[2]
            secrets |= {password, unquote(password)}
        secrets.update(word[start:end] for start, end in _named_secrets(word))
    return frozenset(secrets)


def _known_secrets() -> frozenset[str]:
    variables = tuple(f"{name}={value}" for name, value in os.environ.items())
    arguments = tuple(map(str, sys.argv))
    return _secrets_of_arguments(variables).union(_secrets_of_arguments(arguments), _remembered)


@functools.lru_cache(maxsize=8)
def _pattern_of(secrets: frozenset[str]) -> re.Pattern[str]:
    spellings = {
        spelling
        for secret in map(str.strip, secrets)
        if len(secret) >= _SHORTEST_SECRET
        for spelling in (secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace"))
    }
    choices = []
    # The longest goes first, since it may contain another.
    for spelling in sorted(spellings, key=len, reverse=True):
        choice = re.escape(spelling)
        if len(spelling) < _SHORTEST_RANDOM or re.fullmatch(r"[a-z]{,11}", spelling):
            # A password such as `test` must not spoil `tests/test_data.py`.
            choice = rf"(?<![\w/\\.-]){choice}(?![\w/\\-]|\.\w)"
        choices.append(choice)
    return re.compile("|".join(choices) or "(?!)")


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Where each value starts and ends that the name before it marks as a secret."""
    if not _HINT.search(text):
        return
    for match in _NAMED.finditer(text):
        group = "quoted" if match["quote"] else "bare"
        if _is_named_secret(match, group):
            yield match.span(group)


def _is_named_secret(match: re.Match[str], group: str) -> bool:
    name, link, value = match["name"], match["link"], match[group]
    if link == " ":
        return name.startswith("--") and not value.startswith("-") and is_secret(name, value)
    if match.string.endswith(("?", "&"), 0, match.start()) and name in ("key", "code"):
        # In a URL, these are what an API's key is called.
        name = "api_key" if len(value) >= _SHORTEST_RANDOM else name
    if group == "quoted":
        return is_secret(name, value)
    if match.string.endswith("/", 0, match.start()) and "/" in value:
        # It is a folder of a partitioned table, as in `rows/pass=first/0.parquet`.
        return False
    is_called = match.string.startswith(("(", "["), match.end(group))
    if is_called or value == name or _EXPRESSION.match(value):
        return False
    # In `token = word` and `password: expired`, code or a sentence goes on.
    is_random = len(value) >= _SHORTEST_RANDOM and any(map(str.isdigit, value))
    return (link == "=" or is_random) and is_secret(name, value)


def _redact(text: str, known: re.Pattern[str]) -> str:
    for pattern in (known, _URL_USER, _KNOWN_FORM):
        text = pattern.sub(REDACTED, text)
    pieces, copied = [], 0
    for start, end in _named_secrets(text):
        if start >= copied:
            pieces += [text[copied:start], REDACTED]
        copied = max(copied, end)
    return "".join([*pieces, text[copied:]])
