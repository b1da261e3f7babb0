"""What follows from whether this system can fork, which Windows cannot."""

from __future__ import annotations

import os

CAN_FORK = hasattr(os, "fork")
#: For runs in which the start method is not in question.
QUICKEST_START = "fork" if CAN_FORK else "spawn"
