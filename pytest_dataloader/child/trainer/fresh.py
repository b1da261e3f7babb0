"""The entry point of a trainer that is a new interpreter.

`main` reads the job from the file that the fresh launcher wrote. Unpickling it imports the user's
modules, so the cell's default start method is set first.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.spawn
import os
import pickle
import sys
from typing import Any, NoReturn

from pytest_dataloader import hookspecs
from pytest_dataloader.child.trainer import conditions, group, repairs
from pytest_dataloader.child.trainer.trainer import Trainer
from pytest_dataloader.compat import process_state
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import NotBegun
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system.interpreter import IMPORT_TORCH, make_importable, python_command

#: Marks a hash seed that the plugin chose for this trainer, and that its workers must not get.
_OWN_HASH_SEED = "DATALOADER_OWN_HASH_SEED"


def start_interpreter(path: str, setup: TrainerSetup, hash_seed: int, rank: int) -> NoReturn:
    """The reaper's child calls this, and goes on as a new interpreter in `main`."""
    for descriptor in setup.templates.sockets if setup.templates else ():
        os.set_inheritable(descriptor, True)
    os.environ.update(variables(hash_seed, rank))
    os.execv(sys.executable, command(path, rank))


def command(path: str, rank: int) -> list[str]:
    code = f"import {__name__} as entry; entry.main(sys.argv[1], {rank})"
    return python_command(IMPORT_TORCH + code, path)


def variables(hash_seed: int, rank: int) -> dict[str, str]:
    if "PYTHONHASHSEED" in os.environ:
        return {}
    # Ranks that torchrun starts do not agree on the order of a set either.
    return {"PYTHONHASHSEED": str(hash_seed + rank), _OWN_HASH_SEED: "1"}


def main(path: str, rank: int) -> NoReturn:
    if os.environ.pop(_OWN_HASH_SEED, None):
        del os.environ["PYTHONHASHSEED"]
    setup: TrainerSetup
    with open(path, "rb") as file:
        setup, preparation, users_part = pickle.load(file)
    setup = setup.for_rank(rank)
    plan = setup.process.plan
    group.set_variables(setup)
    make_importable(setup.process.module_files)
    conditions.set_default_start(plan, chosen=None)
    try:
        job = _unpack(preparation, users_part)
    except BaseException as error:
        reason = f"a new interpreter cannot load it ({type(error).__name__}: {error})"
        setup.process.open_channel().emit(NotBegun(reason.partition("\n")[0]))
        os._exit(0)
    if job.surroundings.chosen_start:
        multiprocessing.set_start_method(job.surroundings.chosen_start, force=True)
    if isinstance(plan.program, Untapped):
        plan.program.load_runner()(job, setup).run()
    if plan.forced_start:
        repairs.name_locks(plan)
    Trainer(job, setup).run()


def _unpack(preparation: dict[str, Any], users_part: bytes) -> Job:
    # A main module with no guard then fails as it does under spawn, and starts no run of its own.
    with process_state.importing_main():
        multiprocessing.spawn.prepare(preparation)
    sent: tuple[Job, list[Any], list[object]] = pickle.loads(users_part)
    job, shared_tensors, hookspecs.added[:] = sent
    for tensor in shared_tensors:
        tensor.share_memory_()
    return job
