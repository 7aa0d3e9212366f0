"""Checks a graph of a PyTorch module against the module's own code, run with autograd.

A search's other check compares each plan with the imported graph, so it cannot see what the import
lost. This one can. Start with `comparison.py`. `own_code.py` runs the module, `lines.py` finds the
line to blame, and `in_search.py` is the check that a search makes once. Each file imports torch.
"""
