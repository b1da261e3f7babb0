"""The finding codes. They are public: none is ever renamed or removed."""

LOUD = (
    "dataset-error",
    "collate-error",
    "worker-init-error",
    "sampler-error",
    "source-error",
    "traceback-lost",
    "unpicklable-state",
    "unpicklable-callable",
    "unpicklable-batch",
    "cuda-in-worker",
    "shm-exhausted",
    "worker-crash",
    "hang",
    "open-files-exhausted",
    "missing-main-guard",
)
#: Found by comparing the cell's samples with those of extra runs.
COMPARED = (
    "duplicate-samples",
    "missing-samples",
    "duplicate-randomness",
    "frozen-randomness",
    "data-mismatch",
    "stale-worker-state",
    "dataset-mutated",
    "aliased-samples",
    "length-mismatch",
    "process-leak",
    "uneven-ranks",
    "frozen-shuffle",
)
#: Raise nothing, and show in the cell's own run.
TIMED = ("slow-shutdown",)
#: Looked for only under the `resume` setting.
RESUMED = ("resume-mismatch",)
MEMORY = ("worker-memory", "memory-limit")
#: Found only by a scan, which sees every sample.
SCANNED = ("odd-sample",)
CODES = LOUD + COMPARED + TIMED + RESUMED + MEMORY + SCANNED
