"""The run folder: reading it, writing it, and its results as DataFrames.

Start with `reader.py`.
"""
