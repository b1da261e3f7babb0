"""A sizing in words, and in each platform's own units. For `run.py`, in the controller."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from pytest_dataloader.checks.resources.demand import DOCKER_DEFAULT, HEADROOM, NCCL_NOTE
from pytest_dataloader.features.sizing.result import Option, Sizing
from pytest_dataloader.model.result import script_notes
from pytest_dataloader.model.units import count, show_size, whole_mib
from pytest_dataloader.report.tables import aligned

_AT_WORST = "Each row has room for every batch to be as large as the largest that was seen."
_TITLES = {
    "docker": "Docker",
    "compose": "Compose, in the service",
    "kubernetes": "Kubernetes, in the pod's spec",
    "polyaxon": "Polyaxon, in the component",
}


def snippets(sizing: Sizing) -> dict[str, str]:
    """Docker's `m` is a mebibyte. In Kubernetes that is `Mi`, and `m` is a thousandth of a byte."""
    shm, memory = whole_mib(sizing.recommended), whole_mib(sizing.memory)
    volumes = f"volumes:\n  - name: shm\n    emptyDir: {{medium: Memory, sizeLimit: {shm}Mi}}\n"
    container = (
        "volumeMounts:\n  - {name: shm, mountPath: /dev/shm}\n"
        f"resources:\n  limits: {{memory: {memory}Mi}}  # add what the model needs"
    )
    pod = f"{volumes}containers:\n  - name: trainer\n" + textwrap.indent(container, "    ")
    job = f"{volumes}container:\n" + textwrap.indent(container, "  ")
    component = "plugins:\n  shm: false  # this plugin takes no size\nrun:\n  kind: job\n"
    return {
        "docker": f"docker run --shm-size={shm}m IMAGE",
        "compose": f"shm_size: {shm}mb",
        "kubernetes": pod,
        "polyaxon": component + textwrap.indent(job, "  "),
    }


def describe(sizing: Sizing) -> str:
    ranks = f", {sizing.ranks} ranks" if sizing.ranks > 1 else ""
    lines = [f"/dev/shm for {sizing.cell}{ranks} ({sizing.backend} backend)", ""]
    lines += _table(_size_rows(sizing))
    if len(sizing.loaders) > 1:
        lines += ["", *(f"  {loader}" for loader in sizing.loaders)]
    lines += ["", f"  {NCCL_NOTE}"]
    lines += [f"  * {caveat}" for caveat in sizing.caveats]
    lines += [f"  * {note}" for note in script_notes(sizing.stopped, sizing.dropped)]
    lines += _what_fits(sizing)
    for name, snippet in sizing.snippets.items():
        lines += ["", f"{_TITLES[name]}:", textwrap.indent(snippet, "    ")]
    return "\n".join(lines)


def _table(rows: list[list[str]]) -> list[str]:
    return [f"  {line}" for line in aligned(rows)]


def _size_rows(sizing: Sizing) -> list[list[str]]:
    confirmed = "a run at this size passed" if sizing.confirmed else "not confirmed by a run"
    margin = f"{HEADROOM:.0%} headroom, and one more batch"
    if sizing.recommended == DOCKER_DEFAULT:
        margin = "Docker's default is enough"
    rows = [
        ["minimum", show_size(sizing.minimum), confirmed],
        ["recommended", show_size(sizing.recommended), margin],
        ["memory limit", show_size(sizing.memory), "loading and /dev/shm, without the model"],
    ]
    if sizing.largest_batch:
        in_flight = f"{sizing.in_flight} in flight"
        rows.append(["largest batch", show_size(sizing.largest_batch), in_flight])
    return rows


def _what_fits(sizing: Sizing) -> list[str]:
    if not (sizing.limit and sizing.options):
        return []
    title = f"In {show_size(sizing.limit // sizing.ranks)}"
    if sizing.ranks > 1:
        title += f", for each of {count(sizing.ranks, 'rank')}"
    rows = [["workers", "prefetch", "shm at most", "memory", "samples/s", "fits"]]
    rows += map(_option_row, sizing.options)
    lines = ["", f"{title}:", "", *_table(rows), "", f"  {_AT_WORST}"]
    if sizing.complete:
        lines += ["", *_conclusion(sizing)]
    return lines


def row_in_words(option: Option) -> str:
    """For a row that is printed before its table is whole."""
    workers, prefetch, shm, memory, speed, _ = _option_row(option)
    verdict = "fits" if option.fits else "does not fit"
    figures = f"shm at most {shm}, memory {memory}, {speed} samples/s"
    return f"workers {workers}, prefetch {prefetch}: {figures}, {verdict}"


def _option_row(option: Option) -> list[str]:
    return [
        str(option.workers),
        str(option.prefetch or "-"),
        show_size(option.shm),
        show_size(option.memory),
        f"{option.samples_per_second:,.0f}",
        "yes" if option.fits else "no",
    ]


def _conclusion(sizing: Sizing) -> Iterator[str]:
    alone = sizing.options[0]
    if best := sizing.best:
        options = f"num_workers={best.workers}, prefetch_factor={best.prefetch}"
        yield f"Fastest with workers that fits: {options}"
        if alone.fits and alone.samples_per_second > best.samples_per_second:
            yield "num_workers=0 was faster here, but then loading waits for the training step."
        return
    yield "No setting with workers fits. Any one of these helps:"
    yield "  - num_workers=0, with prefetch_factor and persistent_workers left out"
    if sizing.batch_size:
        yield f"  - batch_size={sizing.batch_size}, with num_workers=1 and prefetch_factor=1"
    if sizing.largest_field:
        yield f"  - fewer frames, a lower resolution or a smaller type in {sizing.largest_field}"
