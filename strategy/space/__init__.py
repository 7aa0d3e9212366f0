"""All the plans of one graph on one mesh, as a problem for the solver.

Start with `space.py`. `pins.py` and `baselines.py` restrict a space.
"""
