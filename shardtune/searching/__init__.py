"""Runs trials: checks each plan on the devices, times it and records it.

Start with `loop.py`.
"""
