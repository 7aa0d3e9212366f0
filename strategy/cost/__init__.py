"""Predicts time and memory from a description of the hardware.

Start with `model.py`, which prices one kernel or collective. A new cost term goes there.
"""
