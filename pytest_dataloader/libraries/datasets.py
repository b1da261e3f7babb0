"""Hugging Face `datasets`: a stream divides its shards among the workers by itself.

So the general fixes, which deal the records out by worker, would divide it twice and lose rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dataloader import Finding, Trace

_STREAM = "datasets.iterable_dataset.IterableDataset"
_SHUFFLE_BUFFER = "datasets.iterable_dataset.BufferShuffledExamplesIterable"
_BY_NODE = """\
A Hugging Face stream divides itself among the workers, but not among the ranks. Divide {path} \
with this, in place of any other split by rank or by worker, such as accelerate's:

    from datasets.distributed import split_dataset_by_node

    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    stream = split_dataset_by_node(stream, rank, world_size)

If the stream is shuffled, give shuffle() the same seed on every rank."""
_BY_ROW = """\
The ranks' shares of {path}, a Hugging Face stream, differ in length. Deal out its rows and not \
its shards. Use this in place of split_dataset_by_node, after any filter():

    def own_row(rows, rank):  # at module level
        return {{name: column[rank : rank + 1] for name, column in rows.items()}}

    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    own = functools.partial(own_row, rank=rank)
    stream = stream.map(own, batched=True, batch_size=world_size, drop_last_batch=True)

Every rank then reads all shards, so shuffle() needs the same seed on each. Each worker drops a \
last round that is not full, so all ranks end together."""
_BY_ITSELF = """\
A Hugging Face stream divides its shards among the workers by itself. Yield every row of {path}, \
and remove any other split by worker, also from a generator that the stream reads."""
_WITHOUT_BUFFER = """\
A Hugging Face stream does not save the rows that wait in its shuffle buffer, so a resumed run \
skips them. Shuffle only the shards, and store the rows shuffled:

    stream = stream.shuffle(seed=seed, buffer_size=1)"""


def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    path = trace.loader.classes.get(_STREAM)
    if path and trace.loader.stream and (fix := _fix_for(finding, trace)):
        finding.fixes[:1] = [fix.format(path=path)]


def _fix_for(finding: Finding, trace: Trace) -> str | None:
    if finding._error:
        return None
    if finding.code == "resume-mismatch":
        return _WITHOUT_BUFFER if _SHUFFLE_BUFFER in trace.loader.classes else None
    if finding.code == "uneven-ranks":
        return _BY_ROW
    if trace.plan.settings.world_size > 1:
        return _BY_NODE if finding.code in ("duplicate-samples", "missing-samples") else None
    return _BY_ITSELF if finding.code == "missing-samples" else None
