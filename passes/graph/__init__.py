"""Passes on the unsharded graph, before the solver sees it. One file holds one pass.

Start with `expand.py`, the shortest.
"""
