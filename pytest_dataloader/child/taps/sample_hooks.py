"""The user's `sample_id` and `each_sample`, which run where a sample is loaded.

A forked worker inherits them. A spawned one gets them pickled, and unpickles them on first use,
which is after its main module and its dataset have been loaded as they are in training.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import pickles, records
from pytest_dataloader.objects.fingerprints import fingerprint
from pytest_dataloader.objects.graph import safe_repr

Hook = Callable[[Any], Any] | None
#: An id is kept for every sample, so a long one is clipped.
_LONGEST_ID = 300


class SampleHooks:
    def __init__(self, sample_id: Hook, each_sample: Hook) -> None:
        self.has_ids = sample_id is not None
        #: The functions, their pickle, or why there is no pickle.
        self._held: tuple[Hook, Hook] | bytes | str = (sample_id, each_sample)

    def __getstate__(self) -> dict[str, Any]:
        held = self._held
        if isinstance(held, tuple):
            try:
                held = pickles.dumps(held)
            except Exception as error:
                # Raising here would be taken for the dataset's fault.
                held = f"sample_id and each_sample must be picklable to reach this worker: {error}"
        return {**vars(self), "_held": held}

    def load(self) -> tuple[Hook, Hook]:
        if isinstance(self._held, str):
            raise UsageError(self._held)
        if isinstance(self._held, bytes):
            functions: tuple[Hook, Hook] = pickle.loads(self._held)
            self._held = functions
        return self._held

    def id_of(self, sample: Any) -> str | None:
        sample_id, _ = self.load()
        return None if sample_id is None else _as_text(_call("sample_id", sample_id, sample))

    def check(self, sample: Any) -> None:
        """A function that returns its verdict, as a lambda must, counts as one that asserts it."""
        _, each_sample = self.load()
        verdict = each_sample and _call("each_sample", each_sample, sample)
        if verdict is not None and not verdict:
            raise AssertionError(f"each_sample returned {safe_repr(verdict)}")


def _call(name: str, function: Callable[[Any], Any], sample: Any) -> Any:
    try:
        return function(sample)
    except StopIteration as error:
        # torch would take it for the end of the data.
        raise RuntimeError(f"{name} raised StopIteration") from error


def _as_text(name: Any) -> str:
    try:
        whole = str(records.plain(name))
    except TypeError:
        whole = str(name)
    if len(whole) <= _LONGEST_ID:
        return whole
    # Two ids that differ only in the part that is cut must stay different.
    return f"{whole[:_LONGEST_ID]}... ({fingerprint(whole).digest:x})"
