"""Reads the stacks that CPython's faulthandler writes."""

from __future__ import annotations

import re

from pytest_dataloader.model.places import Frame

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)


def parse_dump(text: str) -> tuple[Frame, ...]:
    """From faulthandler's output: the stack of the thread that crashed, or else the main one."""
    stacks = re.split(
        r"^(?=(?:Current thread|Thread|Stack) .*most recent call first)", text, flags=re.M
    )
    current = [stack for stack in stacks if stack.startswith("Current thread")]
    has_crashed = "Fatal Python error" in text or "Windows fatal exception" in text
    stack = current[-1] if current and has_crashed else stacks[-1]
    found = _DUMPED_FRAME.findall(stack)
    return tuple(Frame(file, int(line), function) for file, line, function in reversed(found))
