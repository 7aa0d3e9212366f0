"""The parts of a faithful capture that `forward/`, `calls/` and the importer share.

`writes.py` and `regions.py` rewrite an exported program, and `lengths.py` corrects what it assumes
of sizes. `slots.py`, `saving.py` and `generators.py` track a module's state and put it back.
"""
