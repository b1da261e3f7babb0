"""What an extra run asks for, in place of the sampler, to read recorded samples again."""

from __future__ import annotations

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.programs import Record, Request
from pytest_dataloader.protocol.samples import Samples

#: The requests already bound an extra run, so it fingerprints all that it reads.
RECORD_ALL = Record(indexed=10**6, streamed=0)


def for_samples(trace: Trace, fetch: Samples, most: int | None = None) -> Request:
    """Asks for no more than `most` of this fetch's samples, where it can be split."""
    if not trace.loader.batched:
        return fetch.request
    # A `__getitems__` that returns a ready batch was recorded as one sample.
    is_one_sample = len(fetch.samples) == 1 and fetch.indices == (tuple(fetch.request or ()),)
    if is_one_sample:
        return fetch.request
    return list(fetch.indices[:most])
