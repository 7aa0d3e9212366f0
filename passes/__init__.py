"""Graph-to-graph rewrites, and the lowering of a plan to what the devices run.

The passes in `graph` run before the solver, and those in `program` after `lower.py`. Start with
`compile.py`, which lists those after the solver, as `variants.py` does those before it.
"""
