"""Halves the time of `import torch` in each of the thousands of interpreters that the tests start.

Half of that time goes to collecting garbage, while importing and again at exit, and next to
nothing is freed. `.ci/run` puts this file into its environments, with a `.pth` file that imports
it. Benchmarks must run without it, since it speeds up the baselines that users would really have.
A test that looks at the collector itself sets PLAIN_IMPORTS.
"""

import gc
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

LARGE = {"torch", "torch._dynamo", "accelerate", "datasets", "lightning", "monai", "transformers"}


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in LARGE else None
        if spec is None or spec.origin is None:
            return None
        loader: Any = spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                loader.exec_module(module)
            finally:
                # By the time of a later import a test has objects, which must stay collectable.
                if name == "torch":
                    gc.freeze()
                if was_enabled:
                    gc.enable()

        loader.exec_module = exec_module
        return spec


if "PLAIN_IMPORTS" not in os.environ:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
