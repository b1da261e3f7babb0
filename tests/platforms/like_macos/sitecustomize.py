"""Takes from each new interpreter what macOS lacks, as far as Linux can do without it.

Only the plugin and torch's choice of a sharing strategy are told that this is macOS. The other
libraries must go on loading their Linux builds.
"""

import os
import signal
import sys
import types

_TOLD = ("pytest_dataloader", "torch.multiprocessing")
_LINUX_CALLS = ("prctl", "mount", "unshare", "setns", "fallocate", "inotify_init1")


def _is_told(frame):
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_TOLD)


class _Sys(types.ModuleType):
    @property
    def platform(self):
        return "darwin" if _is_told(sys._getframe(1)) else "linux"


def _refuse(event, args):
    if event == "ctypes.dlsym" and args[1] in _LINUX_CALLS:
        raise AttributeError(args[1])
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith(("/proc", "/sys")):
        # psutil reads /proc here, and asks the kernel in other ways there.
        frame = sys._getframe().f_back
        while frame and frame.f_globals.get("__name__", "").startswith("pathlib"):
            frame = frame.f_back
        if _is_told(frame):
            raise FileNotFoundError(args[0])


sys.__class__ = _Sys
sys.addaudithook(_refuse)
del signal.SIGRTMIN, os.memfd_create, os.posix_fallocate
