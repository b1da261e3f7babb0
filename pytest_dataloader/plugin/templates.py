"""Starts the warm template while pytest collects, and waits for it before the first test."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_dataloader.model.settings import Settings

_TEMPLATES = pytest.StashKey[set[Any]]()


def start(config: pytest.Config, settings: Settings) -> None:
    controls_workers = config.pluginmanager.has_plugin("dsession")
    if not (controls_workers or config.option.collectonly):
        from pytest_dataloader.runner.launchers import warm

        config.stash.setdefault(_TEMPLATES, set()).add(warm.template_for(settings.preload))
        config.add_cleanup(warm.stop_templates)


def await_templates(session: pytest.Session) -> None:
    """Their start is the session's, and must not use up the timeout of the first test."""
    templates = session.config.stash.get(_TEMPLATES, ())
    if templates:
        # This process would only wait, so it gets ready for its own forks meanwhile.
        from pytest_dataloader.compat import torch_internals
        from pytest_dataloader.plugin import (
            fixture,  # noqa: F401
            outcome,  # noqa: F401
        )
        from pytest_dataloader.system import huge_pages

        torch_internals.import_ahead()
        huge_pages.gather()
        for template in templates:
            template.settle()
