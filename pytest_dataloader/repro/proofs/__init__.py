"""For each kind of fault, the code that makes a script fail, and the output that shows it did.

`candidates.py` asks for them, in the controller. All code here is text for the script.
"""
