"""Starts a script in its first trainer, as `python` or `torchrun` would.

Before that, it sets the variables by which the processes that the script starts join the run.
"""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from dataclasses import replace

from pytest_dataloader.features.script import shadow
from pytest_dataloader.features.script.confinement import Confinement
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.job import Job, Script, Surroundings
from pytest_dataloader.protocol.setup import TrainerSetup


def start(job: Job, script: Script, setup: TrainerSetup, confinement: Confinement | None) -> None:
    if confinement and not confinement.overlaid:
        script = _in_shadow(script, confinement.layer)
    _invite(job, setup)
    sys.path.insert(0, os.getcwd() if script.is_module else os.path.dirname(script.path))
    if script.is_module and not importlib.util.find_spec(script.path.partition(".")[0]):
        raise UsageError(f"there is no module called {script.path!r}")
    sys.argv[:] = [script.path, *script.args]
    if script.nproc_per_node:
        _torchrun(script, setup.process.folder)
    elif script.is_module:
        runpy.run_module(script.path, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script.path, run_name="__main__")


def _in_shadow(script: Script, layer: str) -> Script:
    shadow.move_into(layer)
    args = tuple(shadow.moved(word, layer) for word in script.args)
    return replace(script, path=shadow.moved(script.path, layer), args=args)


def _invite(job: Job, setup: TrainerSetup) -> None:
    # The script finds what the test or the command can import, and so must its ranks.
    paths = [os.path.abspath(folder) for folder in sys.path]
    news = replace(job, surroundings=Surroundings()), setup
    seed = setup.process.plan.settings.seed
    os.environ.update(descendants.invite(setup.process.folder, news, paths, seed))


def _torchrun(script: Script, folder: str) -> None:
    import torch.distributed

    if not torch.distributed.is_available():
        raise UsageError("torchrun needs torch.distributed, which this build of torch lacks")
    import torch.distributed.run

    options = [
        f"--nproc-per-node={script.nproc_per_node}",
        "--rdzv-backend=c10d",
        # The system picks a free port, so that runs can go side by side.
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--rdzv-id={os.path.basename(folder)}",
        # Older releases look at their ranks only every five seconds.
        "--monitor-interval=0.1",
        f"--log-dir={os.path.join(folder, 'torchrun')}",
        *(["--module"] if script.is_module else []),
    ]
    # Without the two dashes, torchrun takes a script's --n for a short form of its own options.
    torch.distributed.run.main([*options, "--", script.path, *script.args])
