"""Reads an ini key's text as it was meant, so that it says the same as it would in TOML.

pytest hands the text over as it stands, with any quotes, brackets and trailing comment.
"""

from __future__ import annotations

import re

from pytest_dataloader.model.errors import UsageError

_QUOTED = r""""([^"]*)"|'([^']*)'"""
#: Quoted text is matched too, so that a mark inside it begins no comment.
_QUOTED_OR_COMMENT = rf"(?<![^\s\[,])(?:{_QUOTED})|(?<!\S)[#;]+(?P<comment>.*)"
_LIST_ITEM = rf"{_QUOTED}|([^,\s][^,\n]*)"


def meaning_of(written: str, key: str, *, is_path: bool = False) -> str | list[str]:
    """A path may hold any character, so one that can be read in two ways is refused."""

    def unclear(reason: str) -> UsageError:
        return UsageError(f"{key}: {written!r:.80} {reason}. If it is one name, put it in quotes")

    def without_comment(match: re.Match[str]) -> str:
        if match["comment"] is None:
            return match[0]
        if is_path and match["comment"][:1].strip():
            raise unclear("may end in a comment, which needs a space after its mark")
        return ""

    text = re.sub(_QUOTED_OR_COMMENT, without_comment, written).strip()
    if quoted := re.fullmatch(_QUOTED, text):
        return _content(quoted)
    if text.startswith("[") and text.endswith("]"):
        return [_content(item).strip() for item in re.finditer(_LIST_ITEM, text[1:-1])]
    if is_path and ", " in text:
        raise unclear("is a list, but this output takes one path")
    if is_path and re.search(r"[#;] ", text):
        raise unclear("may end in a comment, which needs a space before its mark")
    return text


def _content(match: re.Match[str]) -> str:
    return "".join(match.groups(""))
