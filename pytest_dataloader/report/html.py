"""The HTML report, which the plugin and the commands write when asked.

The page fetches nothing, and all text is redacted and escaped, since much of it is the user's.
"""

from __future__ import annotations

from dataclasses import dataclass

import jinja2

from pytest_dataloader.model.origins import PLUGIN
from pytest_dataloader.model.redaction import printable, redactor
from pytest_dataloader.model.units import show_size
from pytest_dataloader.report import data, overview

_WIDTH, _HEIGHT = 560, 130


@dataclass(frozen=True)
class _Plot:
    """Coordinates from the top left of a box of `_WIDTH` by `_HEIGHT`."""

    points: str
    peak: float
    limit: float | None
    seconds: float


def _plot(run: data.Json) -> _Plot | None:
    shm = run["shm"]
    if not shm["timeline"]:
        return None
    top: float = 1.1 * max(shm["limit"] or 0, shm["peak"], *(used for _, used in shm["timeline"]))
    seconds = shm["timeline"][-1][0]

    def height(size: int) -> float:
        return round(_HEIGHT * (1 - size / top), 1)

    corners, level = [(0.0, float(_HEIGHT))], float(_HEIGHT)
    for at, used in shm["timeline"]:
        # The last reading needs some width too.
        across = round(0.96 * _WIDTH * at / (seconds or 1), 1)
        corners.append((across, level))
        level = height(used)
        corners.append((across, level))
    corners += [(_WIDTH, level), (_WIDTH, _HEIGHT)]
    points = " ".join(f"{x},{y}" for x, y in corners)
    limit = height(shm["limit"]) if shm["limit"] else None
    return _Plot(points, height(shm["peak"]), limit, seconds)


def templates() -> jinja2.Environment:
    redact = redactor()

    def shown(value: object) -> object:
        # What a macro returns is markup, whose own values have come through here.
        return value if hasattr(value, "__html__") else printable(redact(str(value)))

    return jinja2.Environment(
        finalize=shown,
        loader=jinja2.FileSystemLoader(PLUGIN),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def page(document: data.Json) -> str:
    environment = templates()
    environment.filters.update(
        size=show_size,
        per_rank=overview.size_per_rank,
        failed=data.has_failed,
        outcome=overview.outcome,
        shm_use=overview.shm_use,
        own_start=overview.own_start,
        loaders=overview.loaders_seen,
        referee_agrees=overview.referee_agrees,
        plot=_plot,
    )
    runs = [{**run, "anchor": f"run-{number}"} for number, run in enumerate(document["runs"])]
    return environment.get_template("report/page.html").render(
        environment=document["environment"],
        groups=overview.by_test(runs),
        runs=runs,
        unfinished=document.get("unfinished", ()),
        failures=sum(map(data.has_failed, runs)),
        width=_WIDTH,
        height=_HEIGHT,
    )
