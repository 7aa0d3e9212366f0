"""Predicts time and memory from a description of the hardware.

Start with `model.py`, which prices one kernel or collective. `simulate.py` turns those prices into
the time of a step, and `memory.py` predicts its peak. Both read the job that the devices run.
"""
