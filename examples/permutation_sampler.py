"""A sampler that gives a new full permutation in each epoch, in constant memory."""

import torch
from torch.utils.data import Sampler


class PermutationSampler(Sampler):
    """Sends 0, 1, 2, ... through a keyed bijection, so no index repeats and none is left out.

    The bijection is a Feistel network over the next power of four. Results past the end are
    dropped, which leaves a permutation of the rest.
    """

    ROUNDS = 6
    CHUNK = 2**14

    def __init__(self, length):
        self.length = length
        self.half_bits = max(1, ((length - 1).bit_length() + 1) // 2)

    def __len__(self):
        return self.length

    def __iter__(self):
        keys = torch.randint(2**31, (self.ROUNDS,)).tolist()
        size, mask = 4**self.half_bits, 2**self.half_bits - 1
        for start in range(0, size, self.CHUNK):
            counters = torch.arange(start, min(start + self.CHUNK, size))
            left, right = counters >> self.half_bits, counters & mask
            for key in keys:
                mixed = (right ^ key) * 0x9E3779B1
                mixed = ((mixed ^ (mixed >> 15)) & 0x7FFFFFFF) * 0x85EBCA6B
                left, right = right, left ^ ((mixed >> 24) & mask)
            indices = (left << self.half_bits) | right
            yield from indices[indices < self.length].tolist()
