"""Turns traces into findings, in the controller. Nothing here starts a process or imports torch.

The runner asks `judge`, which asks the checks that `registry` knows. Each family of findings has
a file or a folder here, and the advice that they print is in `fixes`. These files are shared:

    trace     all that is known about one run
    faults    which of a run's errors the training loop meets first
    evidence  extra runs, and ways to read recorded samples
    demand    how much shared memory a run needs
    text      the pieces that findings are written from

A new check needs a recorded case for each of its codes: see tests/checks/recorded_cases.py.
"""
