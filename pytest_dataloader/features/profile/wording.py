"""A profile as text, as JSON and as HTML.

A key of the JSON may be added but never renamed or removed, since users store it.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import asdict

from pytest_dataloader.features.profile.result import Profile, Trial
from pytest_dataloader.model.redaction import redact
from pytest_dataloader.model.units import count, show_size
from pytest_dataloader.report import data, html
from pytest_dataloader.report.tables import aligned

SCHEMA = 1
ONE_THREAD = "OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1"
_HEADER = ["workers", "prefetch", "samples/s", "spread", "wait", "start-up", "shm", "memory", ""]


def document(profile: Profile) -> data.Json:
    return {"schema": SCHEMA, "environment": data.environment(), **asdict(profile)}


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{1000 * seconds:.{2 if seconds < 0.01 else 0}f} ms"


def _title(profile: Profile) -> str:
    step = f"a step of {_time(profile.step)}" if profile.step else "no training step"
    return f"Loading under {profile.start}, on {count(profile.cores, 'core')}, with {step}"


def _row(trial: Trial, profile: Profile) -> list[str]:
    timed = ["-"] * 4
    if trial.samples_per_second is not None:
        timed = [
            f"{trial.samples_per_second:,.{0 if trial.samples_per_second >= 100 else 1}f}",
            "-" if trial.spread is None else f"{trial.spread:.0%}",
            _time(trial.wait or 0),
            _time(trial.start_up) if trial.start_up else "-",
        ]
    setting = trial.workers, trial.prefetch
    is_present = setting == (profile.present.workers, profile.present.prefetch)
    notes = [is_present and "yours", trial == profile.best and "best", trial.obstacle]
    return [
        str(trial.workers),
        str(trial.prefetch or "-"),
        *timed,
        show_size(trial.shm),
        show_size(trial.memory),
        ", ".join(note for note in notes if note),
    ]


def _parts(profile: Profile) -> list[tuple[str, float, float]]:
    """The name, the seconds and the share of each part of a batch."""
    parts = asdict(profile.split) if profile.split else {}
    total = sum(parts.values())
    return [(name.replace("_", "-"), each, each / total) for name, each in parts.items()]


def _settings(trial: Trial) -> str:
    if not trial.workers:
        return "num_workers=0"
    return f"num_workers={trial.workers}, prefetch_factor={trial.prefetch}"


def _advice(profile: Profile) -> Iterator[str]:
    """The settings to use come last."""
    best = profile.best
    workers = max(profile.present.workers, best.workers if best else 0)
    if profile.threads > 1 and profile.threads * workers > profile.cores:
        yield (
            f"Too many threads: each worker keeps {profile.threads} busy, which makes "
            f"{profile.threads * workers} for {count(profile.cores, 'core')}. Set "
            f"{ONE_THREAD}, or the thread count of the library in the slowest lines, and profile "
            "again."
        )
    if profile.persist and best:
        yield (
            f"persistent_workers=True would save {_time(best.start_up or 0)} in each epoch after "
            "the first. Try it with `check --epochs 2`, since such workers miss changes to the "
            "dataset."
        )
    if not best:
        yield "No setting fits the limits. `size` says what a smaller batch would need."
        return
    if not (best.workers or profile.step):
        yield "Workers load during a training step, so they may still help: give --step-ms."
    if profile.faults:
        yield f"{_settings(best)} was the fastest, but mend the fault above first."
    elif best == profile.present:
        yield f"Keep {_settings(best)}: no other setting is faster."
    elif profile.gain is None:
        yield f"Use {_settings(best)}. Your present settings are {profile.present.obstacle}."
    elif round(profile.gain, 1) > 1:
        yield f"Use {_settings(best)}: about {profile.gain:.1f} times as fast as now."
    else:
        yield f"Use {_settings(best)}: about as fast as now."


def _table(title: str, rows: list[list[str]]) -> list[str]:
    return [title, "", *(f"  {line}" for line in aligned(rows)), ""] if rows else []


def text(profile: Profile) -> str:
    trials = [_HEADER, *(_row(trial, profile) for trial in profile.trials)]
    parts = [[name, _time(seconds), f"{share:.0%}"] for name, seconds, share in _parts(profile)]
    lines = [
        [f"{each.share:.0%}", f"{each.file}:{each.line} in {each.function}", each.code]
        for each in profile.lines
    ]
    samples = [
        [_time(each.seconds), each.name, " ".join(each.files)] for each in profile.slow_samples
    ]
    typical = _time(profile.typical_sample or 0)
    said = [
        *_table(f"{_title(profile)}:", trials),
        *_table("One batch in one worker:", parts),
        *_table("Slowest lines:", lines),
        *_table(f"Slowest samples, where a typical one takes {typical}:", samples),
        *(f"* {caveat}" for caveat in profile.caveats),
        *(f"{fault}\n" for fault in profile.faults),
    ]
    closing = [f"Bottleneck: {profile.cause}."] if profile.cause else []
    said += [textwrap.fill(sentence, 100) for sentence in [*closing, *_advice(profile)]]
    return redact("\n".join(said))


def page(profile: Profile) -> str:
    environment = html.templates()
    environment.filters.update(time=_time)
    fastest = max(trial.samples_per_second or 0 for trial in profile.trials) or 1
    return environment.get_template("features/profile/page.html").render(
        profile=profile,
        about=data.environment(),
        title=_title(profile),
        header=_HEADER,
        rows=[
            (_row(trial, profile), (trial.samples_per_second or 0) / fastest)
            for trial in profile.trials
        ],
        parts=_parts(profile),
        advice=list(_advice(profile)),
    )
