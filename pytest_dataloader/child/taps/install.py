"""Puts the taps into a trainer or a worker."""

from __future__ import annotations

from pytest_dataloader.child.taps import fetching, probe
from pytest_dataloader.protocol import setup
from pytest_dataloader.system.interpreter import make_importable


def join_run(ticket: setup.Ticket) -> None:
    if probe.attach(ticket):
        fetching.install()
        make_importable(ticket.modules)
