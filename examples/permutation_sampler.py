"""The sampler that a memory-limit finding prints: a full permutation in constant memory.

The network is a bijection over the next power of four. Results past the end are dropped, which
leaves a permutation of the rest.
"""

import torch


class PermutationSampler(torch.utils.data.Sampler):
    """Sends 0, 1, 2, ... through a Feistel network with new keys in each epoch."""

    def __init__(self, length, generator=None):
        self.length, self.generator = length, generator

    def __len__(self):
        return self.length

    def __iter__(self):
        keys = torch.randint(2**31, (6,), generator=self.generator).tolist()
        bits = max(1, ((self.length - 1).bit_length() + 1) // 2)
        size, mask = 4**bits, 2**bits - 1
        for start in range(0, size, 2**14):
            counters = torch.arange(start, min(start + 2**14, size))
            left, right = counters >> bits, counters & mask
            for key in keys:
                mixed = (right ^ key) * 0x9E3779B1
                mixed = ((mixed ^ (mixed >> 15)) & 0x7FFFFFFF) * 0x85EBCA6B
                left, right = right, left ^ ((mixed >> 24) & mask)
            indices = (left << bits) | right
            yield from indices[indices < self.length].tolist()
