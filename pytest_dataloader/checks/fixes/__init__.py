"""The advice in findings. A check calls these once it knows the fault; none of them detects one.

Users paste the code in a fix as it stands, and so do the tests, so it must run.
"""
