"""Runs a job with PyTorch: one rank's share as `torch.fx` graphs, over `torch.distributed`.

Start with `runner.py`, which plays a stage's actions. `emit.py` turns the nodes of an action into
a graph, using the ATen form of each operator (`forms/`) and functional collectives
(`collectives.py`). Importing anything in this folder imports torch.
"""
