"""How each family of values is written as source. `literals.py` tries the families in turn.

Each function takes the writer and a value, and returns an expression. It returns None for a value
of another family, and raises `Unwritable` for one of its own that has no readable form.
"""
