"""What torch's fetcher iterates during a watched fetch. Each notes the sample about to be read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_dataloader.child.taps.batch_samples import BatchSamples
from pytest_dataloader.child.taps.overwrites import OverwriteTap
from pytest_dataloader.child.taps.recorder import Recorder


class NotingIndices(list[Any]):
    """A batch's indices."""

    def __init__(self, indices: Any, samples: BatchSamples) -> None:
        super().__init__(indices)
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        for position, index in enumerate(super().__iter__()):
            self._samples.begin_sample(position, index)
            yield index


class NotingStream:
    """A stream's iterator. A sample's index is its position in this process's share."""

    def __init__(
        self,
        real: Iterator[Any],
        samples: BatchSamples,
        recorder: Recorder,
        overwrites: OverwriteTap,
    ) -> None:
        self.real, self._samples, self._recorder = real, samples, recorder
        self._overwrites = overwrites
        self._position = self._batch_start = 0

    def begin_batch(self) -> None:
        self._batch_start = self._position

    def taken(self) -> tuple[int, ...]:
        """The positions of this batch's samples."""
        return tuple(range(self._batch_start, self._position))

    def __iter__(self) -> NotingStream:
        return self

    def __next__(self) -> Any:
        self._samples.begin_item(self._position)
        try:
            sample = next(self.real)
        except StopIteration:
            self._recorder.stream_ended()
            self._samples.stream_ended()
            raise
        self._position += 1
        self._recorder.add_streamed(sample)
        self._samples.add_item(sample)
        self._overwrites.add(sample)
        return sample
