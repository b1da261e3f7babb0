"""Turns traces into findings, in the controller. Nothing here starts a process or imports torch.

Each module is a plugin, and `registry` asks the checks that they return. The folders hold the
families of findings, each check with its advice. These files are shared:

    trace     all that is known about one run
    faults    which of a run's errors the training loop meets first
    ledger    every sample that was read, and the one comparison that counts repeats and gaps
    evidence  extra runs, and ways to read recorded samples
    text      the pieces that findings are written from

A new check needs a recorded case for each of its codes: see tests/checks/recorded_cases.py.
"""
