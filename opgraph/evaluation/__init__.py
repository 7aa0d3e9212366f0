"""Runs a whole graph in this process, and compares results. Start with `evaluate.py`."""
