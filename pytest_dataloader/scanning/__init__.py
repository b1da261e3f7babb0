"""The controller's side of a scan: it runs one, follows its journal, and sums journals up.

A scan's result is always made from its journal, so a resumed or a merged one is no special case.
"""
