"""Passes on a lowered program, whose values are local shards. One file holds one pass.

Start with `fuse_kernels.py`. `regroup.py` and `flat_buffers.py` are helpers that passes share.
"""
