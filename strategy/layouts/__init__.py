"""How one tensor is spread over a mesh, and the ways to split one operator.

Start with `layout.py`, then `sharding.py`. `redistribution.py` gets from one layout to another.
"""
