"""A loader that is not torch's, with an adapter for it."""

import multiprocessing

from pytest_dataloader import Adapter


def double(row):
    return 2 * row


def serve(function, rows, out, is_done):
    for row in rows:
        out.put(function(row))
    out.put(None)
    is_done.wait()


class Pooled:
    def __init__(self, function=double, workers=2, shares=None):
        self.function, self.workers, self.shares = function, workers, shares

    def __iter__(self):
        if not self.workers:
            yield from map(self.function, range(24))
            return
        out, is_done = multiprocessing.Queue(4), multiprocessing.Event()
        shares = [range(first, 24, self.workers) for first in range(self.workers)]
        pool = [
            multiprocessing.Process(target=serve, args=(self.function, rows, out, is_done))
            for rows in self.shares or shares
        ]
        for process in pool:
            process.start()
        try:
            for _ in pool:
                while (row := out.get()) is not None:
                    yield row
        finally:
            for process in pool:
                process.kill()
                process.join()


def pytest_dataloader_adapt(source):
    if isinstance(source, Pooled):
        return Adapter(workers=source.workers, set_workers=lambda n: setattr(source, "workers", n))


class Stepped(Pooled):
    """Its iterator is an object with methods of its own."""

    def __iter__(self):
        return Steps(super().__iter__())


class Steps:
    def __init__(self, rows):
        self.rows, self.given = rows, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.given += 1
        return next(self.rows)


def pytest_dataloader_loader_classes():
    return ["pooled:Pooled"]
