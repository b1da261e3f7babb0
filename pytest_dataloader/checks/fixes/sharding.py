"""What to do about a stream whose workers repeat or lose samples."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_dataloader.checks import text

_SPLIT_ONCE = (
    "Fix: Every worker runs __iter__, so split the records between them exactly once. Use "
    "this in place of any split that is there, with records that are whole and in the same "
    "order in every worker:",
    text.code(
        "info = torch.utils.data.get_worker_info()",
        "start, step = (info.id, info.num_workers) if info else (0, 1)",
        "yield from itertools.islice(records, start, None, step)",
    ),
    "Shuffle after the split, and sort a set before it. If the records come from a dataset "
    "that splits itself by worker, yield them all instead.",
)


def for_stream(shared_files: Sequence[str]) -> list[str]:
    if not shared_files:
        return list(_SPLIT_ONCE)
    return [
        f"{', '.join(shared_files)} was open before the fork, so the workers share its position. "
        "Open it in __iter__.",
        *_SPLIT_ONCE,
    ]
