"""The code with which a script runs as several ranks. `script.py` adds it, in the controller."""

from __future__ import annotations

IMPORTS = frozenset({"import os", "import sys"})
RANK = "torch.distributed.get_rank()"


def launch(world_size: int) -> str:
    """It goes before the user's definitions, which may read torchrun's variables."""
    return f"""\
if __name__ == "__main__" and "RANK" not in os.environ:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node={world_size}", "--"]
    os.execv(sys.executable, [sys.executable, *torchrun, *sys.argv])"""


def around(body: list[str]) -> list[str]:
    """The lines of `main`."""
    return [
        'torch.distributed.init_process_group("gloo")',
        *body,
        "torch.distributed.destroy_process_group()",
    ]


def staying(body: list[str]) -> list[str]:
    """For a hang. A rank that left would fail the others' collective, which should wait."""
    return [
        "finished = torch.distributed.new_group()",
        *body,
        "torch.distributed.barrier(finished)",
    ]
