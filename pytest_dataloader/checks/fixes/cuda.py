"""What to do about a worker that uses CUDA."""

from __future__ import annotations

from pytest_dataloader.checks import text

#: Most batches are a list or a dict, and those have no `to`.
_TO_DEVICE = """\
def to_device(batch, device="cuda"):
    if hasattr(batch, "to"):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, dict):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        items = [to_device(item, device) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch"""

MOVE_IN_THE_LOOP = (
    "Fix: Keep the dataset and collate_fn on the CPU. Pass pin_memory=True, and move each "
    "batch in the training loop with this:",
    text.code(_TO_DEVICE),
)
