"""Prints a finding whole only once, however many of a test's cells have it.

pytest's summary and the commands call this, for the terminal alone. A repeat shrinks to its first
line and a pointer. It keeps any paragraph that no earlier cell had, so that nothing is lost.
"""

from __future__ import annotations

import re

from pytest_dataloader.report.data import Json, test_of

#: A first line ends with its cell in parentheses, and may name the process.
_WHERE = re.compile(r" \([^()]*\)$| in (worker \d+|the training process)")
#: These differ from run to run: torch's segments, addresses, pids, and who met a full /dev/shm.
_INCIDENTAL = re.compile(
    r"/torch_\w+|(?<= at )0x[0-9a-f]+|pid(\(s\))? \d+|worker \d+(?= died with SIGBUS)"
)


class Repeats:
    """Remembers what has been printed. Give it the runs in the order of their printing."""

    def __init__(self) -> None:
        #: For each fault, the paragraphs that were printed and the name of the run that had each.
        self._printed: dict[str, dict[str, str]] = {}

    def text_of(self, run: Json, name: str) -> str:
        """The run's findings. `name` is what later pointers call this run."""
        return "\n\n".join(self._shortened(found, test_of(run), name) for found in run["findings"])

    def _shortened(self, found: Json, test: str, name: str) -> str:
        headline, *paragraphs = found["text"].split("\n\n")
        fault = repr([test, _gist(_WHERE.sub("", headline)), found["indices"], found["culprits"]])
        printed = self._printed.setdefault(fault, {})
        new = [each for each in paragraphs if _gist(each) not in printed]
        earlier = [printed[_gist(each)] for each in paragraphs if each not in new]
        printed.update({_gist(each): name for each in new})
        if not earlier:
            return str(found["text"])
        names = " and ".join(dict.fromkeys(earlier))
        if not new:
            return f"{headline}\nThe same as in {names}, above."
        return "\n\n".join([f"{headline}\nThe same as in {names}, above, but for this:", *new])


def _gist(text: str) -> str:
    return _INCIDENTAL.sub("", text)
