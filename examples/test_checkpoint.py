"""A loader that does not go on from where its checkpoint was written, and its repair."""

import pytest
from torch.utils.data import DataLoader


class Sampler:
    def __init__(self, length):
        self.length, self.position = length, 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield self.position - 1
        self.position = 0


class SavesItsSampler(DataLoader):
    """The sampler is ahead of the training loop by the batches that the workers prefetch."""

    def state_dict(self):
        return {"position": self.sampler.position}

    def load_state_dict(self, state):
        self.sampler.position = state["position"]


class CountsItsBatches(SavesItsSampler):
    def __iter__(self):
        self.given = self.sampler.position
        for batch in super().__iter__():
            self.given += len(batch)
            yield batch

    def state_dict(self):
        return {"position": self.given}


def build(kind):
    return kind(range(48), batch_size=4, sampler=Sampler(48), num_workers=2)


@pytest.mark.dataloader(resume=3, start="main,fork")
def test_prefetched_batches_are_lost(dl):
    with dl.finds("resume-mismatch", match="skips 16 samples", only="fork"):
        dl.check(lambda: build(SavesItsSampler))
    dl.check(lambda: build(CountsItsBatches))
