"""Runs a module's `forward` for export, and refuses what a graph would drop.

Start with `calling.py`, which uses the others.
"""
