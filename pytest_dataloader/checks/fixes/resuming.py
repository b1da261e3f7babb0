"""Fixes for a loader that does not go on from its saved state."""

from __future__ import annotations

from pytest_dataloader.checks import text

FOR_UNPICKLABLE = (
    "Fix: A checkpoint is a pickle, so put only plain values in the state: a file's name and "
    "offset, and not the file; a position, and not a generator or an iterator."
)
FOR_FAILED_LOAD = (
    "Fix: The unbroken run ended well, so loading the state leads to this. load_state_dict() is "
    "called on a new loader that has not been iterated, and must set up all that reading needs."
)
FOR_NEXT_EPOCH = (
    "Fix: The loaded position outlives its epoch. Set it back to the start when the epoch ends."
)
FOR_REPEATS = (
    "Fix: The saved position lags behind. Save that of the next sample to give, and move it on "
    "before the yield, since the state is taken while the generator waits there. A worker that "
    "has given its whole share must not save the position 0."
)
FOR_SHUFFLE = (
    "Fix: The order is not in the state, or the state changed after it was taken. Save the epoch, "
    "and the seed or the generator's state, beside the position, and return copies of them. "
    "For a plain shuffle, give StatefulDataLoader shuffle=True and no sampler.",
)


def for_restart(is_stream: bool) -> list[str]:
    holder = "dataset" if is_stream else "sampler"
    return [
        f"Fix: The epoch starts again, so the position is not saved, or is cleared after it is "
        f"loaded. The {holder}'s __iter__ runs after load_state_dict(), and so does set_epoch(). "
        "Start from the loaded position, and clear it only at the epoch's end:",
        text.code(
            "while self.position < len(rows):",
            "    self.position += 1",
            "    yield rows[self.position - 1]",
            "self.position = 0",
        ),
    ]


def for_gaps(is_stream: bool) -> str:
    if is_stream:
        return (
            "Fix: The state counts samples that were read and not yet given. Save those that wait "
            "in a buffer too, or save the position of the oldest of them."
        )
    return (
        "Fix: The saved position runs ahead, as a sampler's does while batches are prefetched. "
        "Count the batches that the loop has got, or let StatefulDataLoader save the sampler, and "
        "return a copy of its state."
    )
