"""WebDataset: stages of its pipeline divide the shards among the ranks and the workers."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dataloader import Finding, Trace

_PIPELINE = "webdataset.pipeline.DataPipeline"
#: This source draws shards with replacement, and is not meant to be divided.
_RESAMPLED = "webdataset.shardlists.ResampledShards"
#: The library's own words for its two refusals.
_NO_SPLITTER = "add an explicit nodesplitter"
_NO_SAMPLES = "No samples found in dataset"

_BY_SHARD = """\
Let WebDataset divide its shards among the ranks and the workers, in place of any other split. \
Add these arguments:

    dataset = webdataset.WebDataset(
        urls, nodesplitter=webdataset.split_by_node, workersplitter=webdataset.split_by_worker
    )

In a DataPipeline, put those two functions right after the list of shards, before any shuffle."""
_BY_SAMPLE = """\
WebDataset gives each rank and worker whole shards, and these do not divide evenly. Deal out the \
samples instead:

    def own_samples(samples):  # at module level
        rank, world_size, _, _ = webdataset.utils.pytorch_worker_info()
        return (dealt[rank] for dealt in zip(*[samples] * world_size))

    dataset = webdataset.WebDataset(urls, nodesplitter=None, shardshuffle=False, empty_check=False)
    dataset = dataset.compose(own_samples)

Every rank then reads all shards, so filter before this stage, and shuffle and decode after it. \
Each worker drops a last round that is not full, so all ranks end together."""
_ONLY_A_WORKER = "If the ranks' shares are equal already, empty_check=False alone is enough."
_IDLE_WORKER = """\
WebDataset gives each worker whole shards, and raises in a worker that is left with no sample. Use \
no more workers than a rank has shards, or let the others idle by adding this argument:

    dataset = webdataset.WebDataset(urls, empty_check=False)"""
_NOTHING_READ = """\
The shards gave no sample even to one process. Check the list of shards and select_files, and that \
each file in a shard is named key.extension."""


def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    if finding._error:
        if fix := _for_error(finding, trace):
            finding.fixes = [fix, *(each for each in finding.fixes if "(tried" in each)]
        return
    classes = trace.loader.classes
    if not trace.loader.stream or _PIPELINE not in classes or _RESAMPLED in classes:
        return
    if finding.code == "uneven-ranks":
        finding.fixes[:1] = [_BY_SAMPLE]
    elif finding.code in ("duplicate-samples", "missing-samples"):
        finding.fixes[:1] = [_BY_SHARD]


def _for_error(finding: Finding, trace: Trace) -> str | None:
    assert finding._error
    said = " ".join(error.message for error in finding._error.chain())
    if _NO_SPLITTER in said:
        return _BY_SHARD
    if _NO_SAMPLES not in said:
        return None
    if trace.plan.settings.world_size > 1:
        # The error is the same for an idle worker and for a whole rank that has no shard.
        return f"{_BY_SAMPLE} {_ONLY_A_WORKER}"
    return _NOTHING_READ if finding.without_workers else _IDLE_WORKER
