"""Runs a job with PyTorch: one rank's share as `torch.fx` graphs, over `torch.distributed`.

Start with `runner.py`, which plays a stage's actions. `emit.py` turns the nodes of an action into
a graph, using the ATen form of each operator (`forms/`), functional collectives (`collectives.py`)
and the links between a pipeline's stages (`stage_links.py`). `sizes.py` lets one graph serve many
shapes of batch. `device.py` is the device of `--backend torch`. Importing anything in this folder
imports torch.
"""
