"""The process objects that torch gets for its workers, one class for each start method.

The trainer starts them. What they do in the worker is in their base class, `child.worker.worker`.
"""

from __future__ import annotations

import multiprocessing.connection
import multiprocessing.context as contexts
import multiprocessing.spawn
import time
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import leftovers
from pytest_dataloader.child.worker import worker
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.protocol.lifetimes import WaitedForExit
from pytest_dataloader.protocol.progress import Note, Phase
from pytest_dataloader.protocol.setup import ProcessSetup

if CAN_FORK:
    from pytest_dataloader.child.trainer import warm_spawn

#: A wait for a worker's exit is told of if it takes longer, and shows progress this often.
_LONG_WAIT = 0.25


class _SearchPath:
    """Goes before `_Boot`, which must import this copy of the plugin and not one in the folder.

    It also freezes torch's modules, which importing the plugin would make the collector walk.
    """

    def __init__(self, folders: list[str]) -> None:
        self._folders = [str(folder) for folder in folders]

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import gc, sys; sys.path[:] = {self._folders!a}; import torch; gc.freeze()"
        return exec, (code, {})


class _Boot:
    """Travels with multiprocessing's preparation data, and starts the reporter when unpickled."""

    def __init__(self, setup: ProcessSetup) -> None:
        self._setup = setup

    def __reduce__(self) -> tuple[Any, ...]:
        return worker.boot, (self._setup,)


class WorkerProcess(worker.WatchedProcess):
    def start(self) -> None:
        reporter = current_reporter()
        real = multiprocessing.spawn.get_preparation_data

        def with_boot(name: str) -> dict[str, Any]:
            data = real(name)
            return {**data, "dataloader": (_SearchPath(data["sys_path"]), _Boot(self.setup))}

        multiprocessing.spawn.get_preparation_data = with_boot
        outer = Phase(reporter.slot.phase)
        reporter.slot.enter(Phase.START)
        try:
            super().start()
        except Exception as error:
            pickled = self.setup.start != "fork"
            roots = {name: root for name, root in reporter.roots.items() if name != "loader"}
            culprits = find_culprits(roots, error) if pickled else ()
            reporter.report(Phase.START, error, culprits=culprits)
            raise
        finally:
            multiprocessing.spawn.get_preparation_data = real
            reporter.slot.enter(outer)
        reporter.channel.slot(self.setup.slot).pid = self.pid

    def join(self, timeout: float | None = None) -> None:
        """torch waits here for a worker to leave. That wait has an end, so it is no hang."""
        if timeout is None:
            return super().join()
        try:
            return self._wait(timeout)
        except RuntimeError:
            # torch's SIGCHLD handler raised. After a cut that is in a finalizer, and so is lost.
            current_reporter().emit(Note("death_was_raised", True))
            raise

    def _wait(self, timeout: float) -> None:
        reporter, began = current_reporter(), time.monotonic()
        super().join(min(timeout, _LONG_WAIT))
        if self.exitcode is not None:
            return
        while self.exitcode is None and (left := began + timeout - time.monotonic()) > 0:
            reporter.slot.ticks += 1
            super().join(min(left, _LONG_WAIT))
        place = reporter.channel.slot(self.setup.slot).place
        reporter.emit(WaitedForExit(place, time.monotonic() - began, self.exitcode is None))

    def terminate(self) -> None:
        if self.is_alive():
            current_reporter().channel.slot(self.setup.slot).dismissed = True
        super().terminate()


class SpawnedWorker(WorkerProcess, contexts.SpawnProcess):
    pass


class WarmWorker(SpawnedWorker):
    @staticmethod
    def _Popen(process: Any) -> Any:
        popen = warm_spawn.Popen(process)
        leftovers.look_beside(popen.pid)
        return popen


class ForeignWorker(WorkerProcess):
    """A worker of another library's context, such as loky's, which launches it in its own way."""

    _start_method = None

    @staticmethod
    def _Popen(process: Any) -> Any:
        return vars(process).pop("launch")(process)


BY_START_METHOD: dict[str, type[WorkerProcess]] = {"spawn": SpawnedWorker}

if CAN_FORK:

    class ForkedWorker(WorkerProcess, contexts.ForkProcess):
        pass

    class ServedWorker(WorkerProcess, contexts.ForkServerProcess):
        pass

    BY_START_METHOD |= {"fork": ForkedWorker, "forkserver": ServedWorker}
