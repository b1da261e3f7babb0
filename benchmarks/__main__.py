"""Runs the chosen benchmarks, and exits with 1 if any misses its target."""

from __future__ import annotations

import argparse
import os
import sys

from pytest_dataloader.report.data import environment

from . import accuracy, looks, profiles, ranks, scans, scripts, soak, speed, trainers, watching

BENCHMARKS = {
    "matrix": speed.matrix,
    "suite": speed.suite,
    "alone": speed.alone,
    "images": speed.images,
    "feeder": speed.feeder,
    "startup": speed.startup,
    "huge": speed.huge,
    "scaling": speed.scaling,
    "looks": looks.cost,
    "ledger": looks.ledger,
    "ranks": ranks.speed,
    "scan": scans.speed,
    "growth": scans.growth,
    "script": scripts.protection,
    "watch": watching.cost,
    "watch-growth": watching.growth,
    "profile": profiles.choices,
    "profile-wait": profiles.waits,
    "peaks": accuracy.peaks,
    "edge": accuracy.edge,
    "trainers": trainers.trainers,
    "pipelines": looks.pipelines,
    "soak": soak.soak,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark called {', '.join(unknown)}")
    print(environment(), f"{os.cpu_count()} cores")
    missed = 0
    for name in names:
        for text, met in BENCHMARKS[name]():
            print(f"{name:8} {'met   ' if met else 'MISSED'} {text}", flush=True)
            missed += not met
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
