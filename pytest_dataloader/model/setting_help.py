"""How each setting is shown as an option. `settings.py` has its type, default and parser.

Every pytest run declares the options, and most never read a setting. This table lies apart so that
those runs do not pay for building the `Settings` class.
"""

#: For each setting, the form of its value and its meaning.
HELP = {
    "start": ("METHODS", "start methods: main, fork, spawn, forkserver (default: main,fork,spawn)"),
    "workers": ("N[,N]", "worker counts (default: the loader's, or 2 if that is 0)"),
    "prefetch": ("N[,N]", "prefetch factors (default: the loader's)"),
    "persistent": ("BOOL[,BOOL]", "persistent workers (default: the loader's)"),
    "shm": ("SIZE", "size of /dev/shm, such as 256M (default: no limit)"),
    "ranks": ("N", "run one trainer with an Nth of shm and memory (default: 1)"),
    "world_size": (
        "N",
        "run N trainers in a gloo group, which share shm and memory (default: 1, then a look at 2)",
    ),
    "shm_backend": (
        "NAME",
        "how /dev/shm is limited: auto, tmpfs, emulated or estimated (default: auto)",
    ),
    "spawn": (
        "KIND",
        "auto, warm or cold: warm workers are forked with torch imported (default: auto)",
    ),
    "preload": ("MODULES", "libraries that the warm templates import besides torch"),
    "trainer": (
        "KIND",
        "fork this process, or start a fresh interpreter: auto, fork or fresh (default: auto)",
    ),
    "confirm": ("BOOL", "also run the plain loop in a new interpreter, and compare"),
    "held": ("N", "batches that the training loop holds at once (default: 2)"),
    "epochs": ("N", "epochs to run (default: 1, then a look at a second)"),
    "batches": ("N", "batches of each loader in each epoch, or all (default: 1000)"),
    "resume": (
        "N[,N]",
        "save the state after N batches and resume from it, or off (default: a look)",
    ),
    "resume_workers": ("N", "also resume with this many workers (default: as saved)"),
    "resume_world_size": ("N", "also resume with this many ranks (default: as saved)"),
    "writes": ("FATE", "discard or keep the files that a checked script writes (default: discard)"),
    "stall": ("SECONDS", "seconds without progress that make a hang (default: 30)"),
    "memory": ("SIZE", "limit on trainer, workers and shared memory together (default: none)"),
    "worker_memory": ("SIZE", "private memory that one worker may gain (default: no limit)"),
    "open_files": ("N", "descriptor limit of each process (default: inherited)"),
    "cuda": ("MODE", "auto, simulate (torch.cuda.is_available() is true) or off (default: auto)"),
    "seed": ("N", "seeds the trainer (default: 0)"),
    "ignore": ("CODES", "finding codes that do not fail the test"),
    "strict": ("BOOL", "also fail a run that has caveats"),
    "repro_budget": ("SECONDS", "seconds spent reducing each fault (default: 60)"),
    "repro_data": ("BOOL", "copy the data files that a reproducer reads to a folder beside it"),
}
#: The settings whose option takes no value.
FLAGS = ("strict", "confirm", "repro_data")


def option_name(setting: str, prefix: str = "--") -> str:
    return prefix + setting.replace("_", "-")
