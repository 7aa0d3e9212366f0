"""The data structures: graphs, symbolic sizes, and the boxes that devices hold of tensors.

Start with `graph.py`. `program.py` is what a plan becomes for the devices.
"""
