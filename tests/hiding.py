"""Datasets that catch errors, in the shapes that real code has. Reading a `bad` record raises."""

import contextlib
import logging
import os
import random
import sys

import torch
from loaders import share
from torch.utils.data import Dataset, IterableDataset

log = logging.getLogger(__name__)
LOSING, HEALTHY = [], []


def losing(kind):
    LOSING.append(kind)
    return kind


def healthy(kind):
    HEALTHY.append(kind)
    return kind


class Records:
    def __init__(self, bad):
        self.bad, self.cache, self.blank = set(bad), {}, torch.zeros(2)

    def __len__(self):
        return 12

    def load(self, index):
        if index in self.bad:
            raise OSError(f"{index} is truncated")
        return self.compute(index)

    def compute(self, index):
        return torch.full((2,), float(index))

    def flaky(self, index, attempt):
        return self.load(index) if attempt == 0 else self.compute(index)

    def load_or_none(self, index):
        try:
            return self.load(index)
        except OSError:
            log.debug("no luck")
            return None

    def optional(self, index):
        return os.stat(f"no such folder/{index}").st_size


class Indexed(Records, Dataset):
    pass


class Stream(Records, IterableDataset):
    def indices(self):
        start, step = share()
        return range(start, len(self), step)


@losing
class NextWithRetries(Indexed):
    def __getitem__(self, index):
        for attempt in range(10):
            try:
                image = self.load(index)
                break
            except OSError as error:
                log.debug("skipped %s", error)
                if attempt == 9:
                    raise
                index = (index + 1) % len(self)
        return image, index


@losing
class CallsItselfAtRandom(Indexed):
    def __getitem__(self, index):
        try:
            return self.load(index)
        except Exception:
            other = random.choice([1, 2, 3])
            return self.__getitem__(other)


@losing
class AddsAnOffset(Indexed):
    def __getitem__(self, index):
        for offset in range(5):
            try:
                return self.load((index + offset) % len(self))
            except OSError:
                continue
        raise RuntimeError("no luck")


@losing
class TheSameAndThenAnother(Indexed):
    def __getitem__(self, index):
        for _ in range(2):
            with contextlib.suppress(OSError):
                return self.load(index)
        return self.load(1 + index % 3)


@losing
class LoopsOnAFlag(Indexed):
    def __getitem__(self, index):
        sample = None
        while sample is None:
            try:
                sample = self.load(index)
            except OSError:
                index += 1
        return sample


@losing
class LoopsOnNone(Indexed):
    def __getitem__(self, index):
        while True:
            sample = self.load_or_none(index)
            if sample is not None:
                return sample
            index = random.choice([1, 2, 3])


@losing
class BlankImage(Indexed):
    def __getitem__(self, index):
        try:
            image = self.load(index)
        except Exception:
            image = self.blank
        image = torch.flip(image, [0]) / 255
        return {"image": image, "label": index}


@losing
class BlankFromAHelper(Indexed):
    def image(self, index):
        try:
            return self.load(index)
        except Exception:
            return self.blank.clone()

    def __getitem__(self, index):
        image = self.image(index)
        return image.float(), str(index)


@losing
class BlankSecondField(Indexed):
    def __getitem__(self, index):
        try:
            image = self.load(index)
        except OSError:
            image = torch.zeros(2)
        return f"caption {index}", image


@losing
class RepeatsTheLast(Indexed):
    last = torch.ones(2)

    def __getitem__(self, index):
        try:
            self.last = image = self.load(index)
            return {"index": index, "image": image}
        except Exception:
            return {"index": index, "image": self.last}


@losing
class BlankBeforehand(Indexed):
    def __getitem__(self, index):
        image = self.blank
        try:
            image = self.load(index)
        except OSError:
            log.debug("no luck")
        return image


@losing
class BlankAfterRetries(Indexed):
    def __getitem__(self, index):
        for _ in range(3):
            try:
                return self.load(index), index
            except OSError:
                pass
        return self.blank, -1


@losing
class BlankForNone(Indexed):
    def __getitem__(self, index):
        image = self.load_or_none(index)
        if image is None:
            image = torch.zeros(2)
        return image


@losing
class NoneForCollate(Indexed):
    def __getitem__(self, index):
        try:
            image = self.load(index)
        except OSError:
            return None
        return image, index


@losing
class NoneFromAHelper(Indexed):
    def __getitem__(self, index):
        return self.load_or_none(index), index


@losing
class Skips(Stream):
    def __iter__(self):
        for index in self.indices():
            try:
                sample = self.load(index)
            except OSError:
                continue
            yield sample


@losing
class SkipsAfterRetries(Stream):
    def __iter__(self):
        for index in self.indices():
            for _ in range(2):
                try:
                    yield self.load(index)
                    break
                except OSError:
                    log.debug("no luck")


@losing
class SkipsNone(Stream):
    def __iter__(self):
        for index in self.indices():
            sample = self.load_or_none(index)
            if sample is not None:
                yield sample


@losing
class SkipsAsAnIterator(Stream):
    def __iter__(self):
        self.rest = iter(self.indices())
        return self

    def __next__(self):
        while True:
            index = next(self.rest)
            try:
                return self.load(index)
            except OSError:
                continue


@losing
class SkipsByCounting(Stream):
    def __iter__(self):
        position = 0
        while position < len(self):
            try:
                yield self.load(position)
            except OSError:
                log.debug("no luck")
            position += 1


@losing
class FiltersNone(Stream):
    def __iter__(self):
        return filter(lambda each: each is not None, map(self.load_or_none, self.indices()))


@losing
class StreamsBlanks(Stream):
    def __iter__(self):
        for index in self.indices():
            try:
                yield self.load(index)
            except OSError:
                yield torch.zeros(2)


class TellsItsTracer(Indexed):
    def __getitem__(self, index):
        try:
            self.load(index)
        except OSError:
            return None
        return repr(type(sys.gettrace()))


class SkipsAndPacks(Stream):
    def __iter__(self):
        batch = []
        for index in self.indices():
            try:
                batch.append(self.load(index))
            except OSError:
                continue
            if len(batch) == 9:
                yield torch.stack(batch)


@healthy
class RetriesTheSame(Indexed):
    def __getitem__(self, index):
        for attempt in range(3):
            try:
                return self.flaky(index, attempt)
            except OSError:
                continue
        return None


@healthy
class RetriesByCallingItself(Indexed):
    def __getitem__(self, index, attempt=0):
        try:
            return self.flaky(index, attempt)
        except OSError:
            return self.__getitem__(index, attempt + 1)


@healthy
class TriesAnotherDecoder(Indexed):
    def __getitem__(self, index):
        try:
            image = self.load(index)
        except Exception:
            image = self.compute(index)
        partner = None
        with contextlib.suppress(Exception):
            partner = self.load((index + 1) % len(self))
        return image, partner is None


@healthy
class MissesItsCacheAndPads(Indexed):
    def __getitem__(self, index):
        try:
            return self.cache[index]
        except Exception:
            padded = torch.zeros(4)
            padded[:2] = self.compute(index)
        return padded


@healthy
class MissesItsCacheInAHelper(Indexed):
    def __getitem__(self, index):
        sample = self.load_or_none(index)
        if sample is None:
            sample = self.compute(index)
        return sample if index % 2 else None


@healthy
class MakesUpWhatItCaches(Indexed):
    def __getitem__(self, index):
        try:
            sample = self.optional(index)
        except FileNotFoundError:
            sample = torch.randn(2)
            self.cache[index] = sample
        return sample


@healthy
class HasOptionalFiles(Indexed):
    def boxes(self, index):
        try:
            return self.optional(index)
        except FileNotFoundError:
            return torch.zeros(0, 4)

    def __getitem__(self, index):
        try:
            mask = self.optional(index)
        except Exception:
            mask = torch.zeros(2)
        return torch.ones(2), mask, self.boxes(index)


@healthy
class HasAnOptionalFirstField(Indexed):
    def __getitem__(self, index):
        try:
            mask = self.optional(index)
        except FileNotFoundError:
            mask = torch.ones(2)
        return {"mask": mask, "image": self.compute(index)}


@healthy
class HasAnOptionalCaption(Indexed):
    def __getitem__(self, index):
        try:
            caption = self.optional(index)
        except Exception:
            caption = ""
        return caption, index


@healthy
class AsksForgiveness(Indexed):
    def number(self, word):
        try:
            return float(word)
        except Exception:
            return 0.0

    def __getitem__(self, index):
        value = self.number("n/a")
        try:
            label = self.cache[index]
        except KeyError:
            label = -1
        return value, label


@healthy
class OpensOnFirstUse(Indexed):
    def table(self):
        try:
            return self.opened
        except Exception:
            self.opened = dict.fromkeys(range(12), 1)
            return self.opened

    def __getitem__(self, index):
        table = self.table()
        return table.get(index)


@healthy
class TriesEachSuffix(Stream):
    def __iter__(self):
        for index in self.indices():
            for suffix in range(2):
                try:
                    sample = self.flaky(index, suffix)
                    break
                except OSError:
                    continue
            if index % 2:
                yield sample


@healthy
class FiltersAfterACacheMiss(Stream):
    def __iter__(self):
        for index in self.indices():
            try:
                sample = self.cache[index]
            except Exception:
                sample = self.compute(index)
            if sample[0] < 6:
                continue
            yield sample


@healthy
class Reconnects(Stream):
    def __iter__(self):
        position = attempt = 0
        while position < len(self):
            try:
                sample = self.flaky(position, attempt)
            except OSError:
                attempt += 1
                continue
            position += 1
            attempt = 0
            yield sample


@healthy
class ReceivesAgain(Stream):
    is_connected = False

    def receive(self):
        self.is_connected = not self.is_connected
        return self.flaky(1, self.is_connected - 1)

    def __iter__(self):
        for _ in self.indices():
            try:
                sample = self.receive()
            except OSError:
                sample = self.receive()
            yield sample


@healthy
class HasOptionalExtras(Stream):
    def __iter__(self):
        for index in self.indices():
            yield index
            try:
                extra = self.optional(index)
            except FileNotFoundError:
                continue
            yield extra


@healthy
class ReadsEachFileToItsEnd(Stream):
    def rows(self, shard):
        yield shard
        raise EOFError

    def __iter__(self):
        for shard in self.indices():
            try:
                yield from self.rows(shard)
            except EOFError:
                continue
