"""Puts a script together from a draft and a proof. `candidates.py` calls it, in the controller.

    the call of torchrun        if the case has several ranks
    enter_working_folder()      from what it needs of the user's data, if anything
    the user's definitions      from the draft
    helpers, peek()             from the proof
    load(workers)               the draft's statements, then the case's loader and loop
    main()                      the proof's body, which calls load()

The same inputs must give the same text, since users keep scripts under version control.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from pytest_dataloader.features.repro import data_prelude, layout
from pytest_dataloader.features.repro.data_files import Needs
from pytest_dataloader.features.repro.messages import Case, Draft
from pytest_dataloader.features.repro.proofs.proof import Proof

#: torch uses this `prefetch_factor` when none is given.
USUAL_PREFETCH = 2
#: A hang ends after this many seconds. Workers that are not forked need time to import torch.
_FORK_TIMEOUT = 10
_TIMEOUT = 20
#: The script's own top-level names, which give way to the user's.
_OWN_NAMES = ("load", "main", "peek", "plain", "state", "memory", "everyone", "gather")
#: What `peek` may name besides its samples. `load` passes these in.
_PEEKED = ("dataset", "sample_id", "each_sample")
#: Besides torch, these are seeded if the user's definitions use them.
_RANDOM_MODULES = {"random": "import random", "np.random": "import numpy as np"}
IMPORTS = frozenset({"import os", "import sys"})
RANK = "torch.distributed.get_rank()"


@dataclass(frozen=True)
class ReproScript:
    draft: Draft
    case: Case
    proof: Proof
    seed: int
    batched: bool
    #: `main` runs the proof this many times, for a fault that does not always occur.
    repeats: int
    #: The source itself raises, so there is no loader to iterate.
    builds_only: bool
    #: The source needs a process group, even with one rank.
    needs_group: bool = False

    def text(self, header: list[str], needs: Needs | None = None) -> str:
        """With no `needs`, its paths are the user's own."""
        options = [data_prelude.OPTION] if needs and needs.contents else []
        blocks = [
            self.draft.definitions,
            *map(self._renamed, self._helpers()),
            self._load_function(),
            self._renamed(self._main_function(options)),
            self._renamed(layout.MAIN_GUARD),
        ]
        launch = _rank_launcher(self.case.world_size) if self._has_ranks else ""
        if not (needs and needs.moves):
            return layout.module(header, self._imports(), [launch, *blocks])
        blocks = [launch, *data_prelude.blocks(needs), *map(needs.relocated, blocks)]
        imports = self._imports() | data_prelude.IMPORTS
        return layout.module(map(needs.relocated, header), imports, blocks)

    def _renamed(self, own_code: str) -> str:
        """Adds an underscore to each of the script's own functions whose name the user has."""
        for name in self.draft.names.intersection(_OWN_NAMES):
            own_code = re.sub(rf"(?<![\w.\"']){name}(?=\(|, )", f"{name}_", own_code)
        return own_code

    @property
    def _has_ranks(self) -> bool:
        return self.case.world_size > 1 or self.needs_group

    @property
    def _peeked(self) -> list[str]:
        return [name for name in _PEEKED if re.search(rf"\b{name}\b", self.proof.peek or "")]

    @property
    def _needs_watchdog(self) -> bool:
        """A `DataLoader` takes a timeout only if it has workers."""
        return self.proof.timeout and not self.case.workers

    def _imports(self) -> set[str]:
        imports = {"import argparse", "import multiprocessing", "import torch"}
        imports |= self.draft.imports | self.proof.imports
        if self._needs_watchdog:
            imports.add("import faulthandler")
        if self._has_ranks:
            imports |= IMPORTS
        if self.builds_only:
            return imports
        if self._peeked:
            imports.add("from functools import partial")
        if self.draft.options is not None and self.draft.maker == "DataLoader":
            imports.add("from torch.utils.data import DataLoader")
        if self.case.batches:
            imports.add("from itertools import islice")
        return imports

    def _helpers(self) -> list[str]:
        helpers = list(self.proof.helpers)
        if self.proof.peek:
            signature = f"peek({', '.join([*self._peeked, 'samples'])})"
            helpers.append(layout.function(signature, [self.proof.peek]))
        return helpers

    def _main_function(self, options: list[str]) -> str:
        lines = list(self.proof.setup)
        if self._needs_watchdog:
            lines.append(f"faulthandler.dump_traceback_later({_TIMEOUT}, exit=True)")
        if self.repeats > 1:
            remark = "the fault does not occur every time"
            lines.append(f"for attempt in range({self.repeats}):  # {remark}")
            lines += layout.indented(self.proof.body)
        else:
            lines += self.proof.body
        if self._has_ranks:
            lines = _within_group(_staying_in_group(lines) if self.proof.timeout else lines)
        return layout.main_function(self.case.workers, self.case.start, lines, options)

    def _load_function(self) -> str:
        lines = [*self._seeding(), *self.draft.statements]
        if not self.builds_only:
            lines += map(self._renamed, [self._loader(), *self._loop()])
        signature = "load(workers, checkpoint=None)" if self.proof.resuming else "load(workers)"
        return layout.function(self._renamed(signature), lines)

    def _seeding(self) -> list[str]:
        apart = f" + {RANK}" if self.proof.seeds_apart else ""
        lines = [f"torch.manual_seed({self.seed}{apart})"]
        for module, import_line in _RANDOM_MODULES.items():
            if import_line in self.draft.imports and f"{module}." in self.draft.definitions:
                # NumPy takes no seed of more than 32 bits.
                lines.append(f"{module}.seed({self.seed % 2**32}{apart})")
        return lines

    def _loader(self) -> str:
        draft = self.draft
        options = self._reading_options() | self._worker_options()
        if draft.options is not None:
            arguments = layout.keywords(draft.options | options)
            return layout.call(f"loader = {draft.maker}", ["dataset", *arguments])
        # The user's code has built the loader, and torch refuses to set some of its attributes.
        defaults = {
            "prefetch_factor": str(USUAL_PREFETCH),
            "timeout": "0",
            "persistent_workers": "False",
        }
        return layout.call(f"vars({draft.inner}).update", layout.keywords(defaults | options))

    def _reading_options(self) -> dict[str, str]:
        options = {}
        if self.case.order is not None:
            sampler = "batch_sampler" if self.batched else "sampler"
            options[sampler] = _order(list(self.case.order), self.proof.doubled)
        if self._peeked:
            dataset = "dataset" if self.draft.options is not None else f"{self.draft.inner}.dataset"
            values = {"dataset": dataset, **self.draft.callbacks}
            options["collate_fn"] = (
                f"partial(peek, {', '.join(map(values.__getitem__, self._peeked))})"
            )
        elif self.proof.peek:
            options["collate_fn"] = "peek"
        return options

    def _worker_options(self) -> dict[str, str]:
        """Each must also be valid when the script is run with `--workers 0`."""
        case = self.case
        options = {"num_workers": "workers"}
        if case.prefetch != USUAL_PREFETCH:
            options["prefetch_factor"] = f"{case.prefetch} if workers else None"
        if case.persistent:
            options["persistent_workers"] = "workers > 0"
        if self.proof.timeout and case.workers:
            seconds = _FORK_TIMEOUT if case.start == "fork" else _TIMEOUT
            options["timeout"] = f"{seconds} if workers else 0"
        return options

    def _loop(self) -> list[str]:
        if self.proof.resuming:
            hook = self.draft.callbacks.get("before_epoch")
            calls = [f"{_callee(hook)}(loader, epoch)"] if hook else []
            return self.proof.resuming(replace(self, seed=self.seed + 1)._seeding(), calls)
        batches = f"islice(loader, {self.case.batches})" if self.case.batches else "loader"
        if self.proof.keeps or self.proof.measure:
            return self._keeping_loop(batches)
        if step := self.draft.callbacks.get("step"):
            return self._each_epoch([f"for batch in {batches}:", f"    {_callee(step)}(batch)"])
        return self._each_epoch([f"for _ in {batches}:", "    pass"])

    def _keeping_loop(self, batches: str) -> list[str]:
        if self.proof.measure:
            kept = self.proof.measure.replace("{batches}", batches)
            kept = kept.replace("{inner}", self.draft.inner)
        elif self.proof.keeps == "batch":
            kept = f"list({batches})"
        else:
            kept = f"[{self.proof.keeps} for batch in {batches}]"
        if self.case.epochs == 1 and "before_epoch" not in self.draft.callbacks:
            return [f"return [{kept}]"]
        return ["epochs = []", *self._each_epoch([f"epochs.append({kept})"]), "return epochs"]

    def _each_epoch(self, lines: list[str]) -> list[str]:
        if before_epoch := self.draft.callbacks.get("before_epoch"):
            lines = [f"{_callee(before_epoch)}(loader, epoch)", *lines]
        elif self.case.epochs <= 1:
            return lines
        return [f"for epoch in range({self.case.epochs}):", *layout.indented(lines)]


def _order(requests: list[object], doubled: int) -> str:
    if not doubled:
        return repr(requests)
    order = f"[batch for batch in {requests!r} for _ in range(2)]"
    if doubled > 1:
        order += f" * {doubled}"
    return order


def _callee(expression: str) -> str:
    return f"({expression})" if expression.startswith("lambda") else expression


def _rank_launcher(world_size: int) -> str:
    """It goes before the user's definitions, which may read torchrun's variables."""
    return f"""\
if __name__ == "__main__" and "RANK" not in os.environ:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node={world_size}", "--"]
    os.execv(sys.executable, [sys.executable, *torchrun, *sys.argv])"""


def _within_group(body: list[str]) -> list[str]:
    """The lines of `main`."""
    return [
        'torch.distributed.init_process_group("gloo")',
        *body,
        "torch.distributed.destroy_process_group()",
    ]


def _staying_in_group(body: list[str]) -> list[str]:
    """For a hang. A rank that left would fail the others' collective, which should wait."""
    return [
        "finished = torch.distributed.new_group()",
        *body,
        "torch.distributed.barrier(finished)",
    ]
